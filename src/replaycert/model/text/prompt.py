"""A prompt's ids, and the text that joins an answer to it."""

from typing import NamedTuple

from replaycert.model.text.vocabulary import Vocabulary
from replaycert.rules.reasoning import ReasoningTags
from replaycert.wire.v1 import Ids


class Prompt(NamedTuple):
    text: str
    joiner: str
    text_ids: Ids
    """Those of the text alone."""
    ids: Ids
    """What the model is given."""
    gap: str = ""
    """The spaces that were taken off the end of a conversation, for the model to say."""
    reasoning_tags: ReasoningTags | None = None
    """If the model may think before it answers."""


def raw_prompt(vocabulary: Vocabulary, text: str, joiner: str | None) -> Prompt:
    """It gets the tokenizer's start tokens unless it has them, and never an end token."""
    if joiner is None:
        text, joiner = usual_join(text)
    ids, start = vocabulary.encode(text), vocabulary.start_ids
    has_its_own = ids[: len(start)] == start or starts_with_bos(vocabulary, text)
    return Prompt(text, joiner, ids, ids if has_its_own else start + ids)


def templated_prompt(vocabulary: Vocabulary, text: str, joiner: str) -> Prompt:
    """A template writes its own special tokens."""
    ids = vocabulary.encode(text)
    if text.endswith("\n\n") and not joiner:
        # Some tokenizers make one token of a blank line that ends a text, and two before a word.
        before_a_word = vocabulary.encode(text + "a")[:-1]
        if vocabulary.decode(before_a_word) == vocabulary.decode(ids):
            ids = before_a_word
    return Prompt(text, joiner, ids, ids)


def usual_join(text: str) -> tuple[str, str]:
    """The text and its joiner. Spaces go with the answer, since a word's token holds its space."""
    text = text.rstrip(" ")
    return text, "" if text.endswith("\n") else " "


def starts_with_bos(vocabulary: Vocabulary, text: str) -> bool:
    bos = vocabulary.tokenizer.bos_token
    return bool(bos) and text.startswith(bos)
