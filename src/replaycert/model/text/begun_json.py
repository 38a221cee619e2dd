"""The JSON that a caller has begun in the assistant's mouth, which a reply is to go on with."""

import re

from replaycert.model.text.reasoning_blocks import split_reasoning

START = re.compile(r'\A\s*(?=")|(?:\A|[\n:])\s*(?=[{\[])')
"""A string that starts the message, or a bracket that starts a line or follows a colon."""


def begun_json(message: str) -> str:
    """Empty if the message only leads up to the JSON, as "Here it is:" does."""
    _, said = split_reasoning(message)
    start = START.search(said)
    return said[start.end() :] if start else ""
