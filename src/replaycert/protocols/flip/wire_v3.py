"""Format version 3 of the flip study, whose protocol may write to any blocks and positions.

It is released, so nothing here may change.
"""

from replaycert.protocols.flip import wire
from replaycert.wire import v3

FlipPlanV3 = v3.renumbered(wire.FlipPlanV2, protocol=v3.ProtocolV3)
