"""How format version 2 matched bans. Its runs are still judged so."""

import unicodedata
from collections.abc import Sequence

from replaycert.rules.normalising import is_like_json, unescape


def banned_in_version_2(never: Sequence[str], text: str) -> bool:
    """Format version 2 ignored only letter case, and whether a ban's own accents are composed."""
    readings = [text, unescape(text)] if is_like_json(text) else [text]
    forms = (unicodedata.normalize(form, ban) for ban in never for form in ("NFC", "NFD"))
    spellings = {each.casefold() for each in (*never, *forms)}
    return any(each in folded for folded in set(map(str.casefold, readings)) for each in spellings)
