"""The spellings of a banned string, and the readings of a text that may hold one."""

import json
import re
import unicodedata
from functools import lru_cache

ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]""")


@lru_cache(maxsize=32)
def spellings_of(never: tuple[str, ...]) -> dict[str, str]:
    """Each string as it is, composed and decomposed, with the string that it spells.

    A reply itself is never normalised, since that is not linear in time.
    """
    return {
        spelling: each
        for each in never
        for spelling in (
            each,
            unicodedata.normalize("NFC", each),
            unicodedata.normalize("NFD", each),
        )
    }


def readings_of(text: str) -> list[str]:
    """The text, and if it begins as JSON does, the text with JSON's escapes decoded."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[", '"')):
        return [text]
    return [text, ESCAPE.sub(lambda escape: str(json.loads(f'"{escape[0]}"')), text)]
