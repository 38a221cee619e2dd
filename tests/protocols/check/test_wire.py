import msgspec
import pytest

from replaycert.protocols.check.wire import Choose, Diverge, Fit, Steering, Try
from replaycert.wire.encoding import encode

STEERINGS = Steering(scale=0.0, control=0), Steering(scale=2.0, control=1)


@pytest.mark.parametrize(
    ("ask", "stored"),
    [
        (Fit(1), {"kind": "fit", "round": 1}),
        (Try(3, STEERINGS), {"kind": "try", "cell": 3, "variants": [[0.0, 0], [2.0, 1]]}),
        (Diverge(3, 2.0), {"kind": "diverge", "cell": 3, "scale": 2.0}),
        (Choose(2.0), {"kind": "choose", "scale": 2.0}),
    ],
)
def test_an_ask_is_stored_as_version_1_had_it(ask, stored):
    assert encode(ask) == msgspec.msgpack.encode(stored)
