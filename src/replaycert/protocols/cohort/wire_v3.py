"""Format version 3 of a cohort, whose plan says whether its criteria are applied."""

from replaycert.protocols.cohort import wire_v2
from replaycert.wire import v3

Plan = v3.renumbered(wire_v2.Plan, is_judged=bool)
