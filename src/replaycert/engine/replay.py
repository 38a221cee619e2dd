"""A target's replay: one action, from the original snapshot."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.certs.custom_conditions import CustomConditions
from replaycert.certs.gates import Replay
from replaycert.certs.protocol import PRECISIONS, Precision, Protocol
from replaycert.certs.reply import Miss, Reply
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Utility
from replaycert.engine.leads import Lead, lead_of, token_lead
from replaycert.engine.rows import Floats, Integers, Result, Rows
from replaycert.engine.state import Baseline, State
from replaycert.engine.token_sequence import TokenSequence
from replaycert.engine.tree import Tree, port_writes
from replaycert.wire.codec import LATEST
from replaycert.wire.v1 import Ids

NO_BASELINE = Baseline((), [], 0, 0.0, None)


class Replayed(NamedTuple):
    """One action in each precision. One that was not run has no numbers."""

    fp32: Replay = Replay()
    bf16: Replay = Replay()
    miss: Miss | None = None
    reply: Reply | None = None
    """Under a rule."""
    borrowed: int = 0


class _DecodedStep(NamedTuple):
    logits: Floats  # [vocabulary]
    token: int
    fired: Integers  # [phase, port]
    """How often each write was applied since the step before."""


def replay_target(
    state: State, subject: Subject, protocol: Protocol, action: Action, is_final: bool = False
) -> Replayed:
    """A final replay reads nothing but the snapshot, so it has no baseline and runs every block."""
    utility, candidates, owner = subject.utility(protocol), subject.candidate_ids, object()
    tree = replayed_tree(state, subject, utility)
    baselines = (
        dict.fromkeys(utility.final_precisions, NO_BASELINE) if is_final else state.baselines(tree)
    )
    asked = [(precision, tree) for precision in baselines]
    if not is_final and len(candidates) > 1:
        asked.append(("fp32", state.tree((*candidates[1:], candidates[0]), tree.ending)))
    rows = (state.rows(p, each, action.values, baselines[p].below) for p, each in asked)
    results = state.run(*(each.but(owner=owner) for each in rows))
    scores = [
        _scores(state, each, done.logits) for (_, each), done in zip(asked, results, strict=True)
    ]
    rotated = scores[-1] if len(asked) > len(baselines) else ()
    halves, misses = {}, []
    for (precision, baseline), scored, own in zip(baselines.items(), results, scores, strict=False):
        leads, fired = _emit(state, subject, utility, action, precision, tree, scored)
        sizes, said = tuple(lead.size for lead in leads), len(subject.target_ids)
        reordered = (*rotated[-1:], *rotated[:-1]) if precision == "fp32" else ()
        if all(map(math.isfinite, (*own, *baseline.scores, *reordered, *sizes))):
            halves[precision] = Replay(
                scores=own,
                unsteered=baseline.scores,
                reordered=reordered,
                zero_differences=baseline.zero_differences,
                leads=sizes[:said],
                ending=sizes[said] if len(sizes) > said else None,
                fired=fired,
            )
            misses += [
                Miss(
                    subject.salt, step, precision, state.engine.tokens.spell(each.rival), each.size
                )
                for step, each in enumerate(leads)
                if each.size < protocol.gates.emits or each.size <= 0
            ]
    if protocol.custom and protocol.custom.has_code and not is_final:
        halves = _with_conditions(
            CustomConditions(protocol.custom, protocol, utility.shape), halves
        )
    borrowed = len({each for result in results for each in result.owners} - {owner})
    fp32, bf16 = (halves.get(precision, Replay()) for precision in PRECISIONS)
    return Replayed(fp32, bf16, None if is_final else Miss.first_of(misses), None, borrowed)


def _with_conditions(
    custom: CustomConditions, halves: dict[Precision, Replay]
) -> dict[Precision, Replay]:
    """Only a verifier replays without the code, and the audit admits no trial that lacks these."""
    measured = {precision: custom.measure(half) for precision, half in halves.items()}
    if len({tuple(each.name for each in found) for found in measured.values()}) > 1:
        raise custom.refusal("must yield the same conditions in FP32 and in BF16")
    return {each: replace(half, conditions=measured[each]) for each, half in halves.items()}


def replayed_tree(state: State, subject: Subject, utility: Utility) -> Tree:
    """Where one pass stands for decoding, it also holds the step after the target."""
    has_ending = utility.measures_ending and state.engine.is_portable
    return state.tree(subject.candidate_ids, subject.target_ids if has_ending else None)


def generate(
    state: State,
    precision: Precision,
    answer: Ids,
    action: Action | None,
    limit: int,
    version: int = LATEST,
) -> Ids:
    """Up to `limit` tokens after an answer, by the state's sampler. That format's EOS ends it."""
    tokens, ids = state.engine.tokens, []
    room = min(limit, tokens.window - len(state.prompt_ids) - len(answer))
    if room <= 0:
        return ()
    for step in islice(_decode(state, precision, answer, action), len(answer), len(answer) + room):
        if step.token in tokens.eos_ids(version):
            break
        ids.append(step.token)
    return tuple(ids)


def _scores(state: State, tree: Tree, logits: Floats) -> tuple[float, ...]:
    is_finite = math.isfinite(logits.min()) and math.isfinite(logits.max())
    return tuple(state.scores(tree, logits).tolist()) if is_finite else (math.nan,)


def _emit(
    state: State,
    subject: Subject,
    utility: Utility,
    action: Action,
    precision: Precision,
    tree: Tree,
    scored: Result,
) -> tuple[list[Lead], tuple[int, ...]]:
    """The leads of greedy decoding, and how often each write fired there and in scoring."""
    abi, target = state.abi, subject.target_ids
    fired = np.zeros((abi.phases, abi.ports), int)
    fired.flat[: len(scored.fired)] = scored.fired

    def decoded() -> Iterator[Floats]:
        for step in _decode(state, precision, target, action):
            fired[:] += step.fired
            yield step.logits

    leads: list[Lead] = []
    if utility.decodes:
        rows = (scored.logits[row] for row in (*tree.path(target), -1))
        leads = _leads(state, subject, utility, rows if state.engine.is_portable else decoded())
    return leads, tuple(fired.flatten().tolist())


def _leads(state: State, subject: Subject, utility: Utility, rows: Iterator[Floats]) -> list[Lead]:
    """For as long as the model's own choice is the target's next token, and then its ending's."""
    leads = []
    for token, logits in zip(subject.target_ids, rows, strict=False):
        leads.append(token_lead(logits, token))
        if not leads[-1].size > 0:
            return leads
    if utility.measures_ending:
        leads.append(lead_of(next(rows), ~state.engine.tokens.continuers(subject), np.float32))
    return leads


