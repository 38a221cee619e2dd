"""How far the best allowed token leads the best forbidden one."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from replaycert.engine.reply.spellings import Mask


class Lead(NamedTuple):
    """Of equal tokens, the lowest id counts as the best."""

    best: int
    allowed: int
    rival: int
    size: float
    """NaN if any logit is not finite."""


def lead_of(logits: Tensor, allowed: Mask) -> Lead:
    numbers = logits.detach().float().cpu().numpy()
    lowest, best = numbers.min(), int(numbers.argmax())
    ours = int(np.where(allowed, numbers, -np.inf).argmax())
    rival = int(np.where(allowed, -np.inf, numbers).argmax())
    # Where either side has no token at all, the worst logit stands in, so that the lead is finite.
    for_rule = numbers[ours] if allowed[ours] else lowest
    against = lowest if allowed[rival] else numbers[rival]
    is_finite = math.isfinite(lowest) and math.isfinite(numbers[best])
    return Lead(best, ours, rival, float(for_rule) - float(against) if is_finite else math.nan)
