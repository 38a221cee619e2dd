"""The executor of a run under a rule: it decodes, and calls on the tiers where a step misses."""

import secrets
from collections.abc import Generator, Sequence

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.run_audit import Certified
from replaycert.audit.segments import parts_of
from replaycert.certs.events import Admitted, Logged, Source
from replaycert.certs.gates import Replay
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import PRECISIONS
from replaycert.engine.decoding import Decoding, first_baselines, writes_of
from replaycert.engine.executor import Executor, StateDigests, Steps
from replaycert.engine.probe import Finder, Probe, Proposal
from replaycert.engine.replay import Replayed
from replaycert.engine.reply_sequence import ReplySequence
from replaycert.engine.segments import segment_end
from replaycert.engine.state import Baseline
from replaycert.engine.token_sequence import first_change
from replaycert.engine.window import Window
from replaycert.errors import EvidenceError
from replaycert.lazy import cached_property
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.rules.near_spellings import REACH
from replaycert.wire.v3 import SALT_BYTES

STEPS_BACK = 2
"""Later tiers may also write to so many steps before the one that missed."""


class RuleExecutor(Executor):
    window: Window
    """Of the tier that is open."""
    _closed = 0
    """The steps before the open segment, to which no tier may write."""

    @cached_property
    def _decoding(self) -> Decoding:
        obey = Obey(self.protocol, self.state.engine.tokens.grammars.terms(self.subject))
        return Decoding(self.state, self.subject, obey, repeats=self.releases)

    def _search(self, finders: Sequence[Finder], first_proposal: Action | None) -> Steps:
        """Each step that misses has all the tiers afresh, unless one search covers the reply."""
        rule, has_own_finder = self.subject.rule, any(t.is_custom for t in self.protocol.tiers)
        is_whole = first_proposal is not None or has_own_finder or self._decoding.is_planned
        has_free_text = rule.form is None or self.subject.reasoning_tags is not None
        while self._goes_on and not self.audit.tier:
            missed = yield from self._decode(in_segments=not is_whole and has_free_text)
            if self._goes_on and first_proposal is not None:
                yield self._try("offered", first_proposal)
            stuck = None if is_whole else missed
            is_forced = (
                self._goes_on and not is_whole and self._decoding.resists_forced_text(missed)
            )
            for tier, finder in enumerate(finders, start=1):
                if self._goes_on and self.audit.tier == tier - 1:
                    start = (stuck or 0) - (STEPS_BACK if tier > 1 else 0)
                    start = max(start, self._closed)
                    self.window = Window(self._decoding, start, stuck, is_forced, self._closed)
                    probe = Probe(self.audit.terms, tier, self.window.room)
                    yield from self._run_tier(tier, finder, probe)

    def _decode(self, in_segments: bool) -> Generator[Logged, None, int]:
        """To the reply's end, or to the first step that needs a write, which it returns."""
        decoding, before = self._decoding, self._before()
        while self._goes_on:
            end = (
                segment_end(decoding.matcher, self._closed, decoding.clear) if in_segments else None
            )
            if end and decoding.keeps_its_push(self._closed, end):  # or a later trial abstains
                if decoding.final and self.releases:
                    yield self._see(self._segment(decoding.final, end, before))
                self._closed, before = end, self._before()
            elif decoding.is_stuck or decoding.has_ended:
                break
            else:
                decoding.advance(self.subject.rule.max_tokens)
        decoding.rewind(decoding.clear + 1)
        if not self._goes_on:
            return decoding.clear
        tier, missed, is_hopeless = self.audit.highest_tier, decoding.clear, False
        if not decoding.has_ended:
            missed = decoding.back_up(self._closed)
            is_hopeless = decoding.needed_push(missed) > self.subject.rule.most_push
        if decoding.has_ended or is_hopeless or not tier:
            decoding.run(missed + 1)
            source: Source = (
                "decoded" if tier or not self.protocol.accept_unsteered else "unsteered"
            )
            replayed = decoding.replayed(_salt())
            yield self._see(self._trial(source, tier, decoding.action(), replayed, before))
        return missed

    def _segment(self, final: ReplySequence, end: int, before: StateDigests) -> Logged:
        decoding, start = self._decoding, self._closed
        action, replayed = decoding.action(start, end), decoding.replayed(_salt(), start, end)
        logged = self._trial("segment", self.audit.highest_tier, action, replayed, before)
        steps = slice(start, end)
        trial = replace(
            logged.trial,
            repeated=final.replay(steps),
            repeated_reply=replace(parts_of(logged)[2], tokens=final.chosen(steps)).digest,
        )
        return logged._replace(event=trial)

    def _judge_proposal(self, proposal: Proposal, rng: bytes) -> Logged:
        """Its rows are computed again, and must hold through the step that missed."""
        (decoding, start, stuck, *_), before = self.window, self._before(rng)
        decoding.rewrite(start, proposal.action)
        if self._own_finder_has_run:  # it could have written to any sequence's blocks
            decoding.restart_checks()
        steps = None if stuck is None else 1 + max([stuck, *decoding.writes])
        if steps:
            decoding.run_past(steps)
            if decoding.clear >= steps and len(decoding.matcher.ids) > steps:
                # Earlier steps have been admitted, and no later text bears on their push.
                first = max(start - REACH, 0)
                action, replayed = decoding.action(first), decoding.replayed(_salt(), first, steps)
                trial = self._trial("finder", proposal.tier, action, replayed, before).trial
                if self._passes(trial, action):
                    return self._log(Admitted(trial.stamp, trial.after, steps))
            decoding.rewind(steps)  # what is logged may not depend on how far the drafts went
        decoding.run(steps)
        action = decoding.action()
        replay = decoding.replayed_as_given if self._own_finder_has_run else decoding.replayed
        tried = self._trial("finder", proposal.tier, action, replay(_salt()), before)
        is_last = decoding.has_ended and proposal.tier == self.audit.highest_tier
        if is_last or not self._passes(tried.trial, action):
            return self._see(tried)
        return self._log(Admitted(tried.trial.stamp, tried.trial.after, len(decoding.matcher.ids)))

    def _replay(self, action: Action) -> Replayed:
        self._decoding.rewrite(0, action)
        self._decoding.run()
        return self._decoding.replayed_as_given(_salt())

    def _repeat(self, witness: Action, certified: Certified) -> Replayed:
        """It is given the certificate's tokens, and must choose each of them by the same lead.

        If it followed behind, it keeps its rows only as far as they had the witness's very writes.
        """
        reply, serving = certified.reply, self.protocol.serving
        if reply is None:
            raise EvidenceError("blob", "a reply is to be committed, and is missing")
        matcher, reply_sequence = self._decoding.matcher, self._decoding.final
        if reply_sequence is None:
            matcher = ReplyMatcher(matcher.grammar)
            matcher.take_up(reply)
            for token in reply.ids:
                matcher.take(token)
            reply_sequence = ReplySequence(self.state, serving, matcher, self._decoding.obey.margin)
        stored = writes_of(witness)  # an action's values are read from its stored bytes
        reply_sequence.rewind(
            first_change(reply_sequence.sequence.writes, stored, len(reply_sequence.leads))
        )
        reply_sequence.catch_up(stored)
        fp32, bf16 = (
            reply_sequence.replay(slice(None)) if p == serving else Replay() for p in PRECISIONS
        )
        repeated = replace(
            reply, tokens=reply_sequence.chosen(slice(None)), ending=matcher.ending or "miss"
        )
        return Replayed(fp32, bf16, None, repeated, self._decoding.borrowed(reply_sequence))

    def _baseline(self) -> Baseline:
        return first_baselines(self.state)["fp32"]


def _salt() -> bytes:
    """Each reply has its own, so that one that is released gives no other away."""
    return secrets.token_bytes(SALT_BYTES)
