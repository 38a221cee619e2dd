"""The tokens with which a chat template ends the model's turn. Its config may not name them."""

from datetime import datetime

from replaycert.errors import BadInput
from replaycert.model.text.template import ChatTemplate, TemplateMessage
from replaycert.model.text.vocabulary import Vocabulary
from replaycert.wire.v1 import Ids

ANY_DATE = datetime(2026, 1, 1)
REPLY, NEXT_QUESTION = "replaycertreply", "replaycertquestion"
ANSWERED: list[TemplateMessage] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": REPLY},
]
ASKED_AGAIN: list[TemplateMessage] = [*ANSWERED, {"role": "user", "content": NEXT_QUESTION}]
"""Some templates end a reply only by opening the next turn."""


def template_eos_ids(vocabulary: Vocabulary) -> Ids:
    """The first added token after a reply. An ordinary token could be part of the reply."""
    tokenizer = vocabulary.tokenizer
    added = {
        token
        for token, spelling in tokenizer.added_tokens_decoder.items()
        if spelling.content.strip() and token != tokenizer.unk_token_id and token < vocabulary.size
    }
    eos_ids: list[int] = []
    for turns in (ANSWERED, ASKED_AGAIN):
        try:
            rendered = ChatTemplate(tokenizer, ANY_DATE).render(turns, opens_reply=False)
        except BadInput:
            continue
        after_reply = rendered.partition(REPLY)[2].partition(NEXT_QUESTION)[0]
        eos_ids += [token for token in vocabulary.encode(after_reply) if token in added][:1]
    return tuple(eos_ids)
