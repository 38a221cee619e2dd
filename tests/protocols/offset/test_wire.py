import msgspec
import pytest

from replaycert.protocols.offset import wire
from replaycert.wire.encoding import encode


@pytest.mark.parametrize(
    ("ask", "stored"),
    [
        (wire.Offsets(2), {"kind": "offsets", "count": 2}),
        (wire.Compare(1, 2), {"kind": "compare", "case": 1, "offsets": 2}),
        (wire.Scatter(1, 8), {"kind": "scatter", "case": 1, "controls": 8}),
        (wire.Account(1), {"kind": "account", "case": 1}),
        (wire.Hold(1, (("mlp.2",),)), {"kind": "hold", "case": 1, "frozen": [["mlp.2"]]}),
        (
            wire.Predict(("mlp.2",), 0.5, 0.2),
            {"kind": "predict", "live": ["mlp.2"], "rate": 0.5, "tolerance": 0.2},
        ),
    ],
)
def test_an_ask_is_stored_as_it_was_released(ask, stored):
    assert encode(ask) == msgspec.msgpack.encode(stored)


def test_the_columns_of_a_comparison_keep_their_meaning():
    [row] = wire.Compare(case=0, offsets=1).read(encode([[0.0, 1.0, 2.0, 3.0, 4.0]]), 1)
    assert row == wire.ByCondition(bare=0, steered=1, natural=2, direct=3, output_bias=4)
