"""A reply as far as it has come, and the tokens that its rule allows next."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import numpy as np
from blake3 import blake3

from replaycert.certs.reply import Ending, Reply
from replaycert.model.masks.call_masks import CallMasks
from replaycert.model.masks.checkpoints import Checkpoints
from replaycert.model.masks.grammar import Grammar
from replaycert.model.masks.keys import Keys
from replaycert.model.masks.step_bans import StepBans
from replaycert.model.masks.token_bytes import Mask
from replaycert.rules.json_place import JsonPlace, JsonReader
from replaycert.rules.overruns import overrun_at
from replaycert.wire.v1 import Ids

MOST_BLANKS = 4
"""After so many tokens of white space in a row, another is forbidden unless nothing else fits."""
FEW_TOKENS = 64
SUBSTITUTE_TOKENS = 24
"""For so many steps at most, the text in a dropped word's place may yet be found at fault."""
BANS_KEPT = 256
"""Each step's holds the text before it, so older ones are made again if they are needed."""


class ReplyMatcher:
    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.ids: list[int] = []
        self.ending: Ending | None = None
        self.keys = Keys(grammar.any_order) if grammar.any_order else None
        self.calls = CallMasks(grammar.calls) if grammar.calls else None
        self._token_bytes = grammar.token_bytes
        self._ll_matcher = grammar.ll_matcher()
        self._is_matched: list[bool] = []
        """For each token that did not end the reply, whether llguidance was given it."""
        self._text = b""
        self._starts = [0]
        """Where in the text each token begins, and then the next."""
        self._readers = Checkpoints(JsonReader(), _read_on)
        self._masks: list[bytes] = []
        self._distinct_masks: dict[bytes, bytes] = {}
        """Most steps have the mask of an earlier one, and share its bytes."""
        self._drops: dict[int, tuple[tuple[bytes, Ids], ...]] = {}
        """By step, the digest of each beginning after which tokens were dropped, and those."""
        self.dropped: dict[int, tuple[Ids, ...]] = {}
        """Those that follow this reply's beginnings, by step. The first of each is banned there."""
        self._bans: dict[int, StepBans] = {}

    def allowed(self, step: int | None = None) -> Mask:
        """By the form, at the next step or at an earlier one. Bans are judged apart."""
        step = len(self.ids) if step is None else step
        if step == len(self._masks):
            packed = self._token_bytes.packed(self._compute_mask())
            self._masks.append(self._distinct_masks.setdefault(packed, packed))
        return self._token_bytes.unpacked(self._masks[step])

    def enders(self, step: int | None = None) -> Mask:
        """The tokens that may end the reply at the next step, or at an earlier one."""
        always, stops = self.grammar.enders, self.grammar.stops
        return always | stops.finishers(self.said(step)) if stops else always

    def bans(self, step: int) -> StepBans | None:
        grammar = self.grammar
        if grammar.banned and step not in self._bans:
            if len(self._bans) >= BANS_KEPT:
                del self._bans[next(iter(self._bans))]
            recent = [each for each in self.dropped if step - SUBSTITUTE_TOKENS < each <= step]
            places = [self._starts[each] for each in recent]
            is_last = step == grammar.rule.max_tokens - 1
            said, earlier = self.said(step), self._bans.get(step - 1)
            self._bans[step] = StepBans(grammar, grammar.banned, said, places, is_last, earlier)
        return self._bans.get(step)

    def is_banned(self, step: int, token: int) -> bool:
        if any(token == each[0] for each in self.dropped.get(step, ())):
            return True
        bans = self.bans(step)
        return bans is not None and bans.fault(token) is not None

    def drop(self, step: int, tokens: Ids) -> None:
        """Ban the first of these tokens at this step, which the reply must then go back to."""
        earlier = self.dropped.get(step, ())
        if not any(tokens[0] == each[0] for each in earlier):
            self._note_drop(self.ids[:step], tokens)
            self.dropped[step] = *earlier, tokens
            self._bans = {each: bans for each, bans in self._bans.items() if each < step}

    def take_up(self, reply: Reply) -> None:
        """Ban again what was dropped on the way to an earlier reply, where this one goes alike."""
        self._drops, ids = {}, reply.ids
        for each in reply.dropped:
            self._note_drop(ids[: each.step], each.ids)
        self._recall_drops()

    def take(self, token: int) -> None:
        if not self.allowed()[token] or self.is_banned(len(self.ids), token):
            self.ending = "miss"
        elif token in self._token_bytes.eos_ids:
            self.ending = "token"
        elif self._ends_at_newline(token):
            self.ending = "newline"
        elif self.grammar.stops and self.grammar.stops.finishers(self.said())[token]:
            self.ending = "stop"
        else:
            is_matched = not (self.grammar.is_free or token in self._token_bytes.tags)
            if self.grammar.reasoning_masks and self.grammar.reasoning_masks.takes(
                self.said(), token
            ):
                is_matched = False
            if is_matched and self._leaves_the_form(token):
                is_matched = False
            if is_matched:
                self._ll_matcher.consume_token(token)
            self._is_matched.append(is_matched)
            if len(self._is_matched) == self.grammar.rule.max_tokens or self._overruns(token):
                self.ending = "limit"
        self.ids.append(token)
        self._text += self._token_bytes.of[token]
        self._starts.append(len(self._text))
        self._recall_drops()

    def rewind(self, steps: int) -> None:
        """Keep only the first steps."""
        if steps >= len(self.ids):
            return
        del self.ids[steps:], self._masks[steps + 1 :], self._starts[steps + 1 :]
        self._text = self._text[: self._starts[-1]]
        self.dropped = {step: each for step, each in self.dropped.items() if step <= steps}
        self._bans = {step: each for step, each in self._bans.items() if step <= steps}
        undone = self._is_matched[steps:].count(True)
        del self._is_matched[steps:]
        if undone:
            self._ll_matcher.rollback(undone)
        if self._ll_matcher.is_error():  # as at a dead end, which it never leaves
            self._ll_matcher = self.grammar.ll_matcher()
            self._ll_matcher.consume_tokens(list(compress(self.ids, self._is_matched)))
        self.ending = None

    def fork(self, steps: int) -> "ReplyMatcher":
        """Another, with only the first steps."""
        other = copy.copy(self)
        other.ids, other._is_matched, other._masks = (
            self.ids[:],
            self._is_matched[:],
            self._masks[:],
        )
        other.dropped, other._bans = dict(self.dropped), dict(self._bans)
        other._starts, other._drops = self._starts[:], dict(self._drops)
        other._ll_matcher = self._ll_matcher.deep_copy()
        other.rewind(steps)
        return other

    def forced_token(self, step: int | None = None) -> int | None:
        """The longest allowed token, unless it is banned or another is not a beginning of it."""
        step = len(self.ids) if step is None else step
        token = self._only_way_on(step)
        return None if token is None or self.is_banned(step, token) else token

    def _only_way_on(self, step: int) -> int | None:
        mask = self.allowed(step)
        if not 0 < np.count_nonzero(mask) <= FEW_TOKENS:
            return None
        allowed = np.flatnonzero(mask).tolist()
        if set(allowed) <= set(self._token_bytes.eos_ids):
            return allowed[0] if len(allowed) == 1 else None
        longest = max(allowed, key=lambda token: len(self._token_bytes.of[token]))
        whole = self._token_bytes.of[longest]
        is_forced = all(whole.startswith(self._token_bytes.of[token]) for token in allowed)
        return int(longest) if is_forced else None

    def forced(self, most: int) -> Ids:
        """The text that the rule leaves no choice about, as tokens. It is a free draft."""
        if self.grammar.rule.form is None and self.ids and not self.is_in_call():
            return ()
        with self._looking_ahead() as start:
            while self.ending is None and len(self.ids) - start < most:
                token = self.forced_token()
                if token is None:
                    break
                self.take(token)
            return tuple(self.ids[start:])

    def may_go_on_with(self, more: bytes) -> bool:
        """Whether the form lets these bytes come next."""
        if self.calls and self.is_in_call():
            return self.calls.accepts(self.form_text(more=more) or b"")
        spelt = self._byte_by_byte(more)
        return spelt is not None and self._ll_matcher.validate_tokens(spelt) == len(spelt)

    def is_in_call(self, steps: int | None = None, more: bytes = b"") -> bool:
        """Whether a call has opened, after so many steps and then `more`."""
        read = self.form_text(steps, more) if self.calls else None
        return self.calls is not None and read is not None and self.calls.is_open(read)

    def may_be_in_call(self, steps: int) -> bool:
        """Whether the text of so many steps ends in a call, or in what may yet open one."""
        read = self.form_text(steps) if self.calls else None
        return self.calls is not None and read is not None and self.calls.may_open(read)

    def json_place(self, text: bytes) -> JsonPlace:
        """At the end of a `form_text`. Only what differs from the last one is read."""
        return self._readers.at_end_of(text).copy().place(text.decode(errors="ignore"))

    def _note_drop(self, first: Sequence[int], tokens: Ids) -> None:
        self._drops[len(first)] = *self._drops.get(len(first), ()), (_digest(first), tokens)

    def _recall_drops(self) -> None:
        size = len(self.ids)
        if size in self._drops:
            own = _digest(self.ids)
            here = tuple(then for first, then in self._drops[size] if first == own)
            if here:
                self.dropped[size] = here

    @contextmanager
    def _looking_ahead(self) -> Iterator[int]:
        start = len(self.ids)
        try:
            yield start
        finally:
            self.rewind(start)

    def _compute_mask(self) -> Mask:
        grammar, token_bytes = self.grammar, self._token_bytes
        if grammar.is_free:
            return np.ones(token_bytes.size, dtype=bool)
        in_reasoning = (
            grammar.reasoning_masks.mask(self.said()) if grammar.reasoning_masks else None
        )
        if in_reasoning is not None:
            return self._without_a_loop(in_reasoning)
        allowed = self._by_calls(self.calls) if self.calls else self._by_form()
        if grammar.reasoning_masks:
            allowed[grammar.reasoning_masks.openers(self.said())] = True
        return self._without_a_loop(allowed)

    def _by_calls(self, calls: CallMasks) -> Mask:
        grammar, read = self.grammar, self.form_text() or b""
        if len(self.said()) < len(grammar.forced_joiner):
            return self._by_form()
        if grammar.rule.form is None and not calls.is_open(read):
            allowed = self._by_form()
            calls.open_from(allowed, read)
            return allowed
        allowed = calls.allowed(read)
        if grammar.stops:  # only its own end can close a call
            ends = self._token_bytes.mask_of(self._token_bytes.eos_ids)
            allowed &= ~grammar.stops.finishers(self.said()) | ends
        return allowed | self._by_form() if self._may_be_the_form else allowed

    @property
    def _may_be_the_form(self) -> bool:
        """Beside calls, whether the form's LLMatcher has taken all that it would read."""
        return not self.is_in_call() and (not self.form_text() or self._is_matched[-1])

    def _leaves_the_form(self, token: int) -> bool:
        if self.calls is None:
            return False
        if self.is_in_call(more=self._token_bytes.of[token]):
            return True
        if self.grammar.rule.form is None:
            return False
        return not (self._may_be_the_form and self._ll_matcher.validate_tokens([token]))

    def _by_form(self) -> Mask:
        grammar, token_bytes = self.grammar, self._token_bytes
        allowed = (
            np.frombuffer(self._ll_matcher.compute_logit_bias(), np.uint8)[: token_bytes.size] > 0
        )
        if self._ll_matcher.is_error():
            return np.zeros_like(allowed)
        read = self.form_text() if grammar.rule.json_schema is not None else None
        joiner_left = grammar.joiner[len(self.said()) :]
        if grammar.form_scope.begun and joiner_left:
            allowed &= token_bytes.going_on_with(joiner_left)
        if self.keys and read is not None and (grammar.form_scope.begun or not joiner_left):
            self.keys.take_from(allowed, read)
        if grammar.rule.form is None and self._ll_matcher.is_accepting():
            allowed[list(token_bytes.tags)] = True
        if grammar.stops and grammar.rule.form:  # only its own end can close a form
            allowed &= ~grammar.stops.finishers(self.said()) | token_bytes.mask_of(
                token_bytes.eos_ids
            )
        if grammar.is_raw:
            for head, tokens in token_bytes.newlines.items():
                if self._may_end_line_after(head):
                    allowed[tokens] = True
        if grammar.listed_numbers and read is not None:
            grammar.listed_numbers.take_from(allowed, self.json_place(read))
        return allowed

    def _without_a_loop(self, allowed: Mask) -> Mask:
        token_bytes = self._token_bytes
        last, could_loop = self.ids[-MOST_BLANKS:], not self.grammar.is_a_choice
        if could_loop and len(last) == MOST_BLANKS and token_bytes.blanks[last].all():
            others = allowed & ~token_bytes.blanks
            return others if others.any() else allowed
        return allowed

    def _overruns(self, token: int) -> bool:
        if not self.grammar.bounds_lengths or self.is_in_call():
            return False
        read = self.form_text(more=self._token_bytes.of[token])
        schema = self.grammar.rule.json_schema or {}
        return read is not None and overrun_at(schema, self.json_place(read)) is not None

    def _ends_at_newline(self, token: int) -> bool:
        head, newline, _ = self._token_bytes.of[token].partition(b"\n")
        return self.grammar.is_raw and bool(newline) and self._may_end_line_after(head)

    def _may_end_line_after(self, head: bytes) -> bool:
        stops = self.grammar.stops
        return self._accepts(head) and not (stops and stops.is_said(self.said() + head))

    def _accepts(self, more: bytes) -> bool:
        """Whether the reply with a few more bytes would be whole, and would have said something."""
        joiner = len(self.grammar.joiner)
        # Each token has a byte at least, so a longer reply need not be spelt out.
        if len(self.ids) <= joiner and len(self.said() + more) <= joiner:
            return False
        if not more:  # an LLMatcher with nothing left to match validates no token
            return self._ll_matcher.is_accepting()
        spelt = self._byte_by_byte(more)
        if spelt is None:
            return False
        return self._ll_matcher.validate_tokens([*spelt, self._token_bytes.eos_ids[0]]) > len(spelt)

    def _byte_by_byte(self, text: bytes) -> list[int] | None:
        singles = self._token_bytes.single_bytes
        spelt = [singles[each] for byte in text if (each := bytes([byte])) in singles]
        return spelt if len(spelt) == len(text) else None

    def form_text(self, steps: int | None = None, more: bytes = b"") -> bytes | None:
        """What the form has read after so many steps and then `more`. None if no form is open."""
        return self.grammar.form_scope.read(self.said(steps) + more)

    def said(self, steps: int | None = None) -> bytes:
        return self._text[: self._starts[len(range(len(self.ids))[:steps])]]


def _read_on(reader: JsonReader, text: bytes, _: int) -> JsonReader:
    reader = reader.copy()
    reader.place(text.decode(errors="ignore"))
    return reader


def _digest(ids: Sequence[int]) -> bytes:
    return blake3(np.array(ids, np.int64).tobytes()).digest()
