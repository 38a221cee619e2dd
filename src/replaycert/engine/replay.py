"""Replay: one action, one precision, from the original snapshot, on the stock model."""

import math
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.abi.action import Action
from replaycert.certs.gates import Replay
from replaycert.certs.protocol import PRECISIONS, Precision, Protocol
from replaycert.certs.reply import Miss, Reply
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Utility
from replaycert.engine.pacing import Paced, finish
from replaycert.engine.passes import Pass
from replaycert.engine.state import State
from replaycert.engine.tree import Tree, port_writes
from replaycert.wire.codec import LATEST
from replaycert.wire.v1 import Ids


class Replayed(NamedTuple):
    """One action, replayed alone in each precision."""

    fp32: Replay
    bf16: Replay
    miss: Miss | None
    reply: Reply | None = None
    """Under a rule."""


class _Emitted(NamedTuple):
    leads: tuple[float, ...] = ()
    ending: float | None = None
    rivals: tuple[int, ...] = ()
    """The best other token at each step, and at the ending."""

    @property
    def every_lead(self) -> tuple[float, ...]:
        return self.leads if self.ending is None else (*self.leads, self.ending)


def replay_target(
    state: State, subject: Subject, protocol: Protocol, action: Action, reorders: bool
) -> Paced[Replayed]:
    replays, misses = {}, []
    for precision in PRECISIONS:
        replaying = _replay(state, subject, protocol, action, precision, reorders)
        replays[precision], emitted = yield from replaying
        for step, (lead, rival) in enumerate(zip(emitted.every_lead, emitted.rivals, strict=True)):
            if lead < protocol.gates.emits or lead <= 0:
                token = state.pair.tokens.spell(rival)
                misses.append(Miss(subject.salt, step, precision, token, lead))
    return Replayed(replays["fp32"], replays["bf16"], Miss.first_of(misses))


def replay(
    state: State, subject: Subject, protocol: Protocol, action: Action, precision: Precision
) -> Replay:
    return finish(_replay(state, subject, protocol, action, precision, reorders=True))[0]


def _replay(
    state: State,
    subject: Subject,
    protocol: Protocol,
    action: Action,
    precision: Precision,
    reorders: bool,
) -> Paced[tuple[Replay, _Emitted]]:
    values = torch.tensor(action.values, device=state.pair.device)
    candidates, utility = subject.candidate_ids, subject.utility(protocol)
    tree = replayed_tree(state, subject, utility)
    baseline = (yield from state.baselines(tree))[precision]
    yield
    scores, scored = _score(state, precision, tree, values, baseline.below)
    fired = scored.fired
    reordered: tuple[float, ...] = ()
    if reorders and precision == "fp32" and len(candidates) > 1:
        yield
        other_order = state.tree((*candidates[1:], candidates[0]), tree.ending)
        rotated, _ = _score(state, precision, other_order, values, baseline.below)
        reordered = (rotated[-1], *rotated[:-1])
    emitted = _Emitted()
    if utility.decodes and state.pair.one_pass:
        rows = scored.logits[0, [*tree.path(subject.target_ids), -1]]
        emitted = yield from _emit(state, subject, utility, iter(rows))
    elif utility.decodes:
        decoding: list[int] = []
        steps = _decode(state, precision, subject.target_ids, values, decoding)
        emitted = yield from _emit(state, subject, utility, steps)
        fired = [a + b for a, b in zip_longest(fired, decoding, fillvalue=0)]
    if not all(map(math.isfinite, (*scores, *baseline.scores, *reordered, *emitted.every_lead))):
        return Replay(), _Emitted()
    unreached = state.abi.phases * state.abi.ports - len(fired)
    measured = Replay(
        scores=scores,
        unsteered=baseline.scores,
        reordered=reordered,
        zero_differences=baseline.zero_differences,
        leads=emitted.leads,
        ending=emitted.ending,
        fired=(*fired, *[0] * unreached),
    )
    return measured, emitted


