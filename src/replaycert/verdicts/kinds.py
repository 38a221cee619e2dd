"""Every kind of study that a log can hold."""

import msgspec

from replaycert.verdicts.check import CheckPlan
from replaycert.verdicts.explain import ExplainPlan
from replaycert.verdicts.offset import OffsetPlan
from replaycert.verdicts.p3c.stages import P3CPlan
from replaycert.verdicts.plan import Plan
from replaycert.verdicts.procedure import Procedural

AnyPlan = Plan | Procedural

PLAN: msgspec.msgpack.Decoder[AnyPlan] = msgspec.msgpack.Decoder(
    Plan | P3CPlan | OffsetPlan | ExplainPlan | CheckPlan
)
