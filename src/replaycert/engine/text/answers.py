"""The ids of the answers that follow a prompt, and the checks on them."""

import unicodedata
from collections.abc import Sequence

from replaycert.engine.text.prompt import Prompt
from replaycert.engine.text.vocabulary import Vocabulary
from replaycert.errors import BadInput
from replaycert.wire.v1 import Ids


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


def check_distinct(answers: Sequence[str], ids_of_answers: Sequence[Ids]) -> None:
    first: dict[Ids, str] = {}
    for answer, ids in zip(answers, ids_of_answers, strict=True):
        if first.setdefault(ids, answer) != answer:
            raise BadInput(f"the candidates {first[ids]!r} and {answer!r} have the same tokens")


def check_spelling(answer: str, decoded: str) -> None:
    if not unicodedata.normalize("NFC", decoded).endswith(unicodedata.normalize("NFC", answer)):
        raise BadInput(f"the tokenizer cannot spell {answer!r}: it comes back as {decoded!r}")
