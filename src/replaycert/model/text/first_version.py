"""How format version 1 made a prompt. Its runs are replayed by these rules, faults and all."""

from datetime import datetime

from replaycert.certs.cell import CELL, Cell
from replaycert.model.text.prompt import Prompt, starts_with_bos, usual_join
from replaycert.model.text.template import ChatTemplate
from replaycert.model.text.vocabulary import Vocabulary

DECODING_CONTEXT = 4


def prompt_of(vocabulary: Vocabulary, cell: Cell, date: datetime) -> Prompt:
    CELL.write(cell, 1)  # refuses tools, and whatever else came later
    conversation = cell.conversation
    if conversation:
        turns = [{"role": each.role, "content": each.text} for each in conversation.messages]
        text = ChatTemplate(vocabulary.tokenizer, date).render(turns, opens_reply=True)
        ids = vocabulary.encode(text)
        return Prompt(text, cell.joiner or "", ids, ids)
    text, joiner = cell.prompt or "", cell.joiner
    if joiner is None:
        text, joiner = usual_join(text)
    ids = vocabulary.encode(text, special_tokens=not starts_with_bos(vocabulary, text))
    return Prompt(text, joiner, vocabulary.encode(text), ids)
