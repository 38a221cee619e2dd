"""The version 1 spelling of the steps that follow the design split."""

import msgspec
import pytest

from replaycert.protocols.p3c import wire
from replaycert.wire.encoding import encode


@pytest.mark.parametrize(
    ("ask", "stored"),
    [
        (
            wire.Sweep("h", 1, 2, 4),
            {"kind": "sweep", "candidate": "h", "direction": 1, "state": 2, "depth": 4},
        ),
        (
            wire.Buckets("confirmation", "bf16", "hooks", "h", 1, 2, (0, 1)),
            {
                "kind": "buckets",
                "split": "confirmation",
                "precision": "bf16",
                "backend": "hooks",
                "candidate": "h",
                "direction": 1,
                "state": 2,
                "layers": [0, 1],
            },
        ),
        (wire.Freeze(("h",), (0, 1)), {"kind": "freeze", "passed": ["h"], "layers": [0, 1]}),
        (wire.Open(), {"kind": "open"}),
        (wire.SelectCandidates(("h",)), {"kind": "select", "passed": ["h"]}),
    ],
    ids=["sweep", "buckets", "freeze", "open", "select"],
)
def test_an_ask_keeps_its_released_bytes(ask, stored):
    assert encode(ask) == msgspec.msgpack.encode(stored)


def test_a_table_keeps_its_released_columns():
    sweep = wire.Sweep("h", 0, 0, 2).read(encode([[1.0, 2.0]] * 2), 1)
    assert (sweep.margin_shift[0], sweep.answer_transfer[0]) == (1, 2)
    assert sweep.stored().tolist() == [[1, 2]] * 2

    rows = [[1.0, 2.0, 3.0, 4.0]] * 38
    buckets = wire.Buckets("confirmation", "bf16", "hooks", "h", 0, 0, (0,)).read(encode(rows), 1)
    assert (buckets.patched[0], buckets.clean[0], buckets.top1[0], buckets.norm[0]) == (1, 2, 3, 4)
    assert buckets.stored().tolist() == rows
