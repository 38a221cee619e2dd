"""The ids of the answers that follow a prompt, and the checks on them."""

import unicodedata
from collections.abc import Sequence

from replaycert.errors import BadInput
from replaycert.model.text.prompt import Prompt
from replaycert.model.text.vocabulary import Vocabulary
from replaycert.wire.v1 import Ids

TAIL_TOKENS = 64
MAX_TOKENS_READ = 2**20
"""For one cell, where each answer needs the whole prompt before it."""


def ids_of_answers(
    vocabulary: Vocabulary, prompt: Prompt, answers: Sequence[str]
) -> tuple[Ids, ...]:
    """Many follow only the prompt's tail, so that the cost is not the prompt's times theirs."""
    first = answer_ids(vocabulary, prompt, answers[0])
    before = _tail(vocabulary, prompt, answers[0], first) if answers[2:] else None
    if before is None and len(prompt.text_ids) * len(answers) > MAX_TOKENS_READ:
        raise BadInput(
            f"the prompt ends in one very long word, so each of {len(answers):,} candidates would "
            "need all of it tokenised again. Give fewer, or change how it ends"
        )
    return first, *(answer_ids(vocabulary, before or prompt, answer) for answer in answers[1:])


def _tail(vocabulary: Vocabulary, prompt: Prompt, answer: str, ids: Ids) -> Prompt | None:
    """The prompt's end, if alone it ends in the same tokens, and gives an answer the same ones."""
    if len(prompt.text_ids) <= 2 * TAIL_TOKENS:
        return None
    size = len(vocabulary.decode(prompt.text_ids[-2 * TAIL_TOKENS :]))
    for text in (prompt.text[-size - more :] for more in range(4)):
        own = vocabulary.encode(text)
        is_alike = own[-TAIL_TOKENS:] == prompt.text_ids[-TAIL_TOKENS:]
        if is_alike and vocabulary.encode(text + prompt.joiner + answer) == own + ids:
            return Prompt(text, prompt.joiner, own, own)
    return None


def answer_ids(vocabulary: Vocabulary, prompt: Prompt, answer: str) -> Ids:
    """The ids that the joined text has beyond the prompt's."""
    joined = vocabulary.encode(prompt.text + prompt.joiner + answer)
    size = len(prompt.text_ids)
    if joined[:size] != prompt.text_ids:
        raise BadInput(
            f"a token spans the join between the prompt and {answer!r}; "
            "change the joiner or how the prompt ends"
        )
    if len(joined) == size:
        raise BadInput(f"the answer {answer!r} is empty once it is tokenised")
    return joined[size:]


def check_distinct(answers: Sequence[str], their_ids: Sequence[Ids]) -> None:
    first: dict[Ids, str] = {}
    for answer, ids in zip(answers, their_ids, strict=True):
        if first.setdefault(ids, answer) != answer:
            raise BadInput(f"the candidates {first[ids]!r} and {answer!r} have the same tokens")


def check_spelling(answer: str, decoded: str) -> None:
    if not unicodedata.normalize("NFC", decoded).endswith(unicodedata.normalize("NFC", answer)):
        raise BadInput(f"the tokenizer cannot spell {answer!r}: it comes back as {decoded!r}")
