"""Format version 3 of `check` and `fit`, whose protocol may write to any blocks and positions."""

from replaycert.protocols.check import wire_v2
from replaycert.wire import v3

CheckPlan = v3.renumbered(wire_v2.CheckPlan, protocol=v3.ProtocolV3)
