"""Users' text as the page holds it: of a bounded length, and with nothing hidden in it."""

import re

REPLY_CHARACTERS = 10_000
TURN_CHARACTERS = 2000
LINE_CHARACTERS = 400
GLIMPSE_CHARACTERS = 160
UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""Control characters, and those that reorder the text around them."""


def visible(text: str) -> str:
    return UNSEEN.sub(lambda found: repr(found[0])[1:-1], text)


def clipped(text: str, most: int) -> str:
    """The beginning and the end, since the end of a prompt is what the model answers."""
    if len(text) <= most:
        return visible(text)
    gap = f" [… {len(text) - most:,} characters left out of this page …] "
    return visible(text[: most // 2] + gap + text[-(most // 2) :])
