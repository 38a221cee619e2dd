"""The tokens that may open a call, or go on with one. They depend on the reply's text alone."""

import numpy as np
from llguidance import LLMatcher

from replaycert.model.masks.call_grammars import CallGrammars
from replaycert.model.masks.keys import Keys
from replaycert.model.masks.token_bytes import Mask
from replaycert.rules.json_place import JsonReader


class CallMasks:
    """For one reply and its forks. Its matcher follows the last text that it was asked about."""

    def __init__(self, grammars: CallGrammars) -> None:
        self.reader = grammars.reader
        self._grammars, self._token_bytes = grammars, grammars.token_bytes
        self._name: str | None = None
        self._matcher = grammars.stage(None).matcher.deep_copy()
        self._keys: Keys | None = None
        self._read = b""
        self._chunks: list[tuple[int, int]] = []
        """Where each began in what the matcher has read, and its count of tokens."""

    def is_open(self, said: bytes) -> bool:
        return self.reader.opening(_text(said)) is not None

    def is_in_a_string(self, said: bytes) -> bool:
        found = self.reader.open_json(_text(said))
        return found is not None and JsonReader().place(found[1]).at == "string"

    def may_open(self, said: bytes) -> bool:
        """Whether any of the text is, or may yet be, part of a call."""
        text = _text(said)
        return self.reader.calls.required or self.reader.content_end(text) < len(text)

    def allowed(self, said: bytes) -> Mask:
        """As a call, from where one opens, or else from the start."""
        token_bytes, matcher = self._token_bytes, self._after(said)
        if matcher is None:
            return np.zeros(token_bytes.size, dtype=bool)
        allowed: Mask = (
            np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: token_bytes.size] > 0
        )
        if matcher.is_error():
            return np.zeros_like(allowed)
        reading = self.reader.read(_text(said))
        if reading and reading.spans and reading.spans[-1].end is None:
            numbers = self._grammars.stage(self._name).listed_numbers
            if self._keys:
                self._keys.take_from(allowed, self._read)
            if numbers:
                numbers.take_from(allowed, JsonReader().place(_text(self._read)))
        if not (reading and reading.is_whole):  # a grammar also ends at the next call's name
            allowed[list(token_bytes.eos_ids)] = False
        for token in self._grammars.markers:
            allowed[token] = _takes(matcher, self._token_bytes.usual_tokens(token_bytes.of[token]))
        return allowed

    def open_from(self, allowed: Mask, said: bytes) -> None:
        """In free text, allow what opens a call, unless the same token goes on to break it."""
        token_bytes, written, text = self._token_bytes, self.reader.format, _text(said)
        markers = self._grammars.markers
        opening = [each for each in markers if self.is_open(said + token_bytes.of[each])]
        if allowed[list(token_bytes.eos_ids)].any():  # and so not inside a character
            allowed[opening] = True
        held = text[self.reader.content_end(text) :]
        if held.strip():
            for last in {written.marker[-1:], written.after_name.rstrip()[-1:]} - {""}:
                for token in token_bytes.running_past(last.encode()):
                    more = said + token_bytes.of[token]
                    if allowed[token] and self.is_open(more):
                        allowed[token] = self.accepts(more)

    def accepts(self, said: bytes) -> bool:
        return self._after(said) is not None

    def _after(self, said: bytes) -> LLMatcher | None:
        text = _text(said)
        reading, name, start = self.reader.read(text), None, 0
        if reading and reading.spans:
            name, start = reading.spans[-1][:2]
        elif reading and self.reader.takes_text:
            start = len(text) - len(text[reading.start :].lstrip())
        wanted = text[start:].encode(errors="surrogateescape")
        if name != self._name or self._matcher.is_error():
            stage = self._grammars.stage(name)
            self._name, self._matcher = name, stage.matcher.deep_copy()
            self._keys = Keys(stage.any_order) if stage.any_order else None
            self._read, self._chunks = b"", []
        while not wanted.startswith(self._read):
            size, count = self._chunks.pop()
            self._matcher.rollback(count)
            self._read = self._read[:size]
        tokens = self._token_bytes.usual_tokens(wanted[len(self._read) :])
        if tokens:
            if not _takes(self._matcher, tokens):
                return None
            self._matcher.consume_tokens(list(tokens))
            self._chunks.append((len(self._read), len(tokens)))
            self._read = wanted
        return self._matcher


def _takes(matcher: LLMatcher, tokens: tuple[int, ...]) -> bool:
    return matcher.validate_tokens(list(tokens)) == len(tokens)


def _text(said: bytes) -> str:
    return said.decode(errors="surrogateescape")
