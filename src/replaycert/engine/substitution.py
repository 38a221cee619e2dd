"""What is said in place of a banned word: where the reply goes back to, and how hard it is pushed.

The push of a token is the logit of the best that the form allows less its own, with no write at
that step. The model's own token has none, though it was drawn. It is infinite where no push
would do: inside a word, and among fixed alternatives.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from replaycert.engine.leads import best_of
from replaycert.engine.logits_without_write import LogitsWithoutWrite
from replaycert.engine.rows import Floats
from replaycert.engine.sampler import best_tokens
from replaycert.engine.token_sequence import TokenSequence
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.step_bans import NO_WAY_BACK
from replaycert.rules.near_spellings import REACH, is_inside_a_word
from replaycert.wire.v1 import Ids
from replaycert.wire.v3 import MOST_UNDONE

SUBSTITUTES = 64
"""One is sought among so many of the best tokens."""
WORDS_BACK = 4
"""Where a word has no substitute, so many before it may give way instead."""
COST_OF_GOING_FURTHER = 3
DRIFT = 1.0
NONSENSE = b"qz", b"Qz", b"QZ"
"""A form that lets a word begin so leaves the word to the model."""
MARKS = re.compile(rb"[^0-9A-Za-z\x80-\xff]*")
SYNTAX = re.compile(rb'[][{}",:\s]*')
REST_OF_A_CHARACTER = b"\xa0" * 2
"""After the first bytes of a character, these spell one of the same script. Else they are none."""


class Substitute(NamedTuple):
    token: int | None
    push: float


NO_SUBSTITUTE = Substitute(None, math.inf)


class Substitution:
    def __init__(
        self, matcher: ReplyMatcher, unwritten: LogitsWithoutWrite, most_push: float
    ) -> None:
        self._matcher, self._unwritten, self._most_push = matcher, unwritten, most_push
        self._token_bytes = matcher.grammar.token_bytes
        self._furthest, self._credit = 0, MOST_UNDONE
        """Each new step earns one, and each write that is undone costs one, so that it ends."""

    def own(self, step: int) -> int:
        """The model's choice among the tokens that the form allows."""
        return best_of(self._unwritten.scores(step), self._matcher.allowed(step))

    def choose(self, step: int) -> Substitute:
        """The model's own token, or if that is banned, the best that can take its place."""
        own = self.own(step)
        if not self._matcher.is_banned(step, own):
            return Substitute(own, 0.0)
        if self._word_at_fault(step, own) not in (None, step):
            return NO_SUBSTITUTE
        return self._substitute(step, own)

    def back_up(self, step: int, floor: int, written: Collection[int]) -> int:
        """If the model's own token completes a ban, drop its word. Returns where to go on from.

        That is `step` itself where the word began before `floor`, which is out of reach.
        """
        matcher, own = self._matcher, self.own(step)
        word = self._word_at_fault(step, own)
        self._credit = min(self._credit + max(step - self._furthest, 0), MOST_UNDONE)
        self._furthest = max(self._furthest, step)
        steered = {*written, *matcher.dropped}

        def cost(start: int) -> int:
            return sum(start <= each < step for each in steered)

        if word is None or word < floor or cost(word) > self._credit:
            return step
        said = (*matcher.ids[:step], own)
        start, price = word, cost(word)
        matcher.drop(word, said[word:])
        if self._is_free(word, said[word]) and self.choose(word).push > self._most_push:
            for earlier in self._words_before(word, floor, said):
                if cost(earlier) + COST_OF_GOING_FURTHER > self._credit:
                    break
                token, push = self._substitute(earlier, said[earlier])
                if token is not None and push <= self._most_push and self._are_plain([token]):
                    matcher.drop(earlier, said[earlier:])
                    start, price = earlier, cost(earlier) + COST_OF_GOING_FURTHER
                    break
        self._credit -= price
        return start

    def push(self, step: int, logits: Floats, scores: Floats) -> tuple[float, int]:
        """Of the token that was taken at this step, and the token that it displaced."""
        matcher, ours = self._matcher, self._matcher.ids[step]
        allowed = matcher.allowed(step)
        if self._blanks_are_syntax(step) and not self._token_bytes.blanks[ours]:
            allowed = allowed & ~self._token_bytes.blanks
        own = best_of(scores, allowed)
        if own == ours or not allowed[ours] or matcher.forced_token(step) is not None:
            return 0.0, ours
        if matcher.grammar.banned and self._changes_a_choice(step, own, ours):
            return math.inf, own
        return _gap(logits, best_of(logits, allowed), ours), own

    def carried_push(self, sequence: TokenSequence, first: int) -> float:
        """The largest from this step on, measured on a sequence that has no write at any step.

        A write also moves later steps, and so could hide a push there. Each may move by `DRIFT`.
        """
        matcher, sampler, read, most = (
            self._matcher,
            sequence.state.sampler,
            self._matcher.ids[:first],
            0.0,
        )
        steps = sequence.follow(read, {}, lambda: tuple(matcher.ids[len(read) : -1]))
        for ours, (step, logits, _) in zip(matcher.ids[first:], steps, strict=False):
            push, own = self.push(step, logits, sampler.scores(matcher, step, logits, False))
            if _gap(sampler.scores(matcher, step, logits, is_written=True), own, ours) > DRIFT:
                most = max(most, math.inf if self.garbles(step, own) else push - DRIFT)
            read.append(ours)
        return most

    def garbles(self, step: int, displaced: int) -> bool:
        """Whether a ban's write at this step cut a word short, or led to a bad substitute."""
        matcher, text_of = self._matcher, self._token_bytes.text_of
        if matcher.grammar.banned is None or displaced == matcher.ids[step]:
            return False
        kept = matcher.ids[step:-1] if matcher.ending == "miss" else matcher.ids[step:]
        before, said = self._before(step), b"".join(map(text_of, kept[:REACH]))
        if (own := text_of(displaced)) and is_inside_a_word(before, own + REST_OF_A_CHARACTER):
            return True
        return matcher.grammar.near_spellings.garbles(
            before, said, matcher.ending not in (None, "miss")
        )

    def _blanks_are_syntax(self, step: int) -> bool:
        """Inside a string, a lone space may begin the word that a ban displaces."""
        grammar = self._matcher.grammar
        is_json = grammar.rule.json_schema is not None and self._matcher.form_text(step) is not None
        is_json = is_json or self._matcher.is_in_call(step)
        return is_json and not (grammar.banned and self._is_in_a_string(step))

    def _changes_a_choice(self, step: int, own: int, ours: int) -> bool:
        are_syntax = all(SYNTAX.fullmatch(self._token_bytes.text_of(each)) for each in (own, ours))
        if are_syntax and not self._matcher.is_banned(step, own):
            return False
        return not (self._is_free(step, own) or self._is_free(step, ours))

    def _substitute(self, step: int, displaced: int) -> Substitute:
        """It is the least push, and is not drawn. A word gives way only to one with its marks."""
        matcher, logits = self._matcher, self._unwritten.at(step)
        if not self._is_free(step, displaced):
            return NO_SUBSTITUTE
        spelling, allowed = self._token_bytes.of[displaced], matcher.allowed(step)
        is_word = spelling.isspace() or any(map(str.isalnum, spelling.decode(errors="ignore")))
        candidates = np.where(allowed & ~matcher.enders(step), logits, -np.inf)
        for token in best_tokens(candidates, SUBSTITUTES):
            other = self._token_bytes.of[token]
            is_alike = _has_letter(other) and _marks(other).strip() == _marks(spelling).strip()
            if token != displaced and (is_alike or not is_word) and self._may_begin(step, token):
                return Substitute(token, _gap(logits, best_of(logits, allowed), token))
        return NO_SUBSTITUTE

    def _may_begin(self, step: int, token: int) -> bool:
        """A token that is a banned word as it stands would most likely only be dropped again."""
        bans, spelling = self._matcher.bans(step), self._token_bytes.of[token]
        if is_inside_a_word(self._before(step), spelling) or self._matcher.is_banned(step, token):
            return False
        return bans is None or bans.may_end_with(spelling)

    def _word_at_fault(self, step: int, token: int) -> int | None:
        """The step at which that word began, with any lone space before it."""
        matcher, bans = self._matcher, self._matcher.bans(step)
        place = bans.fault(token) if bans else None
        if place is None or place == NO_WAY_BACK:
            return place
        said = matcher.said(step) + self._token_bytes.text_of(token)
        start = len(matcher.said(step))
        while step and (
            start > place
            or is_inside_a_word(said[:start], said[start:])
            or (self._token_bytes.of[matcher.ids[step - 1]] == b" " and said[start:][:1].isalnum())
        ):
            step -= 1
            start -= len(self._token_bytes.of[matcher.ids[step]])
        is_the_callers = not step and is_inside_a_word(matcher.grammar.begun, said)
        return NO_WAY_BACK if is_the_callers else step

    def _words_before(self, word: int, floor: int, said: Ids) -> Iterator[int]:
        """The steps at which they begin, last first, as far as the text is free and plain."""
        matcher, found = self._matcher, 0
        for step in range(word - 1, floor - 1, -1):
            token = matcher.ids[step]
            is_plain = self._are_plain(said[step : max(word + 1, len(said) - 1)])
            if found == WORDS_BACK or not (is_plain and self._is_free(step, token)):
                return
            spelling = self._token_bytes.of[token]
            if _has_letter(spelling) and not is_inside_a_word(self._before(step), spelling):
                found += 1
                yield step

    def _are_plain(self, tokens: Sequence[int]) -> bool:
        """Whether they hold no name and no number. A way round one of those is an invention."""
        text = b"".join(map(self._token_bytes.text_of, tokens)).decode(errors="ignore")
        return not any(each.isupper() or each.isdigit() for each in text)

    def _is_free(self, step: int, token: int) -> bool:
        """Whether the form leaves the word that this token begins to the model."""
        matcher, rule = self._matcher, self._matcher.grammar.rule
        is_in_call = matcher.is_in_call(step, self._token_bytes.text_of(token))
        if not (rule.form or is_in_call) or matcher.form_text(step) is None:
            return True
        if token in self._token_bytes.eos_ids:
            return False
        marks = _marks(self._token_bytes.of[token])
        if (is_in_call or rule.json_schema is not None) and not self._is_in_a_string(step, marks):
            return False
        there = matcher.fork(step)
        return any(there.may_go_on_with(marks + each) for each in NONSENSE)

    def _is_in_a_string(self, step: int, more: bytes = b"") -> bool:
        text = self._matcher.form_text(step, more)
        calls = self._matcher.calls
        if calls and text is not None and calls.is_open(text):
            return calls.is_in_a_string(text)
        return text is not None and self._matcher.json_place(text).at == "string"

    def _before(self, step: int) -> bytes:
        return self._matcher.grammar.begun + self._matcher.said(step)


def _gap(logits: Floats, own: int, ours: int) -> float:
    size = float(logits[own]) - float(logits[ours])
    return size if math.isfinite(size) else math.inf


def _marks(spelling: bytes) -> bytes:
    """The white space and punctuation that it begins with."""
    return next(MARKS.finditer(spelling))[0]


def _has_letter(spelling: bytes) -> bool:
    return any(map(str.isalpha, spelling.decode(errors="ignore")))
