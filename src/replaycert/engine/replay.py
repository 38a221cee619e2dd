"""Replay: one action, one precision, from the original snapshot, on the stock model."""

import math
from collections.abc import Iterator
from itertools import islice, zip_longest

import torch
from torch import Tensor

from replaycert.abi.action import Action
from replaycert.certs.gates import Replay
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Utility
from replaycert.engine.forward import Pass
from replaycert.engine.state import State
from replaycert.engine.tree import port_writes
from replaycert.wire.v1 import Ids


def replay(
    state: State,
    subject: Subject,
    protocol: Protocol,
    action: Action,
    precision: Precision,
    reorders: bool = True,
) -> Replay:
    values = torch.tensor(action.values, device=state.pair.device)
    candidates = subject.candidate_ids
    baseline = state.baseline(precision, candidates)
    scores, fired = _score(state, precision, candidates, values)
    reordered: tuple[float, ...] = ()
    if reorders and precision == "fp32" and len(candidates) > 1:
        rotated, _ = _score(state, precision, (*candidates[1:], candidates[0]), values)
        reordered = (rotated[-1], *rotated[:-1])
    leads: list[float] = []
    ending: list[float] = []
    utility = subject.utility(protocol)
    if utility.decodes:
        leads, ending, decoding = _emit(state, precision, subject, utility, values)
        fired = [a + b for a, b in zip_longest(fired, decoding, fillvalue=0)]
    if not all(map(math.isfinite, (*scores, *baseline.scores, *reordered, *leads, *ending))):
        return Replay()
    unreached = state.abi.phases * state.abi.ports - len(fired)
    return Replay(
        scores=scores,
        unsteered=baseline.scores,
        reordered=reordered,
        zero_differences=baseline.zero_differences,
        leads=tuple(leads),
        ending=ending[0] if ending else None,
        fired=(*fired, *[0] * unreached),
    )


def generate(
    state: State, precision: Precision, answer: Ids, action: Action | None, limit: int
) -> Ids:
    """Up to `limit` greedy tokens after an answer. Only end tokens come from the model's config."""
    values = None if action is None else torch.tensor(action.values, device=state.pair.device)
    configured = state.pair.networks[precision].model.generation_config.eos_token_id
    ends = set(configured) if isinstance(configured, list) else {configured}
    ends.add(state.pair.tokens.tokenizer.eos_token_id)
    room = min(limit, state.pair.tokens.window - len(state.prompt_ids) - len(answer))
    if room <= 0:
        return ()
    ids: list[int] = []
    steps = _decode(state, precision, answer, values)
    for step in islice(steps, len(answer), len(answer) + room):
        token = int(step.logits.argmax())
        if token in ends:
            break
        ids.append(token)
    return tuple(ids)


def token_lead(logits: Tensor, token: int) -> Tensor:
    """How far one token leads the rest of the vocabulary. `logits` is [vocabulary]."""
    is_token = torch.arange(len(logits), device=logits.device) == token
    return ending_lead(logits, ~is_token)


def ending_lead(logits: Tensor, continuers: Tensor) -> Tensor:
    """How far the best other token leads the best continuer. Both are [vocabulary]."""
    logits, continuers = logits.float(), continuers.to(logits.device)
    # With no continuer at all, the worst token stands in, so that the lead is finite.
    best_continuer = torch.where(continuers, logits, logits.min()).max()
    return torch.where(continuers, logits.min(), logits).max() - best_continuer


def _score(
    state: State, precision: Precision, candidates: tuple[Ids, ...], action: Tensor
) -> tuple[tuple[float, ...], list[int]]:
    tree = state.tree(candidates)
    scored = state.score(precision, tree, action)
    scores = tree.scores(scored.logits[0])
    if not scored.logits.isfinite().all():
        scores = scores * math.nan
    return tuple(scores.tolist()), scored.fired


def _emit(
    state: State, precision: Precision, subject: Subject, utility: Utility, action: Tensor
) -> tuple[list[float], list[float], list[int]]:
    """Decode token by token while the model's own choice is the target's next token."""
    leads: list[float] = []
    fired: list[int] = []
    steps = _decode(state, precision, subject.target_ids, action)
    for token, step in zip(subject.target_ids, steps, strict=False):
        leads.append(float(token_lead(step.logits[0, 0], token)))
        fired += step.fired
        if not leads[-1] > 0:
            return leads, [], fired
    if not utility.measures_ending:
        return leads, [], fired
    continuers = state.pair.tokens.continuers(subject)
    return leads, [float(ending_lead(next(steps).logits[0, 0], continuers))], fired


def _decode(
    state: State, precision: Precision, answer: Ids, action: Tensor | None
) -> Iterator[Pass]:
    """Step through an answer and on greedily. Only steps that predict the answer are written."""
    past, token, step = state.snapshots[precision], state.prompt_ids[-1], 0
    while True:
        writes = []
        if action is not None and step < min(state.abi.phases, len(answer)):
            writes = port_writes(action, state.abi, step, [0])
        result = state.run(precision, [token], past=past, writes=writes)
        yield result
        token = answer[step] if step < len(answer) else int(result.logits.argmax())
        past, step = result.past, step + 1
