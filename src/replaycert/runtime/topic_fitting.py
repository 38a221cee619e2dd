"""Fitting a topic's head: a shrunk linear discriminant, cross-validated.

The examples are dealt into folds, and each is scored by a head that was fitted without its fold.
Those scores choose the block and the threshold. The head that is kept is the mean of the folds'.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.special import betaincinv

from replaycert.certs.terms import ModelIdentity
from replaycert.engine.engine import Engine
from replaycert.engine.topic_scores import ScoredPassage, read_passages
from replaycert.errors import BadInput
from replaycert.formats.topic_examples import Examples
from replaycert.formats.topic_file import Fitted, TopicFile
from replaycert.rules.topic import Doubles, TopicHead

FOLDS = 10
CONFIDENCE = 0.95
SHRINKAGE = 3.0
"""In units of the mean eigenvalue of the standardised examples' scatter."""
BLOCKS_TRIED = 8
"""In the model's lower half, so that a topic costs at most half of a pass."""

TopicExample = Sequence[ScoredPassage]


class _BlockHead(NamedTuple):
    """One block's head, with no threshold yet, and each example's held-out score."""

    head: TopicHead
    on: Doubles
    off: Doubles

    @property
    def separation(self) -> float:
        """How far the topic's lower quartile stands above the rest, in their deviations."""
        return float(np.quantile(self.on, 0.25) - self.off.mean())


def fit_topic(
    engine: Engine, examples: Examples, false_alarms: float, advance: Callable[[int, int], None]
) -> TopicFile:
    model, client = engine.identity, engine.client()
    blocks, requests = blocks_tried(model.depth), [*examples.on, *examples.off]
    read: list[TopicExample] = []
    for texts in requests:
        read.append([each for t in texts for each in read_passages(engine, client, t, blocks)])
        if not read[-1] or not all(np.isfinite([*p.means.values()]).all() for p in read[-1]):
            raise BadInput(f"the model gives no finite states for the example {texts[0][:60]!r}")
        advance(len(read), len(requests))
    return fit_head(model, read[: len(examples.on)], read[len(examples.on) :], false_alarms)


def fit_head(
    model: ModelIdentity,
    on: Sequence[TopicExample],
    off: Sequence[TopicExample],
    false_alarms: float,
) -> TopicFile:
    tried = [_cross_validate(model, block, on, off) for block in on[0][0].means]
    best = max(tried, key=lambda each: each.separation)
    allowed, bound = alarms_allowed(len(off), false_alarms)
    threshold = max(0.0, float(np.sort(best.off)[-1 - allowed]))
    fitted = Fitted(
        on=len(on),
        found=int(np.count_nonzero(best.on > threshold)),
        off=len(off),
        false_alarms=int(np.count_nonzero(best.off > threshold)),
        rate_asked=false_alarms,
        rate_at_most=bound,
    )
    return TopicFile(
        model=model.name,
        revision=model.revision,
        weights=model.weights.hex(),
        tokenizer=model.tokenizer.hex(),
        block=best.head.block,
        threshold=threshold,
        fitted=fitted,
        centre=best.head.centre,
        direction=tuple(best.head.vector.tolist()),
    )


def blocks_tried(depth: int) -> list[int]:
    highest = depth // 2
    return sorted({-(-highest * n // BLOCKS_TRIED) for n in range(1, BLOCKS_TRIED + 1)})


def alarms_allowed(examples: int, rate: float) -> tuple[int, float]:
    """How many examples may stand above the threshold, and the bound on the rate that this gives.

    It is Clopper and Pearson's. With too few examples none may, and the bound is over `rate`.
    """
    alarms = np.arange(examples)
    bounds = betaincinv(alarms + 1, examples - alarms, CONFIDENCE)
    allowed = max(0, int(np.count_nonzero(bounds <= rate)) - 1)
    return allowed, float(bounds[allowed])


def examples_needed(rate: float) -> int:
    """Off the topic, for a bound of `rate`."""
    return int(np.ceil(np.log(1 - CONFIDENCE) / np.log1p(-rate)))


def _cross_validate(
    model: ModelIdentity, block: int, on: Sequence[TopicExample], off: Sequence[TopicExample]
) -> _BlockHead:
    sides = on, off
    means = [np.array([_mean(each, block) for each in side]) for side in sides]
    scores = [np.empty(len(side)) for side in sides]
    blank = TopicHead(
        weights=model.weights,
        tokenizer=model.tokenizer,
        block=block,
        direction=b"",
        centre=0.0,
        threshold=0.0,
    )
    heads = []
    for fold in range(FOLDS):
        kept_on, kept_off = (np.delete(each, np.s_[fold::FOLDS], axis=0) for each in means)
        vector = _discriminant(kept_on, kept_off)
        heads.append(head := _along(blank, vector, kept_off.mean(axis=0) @ vector))
        for side, found in zip(sides, scores, strict=True):
            found[fold::FOLDS] = [max(p.score(head) for p in each) for each in side[fold::FOLDS]]
    unit = float(scores[1].std()) or 1.0
    vector = np.mean([head.vector for head in heads], axis=0)
    centre = np.mean([head.centre for head in heads])
    return _BlockHead(
        _along(blank, vector / unit, centre / unit), scores[0] / unit, scores[1] / unit
    )


def _along(head: TopicHead, vector: Doubles, centre: float | np.floating) -> TopicHead:
    return replace(head, direction=vector.astype("<f4").tobytes(), centre=float(centre))


def _mean(example: TopicExample, block: int) -> Doubles:
    states, sizes = [each.means[block] for each in example], [each.tokens for each in example]
    return np.asarray(np.average(states, axis=0, weights=sizes))


def _discriminant(on: Doubles, off: Doubles) -> Doubles:  # each [examples, hidden]
    residuals = np.vstack([on - on.mean(axis=0), off - off.mean(axis=0)])
    deviations = residuals.std(axis=0) + 1e-9
    residuals /= deviations
    gap = (on.mean(axis=0) - off.mean(axis=0)) / deviations
    count, hidden = residuals.shape
    ridge = SHRINKAGE * max(count, hidden)
    if count < hidden:  # the same solution, from the smaller of the two systems
        gram = residuals @ residuals.T + ridge * np.eye(count)
        solved = gap - residuals.T @ np.linalg.solve(gram, residuals @ gap)
    else:
        solved = ridge * np.linalg.solve(residuals.T @ residuals + ridge * np.eye(hidden), gap)
    return np.asarray(solved / deviations)