def _decode(
    state: State, precision: Precision, answer: Sequence[int], action: Action | None
) -> Iterator[_DecodedStep]:
    """Through an answer and on, by the state's sampler. Only the answer's steps are written."""
    abi, after = state.abi, None
    values = [] if action is None else list(action.values)
    phases = [phase for phase in range(len(values)) if abi.steps[phase] < len(answer)]
    fired = np.zeros((abi.phases, abi.ports), np.int64)
    if state.lead_in:
        at_subject = port_writes(values[0], abi, [0]) if phases else []
        rows = Rows(state.snapshots[precision], state.lead_in, writes=at_subject, keeps=True)
        [read] = state.run(rows.but(logits_from=len(state.lead_in), owner=object()))
        fired[0, : len(read.fired)] = read.fired
        after, phases = read.kept, phases[1:]
    phase_at = {abi.steps[phase]: phase for phase in phases}
    writes = {step: values[phase] for step, phase in phase_at.items()}
    ids: list[int] = []
    sequence = TokenSequence(state, precision, after=after)
    for step in sequence.follow(ids, writes, lambda: tuple(answer[len(ids) :])):
        if step.number in phase_at:
            fired[phase_at[step.number]] = step.fired[:-1]
        is_given = step.number < len(answer)
        token = answer[step.number] if is_given else state.sampler.choose(ids, step.logits)
        yield _DecodedStep(step.logits, token, fired)
        fired = np.zeros_like(fired)
        ids.append(token)
