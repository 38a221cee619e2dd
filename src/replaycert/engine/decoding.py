"""Under a rule, decoding is the replay: the reply is what greedy decoding gives, with no mask.

The serving precision chooses each token. The other precision, and any final replay, are given the
same tokens in the same passes, each on rows of its own.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action, write_energies
from replaycert.certs.gates import Replay
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.reply import Dropped, Ending, Miss, Reply, Token
from replaycert.certs.terms import Subject
from replaycert.engine.drafts import Drafts
from replaycert.engine.leads import lead_of
from replaycert.engine.likeliest_choice import likeliest_choice
from replaycert.engine.logits_without_write import LogitsWithoutWrite
from replaycert.engine.logprobs import StepLogprobs, logprobs_of
from replaycert.engine.replay import Replayed
from replaycert.engine.reply_sequence import ReplySequence
from replaycert.engine.rows import Floats
from replaycert.engine.state import Baseline, State
from replaycert.engine.substitution import Substitution
from replaycert.engine.token_sequence import (
    StepOutput,
    TokenSequence,
    advance,
    confirmed,
    first_change,
)
from replaycert.lazy import cached_property
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.rules.cuts import can_cut, leaves_a_number_open
from replaycert.wire.v1 import Ids

FREE_ROWS = 8
"""A pass of so many costs about as much as one of a single row."""
NUMBER_LOOKAHEAD = 12
"""For so many tokens at most, the model is heard out on a number that it was steered away from."""


class _SteeredMeasures(NamedTuple):
    """What was measured at a written step, with no write there."""

    instead: int
    push: float
    displaced: int
    """The best token that the form allows."""


class Decoding:
    def __init__(
        self, state: State, subject: Subject, obey: Obey, hint: Ids = (), repeats: bool = False
    ) -> None:
        """If it `repeats`, a final replay follows behind."""
        self.state, self.subject, self.obey = state, subject, obey
        self.matcher = matcher = ReplyMatcher(state.engine.tokens.grammars.of(subject))
        self.writes: dict[int, Floats] = {}
        self._energies: dict[int, float] = {}
        """Of each step's last writes."""
        self.reply_sequences = {
            p: ReplySequence(state, p, matcher, obey.margin, watches=True) for p in PRECISIONS
        }
        self.final = (
            ReplySequence(state, obey.protocol.serving, matcher, obey.margin) if repeats else None
        )
        self.clear = 0
        """So many steps have been run by every sequence, and keep the rule in both precisions."""
        self._serving = self.reply_sequences[obey.protocol.serving]
        self._every = [*self.reply_sequences.values(), *([self.final] if self.final else [])]
        self._drafts = Drafts(state.prompt_ids, state.client, hint)
        self.unwritten = LogitsWithoutWrite(self._serving.sequence, matcher)
        self._substitution = Substitution(matcher, self.unwritten, subject.rule.most_push)
        self._steered: dict[int, _SteeredMeasures] = {}
        self._logprobs: list[StepLogprobs] = []
        self.is_planned = subject.is_planned

    @property
    def is_stuck(self) -> bool:
        """Whether the step after those that are `clear` has been run, and is not."""
        return self.clear < min(len(reply_sequence.leads) for reply_sequence in self._every)

    @property
    def has_ended(self) -> bool:
        return self.matcher.ending is not None and self.clear == len(self.matcher.ids)

    def run(self, limit: int | None = None) -> None:
        """To the end, the serving precision's first miss, or so many steps."""
        limit = limit or self.obey.rule.max_tokens
        while self._goes_on(limit) or any(
            len(t.leads) < len(self.matcher.ids) for t in self._every
        ):
            self.advance(limit)

    def run_past(self, steps: int) -> None:
        """Until so many are clear, or one of them is not. The same passes begin on what follows."""
        step, limit = len(self.matcher.ids), self.obey.rule.max_tokens
        if self._goes_on(limit) and step in self.writes and self.unwritten.has(step):
            self._expect(step)
        while self.clear < steps and not (self.is_stuck or self.has_ended):
            self.advance(limit)

    def advance(self, limit: int) -> None:
        """One pass. The serving precision checks drafts, and the others mostly catch up later."""
        matcher, serving, goes_on = self.matcher, self._serving, self._goes_on(limit)
        known = matcher.ids[:] if goes_on else matcher.ids[:-1]
        guessed = (
            serving.sequence.guessing(lambda: self._drafts.guess(matcher, limit)) if goes_on else ()
        )
        behind = [
            reply_sequence
            for reply_sequence in self._every
            if len(reply_sequence.leads) <= len(known)
        ]
        followed = guessed[: self._worth_following(guessed)]
        asked = [(t.sequence, [*known, *(guessed if t is serving else followed)]) for t in behind]
        found = dict(zip(behind, advance(asked, self.writes), strict=True))
        if goes_on:
            self._say(found.pop(serving), guessed, limit)
        for reply_sequence, steps in found.items():
            reply_sequence.note([step for step in steps if step.number < len(matcher.ids)])
            reply_sequence.sequence.rewind(len(matcher.ids))
        while self.is_stuck and all(
            self.obey.is_clear(reply_sequence.leads[self.clear].size)
            for reply_sequence in self.reply_sequences.values()
        ):
            self.clear += 1

    def rewind(self, steps: int) -> None:
        """Keep only the first steps."""
        if steps < len(self.matcher.ids):
            self._drafts.hint = tuple(self.matcher.ids)
        self.matcher.rewind(steps)
        for reply_sequence in self._every:
            reply_sequence.rewind(steps)
        self.clear = min(self.clear, steps)
        self.unwritten.rewind(steps)
        del self._logprobs[steps:]
        self._steered = {step: each for step, each in self._steered.items() if step < steps}

    def back_up(self, floor: int) -> int:
        """From the last step, which missed, to the start of any banned word. Returns that step."""
        matcher = self.matcher
        step = len(matcher.ids) - 1
        if matcher.grammar.banned is None or self.is_planned:
            return step
        start = self._substitution.back_up(step, floor, self.writes)
        if start in matcher.dropped:
            self.writes = {each: values for each, values in self.writes.items() if each < start}
            self.rewind(start)
        return start

    def needed_push(self, step: int) -> float:
        """The least that could take the reply past this step, which has no write."""
        matcher = self.matcher
        if matcher.grammar.banned is None:
            return 0.0
        if not self.is_planned:
            return self._substitution.choose(step).push
        best = int(self.unwritten.at(step).argmax())
        says_a_ban = matcher.allowed(step)[best] and matcher.is_banned(step, best)
        return math.inf if says_a_ban else self._push_of_a_choice

    def keeps_its_push(self, start: int, stop: int) -> bool:
        """Whether these steps do, and the words to come could show none of them to garble."""
        matcher, most = self.matcher, self.subject.rule.most_push
        written = [step for step in range(start, stop) if step in self.writes]
        moved = [step for step in written if self._steered[step].displaced != matcher.ids[step]]
        if moved and matcher.grammar.banned and not self.has_ended:
            since = matcher.said(self.clear)[len(matcher.said(moved[-1])) :]
            if not matcher.grammar.near_spellings.is_settled(since):
                return False
        return all(self._push(step) <= most for step in written)

    def resists_forced_text(self, step: int) -> bool:
        """Whether this step's token is forced and follows a write, so that more may well miss."""
        return step - 1 in self.writes and self.matcher.forced_token(step) is not None

    def restart_checks(self) -> None:
        """Every sequence but the serving one starts again from the snapshot.

        So no older row has a part in the other precision's leads, or in the final replay's.
        """
        for reply_sequence in self._every:
            if reply_sequence is not self._serving:
                reply_sequence.rewind(0)
        self.clear = 0

    def borrowed(self, final: ReplySequence | None) -> int:
        """How many others' rows its sequences have read. A final replay may share none."""
        sequences = [reply_sequence.sequence for reply_sequence in self.reply_sequences.values()]
        count = sum(sequence.borrowed for sequence in sequences)
        if final:
            count += final.sequence.borrowed + len(
                final.sequence.owners & self._serving.sequence.owners
            )
        return count

    def rewrite(self, start: int, action: Action) -> None:
        """Replace the writes from `start` on. The action counts its steps from there."""
        kept = {step: values for step, values in self.writes.items() if step < start}
        old, self.writes = self.writes, kept | writes_of(action, start)
        energies = write_energies(action.values).sum(axis=1).tolist()
        self._energies.update(zip(writes_of(action, start), energies, strict=True))
        self.rewind(first_change(old, self.writes, len(self.matcher.ids)))

    def energy(self, start: int = 0, stop: float = math.inf) -> float:
        return sum(self._energies[step] for step in self.writes if start <= step < stop)

    def action(self, start: int = 0, stop: float = math.inf) -> Action:
        """The writes to these steps, counted from `start`."""
        steps, abi = [step for step in sorted(self.writes) if start <= step < stop], self.state.abi
        values = np.reshape([self.writes[step] for step in steps], (len(steps), *abi.shape[1:]))
        return Action(values, abi.layers, [step - start for step in steps])

    def replayed_as_given(self, salt: bytes) -> Replayed:
        """What has been run, with writes that are not our own finders', and may hide a push."""
        replayed, carried = self.replayed(salt), 0.0
        if self.writes and not self.is_planned and self.obey.has_ended(self._ending):
            sequence = TokenSequence(self.state, self.obey.protocol.serving)
            carried = self._substitution.carried_push(sequence, min(self.writes) + 1)
        return replayed._replace(
            reply=replayed.reply and replace(replayed.reply, carried_push=carried)
        )

    def replayed(self, salt: bytes, start: int = 0, stop: int | None = None) -> Replayed:
        """What has been run. With a `stop`, it is a segment of steps that are `clear`."""
        steps, spell = slice(start, stop), self.matcher.grammar.token_bytes.token
        reply = self._reply(
            salt, range(len(self.matcher.ids))[steps], "open" if stop else self._ending
        )
        if (
            self.subject.version >= 3
            and (can_cut(self.subject.rule) or self.matcher.is_in_call())
            and self.obey.has_ended(reply.ending)
        ):
            heard = map(self._heard_out, sorted(self.writes), reply.instead)
            reply = replace(reply, instead=tuple(heard))
        misses = [
            Miss(self.subject.salt, step, precision, spell(lead.rival), lead.size)
            for precision, reply_sequence in self.reply_sequences.items()
            for step, lead in enumerate(reply_sequence.leads[steps])
            if math.isfinite(lead.size) and not self.obey.is_clear(lead.size)
        ]
        fp32, bf16 = (self._replay(precision, steps) for precision in PRECISIONS)
        return Replayed(fp32, bf16, Miss.first_of(misses), reply, self.borrowed(self.final))

    @property
    def _ending(self) -> Ending:
        if self.matcher.ending and self.obey.is_clear(self._serving.leads[-1].size):
            return self.matcher.ending
        return "miss" if self.is_stuck else "open"

    def _expect(self, step: int) -> None:
        """Guess the token that a write to the next step is for, and then the draft after it."""
        matcher = self.matcher
        token = matcher.forced_token()
        if token is None:
            token = self._substitution.choose(step).token
        if token is None:
            return
        self._drafts.hint = ()
        matcher.take(token)
        if matcher.ending is None:
            draft = self._drafts.guess(matcher, self.obey.rule.max_tokens)
            self._drafts.hint = (*matcher.ids, *draft, token)  # a hint's last token is never read
        matcher.rewind(step)

    def _worth_following(self, guessed: Ids) -> int:
        """How many guessed tokens the other sequences read too.

        A step that misses waits for them, and under a form that is often. Their rows would
        otherwise need a pass of their own.
        """
        said, others = len(self.matcher.ids), len(self._every) - 1
        written = max(self.writes, default=-1) + 1 - said
        is_free = self.subject.rule.form is None or self.matcher.form_text() is None
        is_free = is_free and not self.matcher.is_in_call()
        if is_free or not self.state.client.has_spare_rows:
            return max(written, 0)
        return max(written, 1, (FREE_ROWS - 1 - len(guessed)) // others - 1)

    def _goes_on(self, limit: int) -> bool:
        has_missed = any(not self.obey.is_clear(lead.size) for lead in self._serving.leads[-1:])
        return not (self.matcher.ending or has_missed or len(self.matcher.ids) >= limit)

    def _say(self, steps: Sequence[StepOutput], guessed: Ids, limit: int) -> None:
        matcher, serving, said = self.matcher, self._serving, len(self.matcher.ids)
        for step in confirmed(steps, matcher.ids, guessed):
            serving.note([step])
            matcher.take(serving.leads[-1].best)
            self._logprobs.append(logprobs_of(self.state, step.logits, matcher.ids[-1]))
            if step.number not in self.writes:
                self.unwritten.note(step.number, step.logits)
            if not self._goes_on(limit):
                break
        written = [n for n in range(said, len(matcher.ids)) if n in self.writes]
        for n, logits in zip(written, self.unwritten.at_each(written), strict=True):
            scores = self.state.sampler.scores(matcher, n, logits, is_written=False)
            self._steered[n] = _SteeredMeasures(
                int(scores.argmax()), *self._substitution.push(n, logits, scores)
            )
        serving.sequence.rewind(len(matcher.ids))
        last = len(matcher.ids) - 1
        if matcher.ending and last in self.writes and not matcher.is_in_call(last):
            final_step = self._reply(b"", range(last, last + 1), matcher.ending)
            if self.obey.is_silenced(
                final_step, self.action(last)
            ):  # so its end is forbidden there
                scores = serving.scores(steps[last - steps[0].number])
                serving.leads[-1] = lead_of(scores, matcher.allowed(last) & ~matcher.enders(last))

    def _reply(self, salt: bytes, steps: range, ending: Ending) -> Reply:
        matcher, spell = self.matcher, self.matcher.grammar.token_bytes.token
        written = [step for step in steps if step in self.writes]
        instead = tuple(spell(self._steered[step].instead) for step in written)
        reply = Reply(salt, tuple(spell(matcher.ids[step]) for step in steps), ending, instead)
        if self.subject.version < 3:
            return reply
        dropped = tuple(
            Dropped(step - steps.start, tuple(map(spell, each)))
            for step in steps
            for each in matcher.dropped.get(step, ())
        )
        logprobs = self._logprobs[steps.start : steps.stop]
        is_unaided = ending == "miss" and steps[-1] not in self.writes
        return replace(
            reply,
            version=3,
            pushes=tuple(map(self._push, written)),
            needed_push=self.needed_push(steps[-1]) if is_unaided else 0.0,
            dropped=dropped,
            logprobs=tuple(each.said for each in logprobs),
            alternatives=tuple(each.best for each in logprobs if each.best),
        )

    def _push(self, step: int) -> float:
        if self.is_planned:
            return self._push_of_a_choice
        _, push, displaced = self._steered[step]
        return math.inf if self._substitution.garbles(step, displaced) else push

    @cached_property
    def _push_of_a_choice(self) -> float:
        """A string of `one_of` is the user's own choice, unless a ban took away the model's."""
        grammar = self.matcher.grammar
        if not grammar.banned_choices:
            return 0.0
        *ids, _ = likeliest_choice(self.state, grammar, self.obey.protocol.serving)
        text = b"".join(grammar.token_bytes.of[token] for token in ids)
        return math.inf if text in grammar.banned_choices else 0.0

    def _replay(self, precision: Precision, steps: slice) -> Replay:
        replay = self.reply_sequences[precision].replay(steps)
        if not (replay.leads and math.isfinite(self.energy())):
            return Replay()
        return replace(
            replay, zero_differences=first_baselines(self.state)[precision].zero_differences
        )

    def _heard_out(self, step: int, own: Token) -> Token:
        """With no write from this step on, so that the audit can tell a number that was cut."""
        matcher, state = self.matcher, self.state
        ids, before, spelling = [*matcher.ids[:step], own.id], matcher.form_text(step), own.spelling
        if (
            before is None
            or not (can_cut(self.subject.rule) or matcher.is_in_call(step))
            or own.id == matcher.ids[step]
            or not leaves_a_number_open(before, spelling)
        ):
            return own
        earlier = {each: values for each, values in self.writes.items() if each < step}
        last = min(step + NUMBER_LOOKAHEAD, state.engine.tokens.window - len(state.prompt_ids))
        for each in self._serving.sequence.fork(step).follow(ids, earlier):
            ids.append(int(each.logits.argmax()))
            if ids[-1] in self.obey.rule.eos_ids:
                break
            spelling += matcher.grammar.token_bytes.of[ids[-1]]
            if len(ids) >= last or not leaves_a_number_open(before, spelling):
                break
        return Token(own.id, spelling)


def first_baselines(state: State) -> Mapping[Precision, Baseline]:
    """Of the prompt's last token alone."""
    return state.baselines(state.tree(((0,),)), resumes=False)


def writes_of(action: Action, start: int = 0) -> dict[int, Floats]:
    return {start + n: values for n, values in zip(action.steps or (), action.values, strict=True)}
