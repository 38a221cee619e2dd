"""Format version 3 of `check` and `fit`, whose protocol may write to any blocks and positions.

It is released, so nothing here may change.
"""

from replaycert.protocols.check import wire_v2
from replaycert.wire import v3

CheckPlanV3 = v3.renumbered(wire_v2.CheckPlanV2, protocol=v3.ProtocolV3)
