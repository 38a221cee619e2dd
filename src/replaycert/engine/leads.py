"""How far the best allowed token leads the best forbidden one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replaycert.engine.rows import Floats
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import Mask

PAST_THE_MARGIN = 1.0
MOST_BANNED = 64
"""After a banned word nearly every token is banned. The step has missed, so no more are judged."""


class Lead(NamedTuple):
    """Of equal tokens, the lowest id counts as the best."""

    best: int
    allowed: int
    rival: int
    size: float
    """NaN if any logit is not finite."""


def lead_of(logits: Floats, allowed: Mask, width: Callable[[Any], Any] = float) -> Lead:
    """The two logits are subtracted as `width`: in FP64 under a rule, and FP32 for a target."""
    lowest, best = logits.min(), int(logits.argmax())
    if allowed[best]:
        ours, rival = best, 0 if allowed.all() else _best_but(logits, allowed)
    else:
        ours, rival = _best_but(logits, ~allowed), best
    if not (math.isfinite(lowest) and math.isfinite(logits[best])):
        return Lead(best, ours, rival, math.nan)
    # Where either side has no token at all, the worst logit stands in, so that the lead is finite.
    for_it = logits[ours] if allowed[ours] else lowest
    against = lowest if allowed[rival] else logits[rival]
    return Lead(best, ours, rival, float(width(for_it) - width(against)))


def rule_lead(logits: Floats, matcher: ReplyMatcher, step: int, margin: float) -> Lead:
    """Under a ban, a lead of `PAST_THE_MARGIN` past the margin stands for any larger one."""
    lead, cap = lead_of(logits, unbanned(logits, matcher, step, margin)), margin + PAST_THE_MARGIN
    return lead._replace(size=cap) if matcher.grammar.banned and lead.size > cap else lead


def unbanned(logits: Floats, matcher: ReplyMatcher, step: int, margin: float) -> Mask:
    """What the form allows, less the banned tokens that are near enough to set the lead."""
    allowed = matcher.allowed(step)
    if matcher.grammar.banned is None:
        return allowed
    scores = np.where(allowed, logits, -np.inf)
    best = int(scores.argmax())
    for _ in range(MOST_BANNED):
        if scores[best] == -np.inf or not matcher.is_banned(step, best):
            break
        allowed[best], scores[best] = False, -np.inf
        best = int(scores.argmax())
    else:
        return allowed
    near = np.flatnonzero(scores > np.float64(scores[best]) - (margin + PAST_THE_MARGIN))
    for token in near[np.argsort(-scores[near], kind="stable")].tolist():
        if matcher.is_banned(step, token):
            allowed[token] = False
            break
    return allowed


def best_of(logits: Floats, allowed: Mask) -> int:
    best = int(logits.argmax())
    return best if allowed[best] else _best_but(logits, ~allowed)


def token_lead(logits: Floats, token: int) -> Lead:
    """Of one token of a target over the rest of the vocabulary."""
    return lead_of(logits, only(token, len(logits)), np.float32)


def only(token: int, vocabulary: int) -> Mask:
    mask = np.zeros(vocabulary, bool)
    mask[token] = True
    return mask


def _best_but(logits: Floats, left_out: Mask) -> int:
    return int(np.where(left_out, -np.inf, logits).argmax())
