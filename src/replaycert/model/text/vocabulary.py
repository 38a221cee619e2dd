"""Encoding and decoding, with nothing added or tidied."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from replaycert.wire.v1 import Ids


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size
        """The model's, which may exceed the tokenizer's."""

    def encode(self, text: str, special_tokens: bool = False) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def encode_with_starts(self, text: str) -> tuple[Ids, list[int]]:
        """With the character that each token starts at, or in."""
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return tuple(encoded["input_ids"]), [start for start, _ in encoded["offset_mapping"]]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def decode_after(self, before: Ids, ids: Sequence[int]) -> str:
        """Decode in context, since some tokenizers drop the space that starts a text."""
        return self.decode([*before, *ids])[len(self.decode(before)) :]

    @cached_property
    def anchor(self) -> Ids:
        """A context for decoding that holds no part of a character."""
        return self.encode("a")[-1:]

    @cached_property
    def pieces(self) -> list[str]:
        """Each token's text. Part of a character reads as U+FFFD."""
        pairs = [[*self.anchor, token] for token in range(self.size)]
        skip = len(self.decode(self.anchor))
        texts = self.tokenizer.backend_tokenizer.decode_batch(pairs, skip_special_tokens=False)
        return [text[skip:] for text in texts]

    @cached_property
    def start_ids(self) -> Ids:
        """The special tokens that the tokenizer puts before a text, without those after it."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        added = list(takewhile(bool, encoded["special_tokens_mask"]))
        return tuple(encoded["input_ids"][: len(added)])

    def first_lost(self, text: str) -> str | None:
        """A character that the tokenizer drops, breaks, or knows only as its unknown token."""
        unknown = self.tokenizer.unk_token_id
        for character in dict.fromkeys(text):
            if character in " \n\r\t\ufffd":
                continue
            ids = self.encode(f"a{character}")
            if ids == self.encode("a") or unknown in ids or "\ufffd" in self.decode(ids):
                return character
        return None

    def special_tokens_in(self, text: str) -> list[str]:
        return self._special_spelling.findall(text) if self._special_spelling else []

    @cached_property
    def _special_spelling(self) -> re.Pattern[str] | None:
        added = self.tokenizer.added_tokens_decoder.values()
        spellings = [token.content for token in added if token.special and token.content.strip()]
        return re.compile("|".join(map(re.escape, spellings))) if spellings else None
