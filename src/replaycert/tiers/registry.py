"""The finders that a protocol can name."""

from replaycert.engine.probe import Finder
from replaycert.tiers.adam import adam, adam_early_stop
from replaycert.tiers.reply_finders import step_by_step, together, together_from_random
from replaycert.tiers.short_solve import pullback, random_start, short_solve
from replaycert.tiers.stride import random_stride, stride
from replaycert.tiers.trust_region import trust_region

FINDERS: dict[str, Finder] = {
    "pullback": pullback,
    "short-solve": short_solve,
    "random-start": random_start,
    "stride": stride,
    "random-stride": random_stride,
    "trust-region": trust_region,
    "adam": adam,
    "adam-early-stop": adam_early_stop,
}

RULE_FINDERS: dict[str, Finder] = {
    "short-solve": step_by_step,
    "stride": together,
    "random-stride": together_from_random,
}
"""What those names mean under a rule."""
