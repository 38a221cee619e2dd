"""The token that ends a cell's subject, found in the user's own text and never the template's."""

from collections.abc import Callable

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.certs.chat import Conversation
from replaycert.errors import BadInput
from replaycert.model.text.prompt import Prompt
from replaycert.model.text.vocabulary import Vocabulary
from replaycert.wire.encoding import digest


def find_subject_token(
    vocabulary: Vocabulary, cell: Cell, prompt: Prompt, render: Callable[[Conversation], str]
) -> int:
    """Its index in the prompt's ids. `render` gives the text of a conversation's prompt."""
    number, end = cell.subject_end()
    if cell.conversation:
        end = _end_when_rendered(cell.conversation, number, end, prompt.text, render)
    ids, starts = vocabulary.encode_with_starts(prompt.text)
    through = max((n + 1 for n, start in enumerate(starts) if start < end), default=0)
    if not through or ids[:through] != prompt.text_ids[:through]:
        raise BadInput("the tokenizer does not say which token ends the `subject`")
    start_tokens = len(prompt.ids) - len(prompt.text_ids)
    return start_tokens + through - 1


def _end_when_rendered(
    conversation: Conversation,
    number: int,
    end: int,
    rendered: str,
    render: Callable[[Conversation], str],
) -> int:
    """The template's own words may hold the subject too, so a copy is rendered with a marker."""
    marker = "m" + digest("inputs", rendered.encode()).hex()[:16]
    messages = list(conversation.messages)
    text = messages[number].text
    messages[number] = replace(messages[number], content=text[:end] + marker + text[end:])
    before, found, after = render(conversation._replace(messages=messages)).partition(marker)
    if not found or before + after != rendered:
        raise BadInput(
            "the model's chat template drops, repeats or rewrites the text that holds the "
            "`subject`. Name another, or give a raw prompt"
        )
    return len(before)
