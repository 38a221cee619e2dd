import msgspec
import pytest

from replaycert import load_protocol
from replaycert.certs import protocol
from replaycert.certs.protocol import Tier
from replaycert.protocols.explain import wire
from replaycert.wire.encoding import encode


@pytest.mark.parametrize(
    ("ask", "stored"),
    [
        (wire.Vary(8), {"kind": "vary", "controls": 8}),
        (wire.FreezeUpdates((("mlp.2",),)), {"kind": "still", "frozen": [["mlp.2"]]}),
        (wire.Reach(1), {"kind": "reach", "cell": 1}),
    ],
)
def test_an_ask_is_stored_as_it_was_released(ask, stored):
    assert encode(ask) == msgspec.msgpack.encode(stored)


@pytest.mark.parametrize(
    ("changes", "name", "shrink", "proposals"),
    [
        ({"name": "paper"}, "paper-modified-least-energy", 16, 8),
        ({"name": "default"}, "default-modified-least-energy", 16, 8),
        ({"name": "own", "proposals": 20}, "own-least-energy", 16, 20),
        ({"name": "own", "shrink": 3}, "own", 3, 1),
        ({"name": "x" * 200}, "x" * 180 + "-least-energy", 16, 8),
    ],
)
def test_the_search_protocol_ignores_retuning(changes, name, shrink, proposals, monkeypatch):
    of_run = load_protocol("paper").extend(**changes)
    monkeypatch.setattr(protocol, "SHRINK", 99)
    monkeypatch.setattr(protocol, "SHIPPED", {"own": of_run})
    assert wire.search_protocol(of_run) == of_run.extend(
        name=name,
        shrink=shrink,
        proposals=proposals,
        tiers=[Tier("short-solve", 32, "serving")],
        accept_unsteered=True,
    )
