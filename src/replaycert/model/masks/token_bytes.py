"""Each token's bytes, and the sets of tokens that masks are made from."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cached_property

import numpy as np
from llguidance import LLTokenizer, hf
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from replaycert.certs.reply import Token
from replaycert.errors import BadInput
from replaycert.wire.v1 import Ids

Mask = NDArray[np.bool_]
"""[vocabulary]"""


class TokenBytes:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int, eos_ids: Ids) -> None:
        if not eos_ids:
            raise BadInput("this model names no end token, so a reply could never end")
        self.size = size
        self.eos_ids = eos_ids
        self._running_past: dict[bytes, list[int]] = {}
        try:
            self.tokenizer: LLTokenizer = hf.from_tokenizer(
                tokenizer,  # type: ignore[arg-type]
                n_vocab=max(size, len(tokenizer)),
                eos_token=list(eos_ids),
            )
        except ValueError as error:
            raise BadInput(f"rules do not support this model's tokenizer: {error}") from error
        self.of = [self.tokenizer.decode_bytes([token]) for token in range(size)]
        self.tags = frozenset(
            token
            for token, added in tokenizer.added_tokens_decoder.items()
            if not added.special
            and token < size
            and token not in eos_ids
            and self.tokenizer.is_special_token(token)
        )
        """Tokens such as <tool_call>, which are text to the tokenizer and special to llguidance."""

    def token(self, token: int) -> Token:
        return Token(token, self.of[token])

    def text_of(self, token: int) -> bytes:
        """An end token adds none."""
        return b"" if token in self.eos_ids else self.of[token]

    def usual_tokens(self, text: bytes) -> Ids:
        """A special token's name is spelt out, since a reply may not hold the token itself."""
        ids: list[int] = []
        for token in self.tokenizer.tokenize_bytes(text):
            if self.tokenizer.is_special_token(token):
                name = self.tokenizer.decode_bytes([token])
                ids += [self.single_bytes.get(bytes([byte]), token) for byte in name]
            else:
                ids.append(token)
        return tuple(ids)

    def mask_of(self, tokens: list[int] | Ids) -> Mask:
        mask = np.zeros(self.size, dtype=bool)
        mask[list(tokens)] = True
        return mask

    def packed(self, mask: Mask) -> bytes:
        """A bit for each token, for a mask that is kept for every step of a reply."""
        return np.packbits(mask).tobytes()

    def unpacked(self, packed: bytes) -> Mask:
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=self.size).view(bool)

    @cached_property
    def single_bytes(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in self._plain if len(spelling) == 1}

    @cached_property
    def plain(self) -> Mask:
        """The tokens that are text."""
        return self.mask_of([token for token, _ in self._plain])

    @cached_property
    def blanks(self) -> Mask:
        return self.mask_of([token for token, spelling in self._plain if spelling.isspace()])

    @cached_property
    def newlines(self) -> dict[bytes, list[int]]:
        """Tokens that hold a newline, by what comes before it."""
        by_head = defaultdict(list)
        for token, spelling in self._plain:
            if b"\n" in spelling:
                by_head[spelling.partition(b"\n")[0]].append(token)
        return dict(by_head)

    @cached_property
    def quoting(self) -> dict[bytes, list[int]]:
        """Tokens that hold a double quote, by each of their beginnings that ends in one."""
        by_head = defaultdict(list)
        for token, spelling in self._plain:
            if b'"' in spelling:
                for quote in re.finditer(b'"', spelling):
                    by_head[spelling[: quote.end()]].append(token)
        return dict(by_head)

    @cached_property
    def quotes(self) -> Mask:
        return self.mask_of([token for tokens in self.quoting.values() for token in tokens])

    @cached_property
    def past_a_key(self) -> Mask:
        """Tokens that could close a JSON key and begin its value."""
        quotes = np.flatnonzero(self.quotes).tolist()
        return self.mask_of([each for each in quotes if re.search(rb'"\s*:\s*\S', self.of[each])])

    def beginning_any(self, texts: list[bytes]) -> Mask:
        """The tokens that one of these texts begins with."""
        starts = {text[:size] for text in texts for size in range(1, len(text) + 1)}
        return self.mask_of([token for start in starts for token in self._spelt.get(start, ())])

    def going_on_with(self, text: bytes) -> Mask:
        """The tokens that say a beginning of this text, or all of it and more."""
        return self.beginning_any([text]) | self.mask_of(self.starting_with_bytes(text))

    @cached_property
    def _spelt(self) -> dict[bytes, tuple[int, ...]]:
        spelt: dict[bytes, tuple[int, ...]] = {}
        for token, spelling in self._plain:
            spelt[spelling] = *spelt.get(spelling, ()), token
        return spelt

    def running_past(self, mark: bytes) -> list[int]:
        """The tokens in which more follows this mark."""
        if mark not in self._running_past:
            self._running_past[mark] = [token for token, each in self._plain if mark in each[:-1]]
        return self._running_past[mark]

    def starting_with_bytes(self, start: bytes) -> list[int]:
        tokens, size = self._by_spelling, len(start)
        first = bisect_left(tokens, start, key=lambda token: self.of[token][:size])
        return tokens[first : bisect_right(tokens, start, key=lambda token: self.of[token][:size])]

    @cached_property
    def _by_spelling(self) -> list[int]:
        return sorted(range(self.size), key=self.of.__getitem__)

    @cached_property
    def _plain(self) -> list[tuple[int, bytes]]:
        is_special, tags = self.tokenizer.is_special_token, self.tags
        return [(t, each) for t, each in enumerate(self.of) if t in tags or not is_special(t)]
