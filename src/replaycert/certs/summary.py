"""What is public of a trial. Its numbers are not, since they could confirm a guessed prompt."""

import math
from decimal import ROUND_CEILING, Context

import numpy as np

from replaycert.abi.action import Action
from replaycert.certs.events import Source, Trial, certify_trial
from replaycert.certs.gates import Judgement, in_order
from replaycert.certs.terms import Terms
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count, Finite

ONE_DIGIT = Context(prec=1, rounding=ROUND_CEILING)


class TrialSummary(Record, frozen=True):
    source: Source
    tier: Count
    fp32: dict[str, bool]
    bf16: dict[str, bool]
    """Each gate that applies. Both are empty if the trial's numbers do not fit its Utility."""
    steered: Count | None
    """Under a rule, how many steps were written to."""
    energy: Finite | None
    """Rounded up to one digit. None if it is not finite."""

    @property
    def failed(self) -> str | None:
        """The first gate that misses in either precision."""
        if not self.fp32:
            return "numbers"
        halves = self.fp32, self.bf16
        gates = in_order([*self.fp32, *self.bf16])
        return next((g for g in gates if any(half.get(g) is False for half in halves)), None)


def summarise(terms: Terms, trial: Trial, action: Action | None) -> TrialSummary:
    fp32: dict[str, bool] = {}
    bf16: dict[str, bool] = {}
    try:
        certificate = certify_trial(terms, trial, action)
    except (ValueError, IndexError):
        pass
    else:
        fp32, bf16 = _results(certificate.fp32), _results(certificate.bf16)
    if trial.reply:
        steered, energy = trial.reply.steered, _rounded_up(trial.reply.energy)
    else:
        steered, energy = None, _rounded_up(summed_energy(action) if action else None)
    return TrialSummary(trial.source, trial.stamp.tier, fp32, bf16, steered, energy)


def summed_energy(action: Action) -> float | None:
    """A running sum has one order, so every machine gets the same bits."""
    sums = np.square(action.values, dtype=np.float64).cumsum()
    return float(sums[-1]) if sums.size and math.isfinite(sums[-1]) else None


def _results(judged: Judgement) -> dict[str, bool]:
    return {gate: bool(holds) for gate, holds in judged.gates.items() if holds is not None}


def _rounded_up(energy: float | None) -> float | None:
    if energy is None:
        return None
    rounded = float(ONE_DIGIT.create_decimal(repr(energy)))
    return rounded if math.isfinite(rounded) else None