def first_row(state: State) -> Tree:
    """The prompt's last token alone."""
    return state.tree(((0,),))


def replayed_tree(state: State, subject: Subject, utility: Utility) -> Tree:
    """Where one pass stands for decoding, it also holds the step after the target."""
    has_ending = utility.measures_ending and state.pair.one_pass
    return state.tree(subject.candidate_ids, subject.target_ids if has_ending else None)


def generate(
    state: State,
    precision: Precision,
    answer: Ids,
    action: Action | None,
    limit: int,
    version: int = LATEST,
) -> Ids:
    return finish(generating(state, precision, answer, action, limit, version))


def generating(
    state: State,
    precision: Precision,
    answer: Ids,
    action: Action | None,
    limit: int,
    version: int = LATEST,
) -> Paced[Ids]:
    """Up to `limit` greedy tokens after an answer. It stops at that format's end tokens."""
    values = None if action is None else torch.tensor(action.values, device=state.pair.device)
    ends = state.pair.tokens.ends(version)
    room = min(limit, state.pair.tokens.window - len(state.prompt_ids) - len(answer))
    if room <= 0:
        return ()
    ids: list[int] = []
    steps = _decode(state, precision, answer, values, [])
    for step, logits in enumerate(islice(steps, len(answer) + room)):
        if step >= len(answer):
            token = best_token(logits)
            if token in ends:
                break
            ids.append(token)
        yield
    return tuple(ids)


def best_token(logits: Tensor) -> int:
    """Of equals, the lowest. NumPy finds it several times sooner than torch."""
    return int(logits.float().cpu().numpy().argmax())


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
    state: State, precision: Precision, tree: Tree, action: Tensor, below: bytes | None
) -> tuple[tuple[float, ...], Pass]:
    scored = state.score(precision, tree, action, below)
    scores = tree.scores(scored.logits[0], state.pair.networks[precision])
    if not all(map(math.isfinite, scored.logits.aminmax())):  # a NaN reaches both
        scores = scores * math.nan
    return tuple(scores.tolist()), scored


def _emit(
    state: State, subject: Subject, utility: Utility, steps: Iterator[Tensor]
) -> Paced[_Emitted]:
    """The leads, for as long as the model's own choice is the target's next token."""
    leads: list[float] = []
    rivals: list[int] = []
    for token, logits in zip(subject.target_ids, steps, strict=False):
        leads.append(float(token_lead(logits, token)))
        rivals.append(_best_among(logits, torch.arange(len(logits)) != token))
        if not leads[-1] > 0:
            break
        yield
    if not (leads[-1] > 0 and utility.measures_ending):
        return _Emitted(tuple(leads), None, tuple(rivals))
    logits, continuers = next(steps), state.pair.tokens.continuers(subject)
    rivals.append(_best_among(logits, continuers))
    return _Emitted(tuple(leads), float(ending_lead(logits, continuers)), tuple(rivals))


def _best_among(logits: Tensor, tokens: Tensor) -> int:
    """Both are [vocabulary]."""
    return best_token(logits.where(tokens.to(logits.device), -torch.inf))


def _decode(
    state: State, precision: Precision, answer: Ids, action: Tensor | None, fired: list[int]
) -> Iterator[Tensor]:
    """The logits of each step, through an answer and on greedily.

    Only steps that predict the answer are written. `fired` gains how often each write was applied.
    """
    past, token, step = state.snapshots[precision], state.prompt_ids[-1], 0
    while True:
        writes = []
        if action is not None and step < min(state.abi.phases, len(answer)):
            writes = port_writes(action, state.abi, step, [0])
        result = state.run(precision, [token], writes, past=past, keeps_past=True)
        fired += result.fired
        yield result.logits[0, 0]
        token = answer[step] if step < len(answer) else best_token(result.logits[0, 0])
        past, step = result.past, step + 1
