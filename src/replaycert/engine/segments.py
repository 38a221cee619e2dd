"""Where a reply is cut into segments. It depends on the reply's tokens alone."""

from replaycert.model.masks.cursor import Cursor

TOKENS = 16
MOST_TOKENS = 32
"""Past this, a segment may end inside a word, since some scripts have no spaces."""


def segment_end(cursor: Cursor, start: int, clear: int) -> int | None:
    """The first word is one, and later ones end before a word. It reads only `clear` tokens."""
    grammar = cursor.grammar
    stops = [stop.encode() for stop in grammar.rule.stop]
    for end in range(start + TOKENS if start else 1, clear):
        first = grammar.token_bytes.of[cursor.ids[end]][:1]
        begins_a_character = bool(first) and first[0] & 0xC0 != 0x80
        is_last = cursor.ending is not None and end == len(cursor.ids) - 1
        if not is_last and (first.isspace() or (end - start >= MOST_TOKENS and begins_a_character)):
            said = cursor.said(end)
            may_stop = any(said.endswith(stop[:n]) for stop in stops for n in range(1, len(stop)))
            if (
                said.removeprefix(grammar.joiner).strip()
                and len(said) > len(grammar.joiner)
                and not may_stop
                and not cursor.may_be_in_call(end)
                and (grammar.rule.form is None or cursor.form_text(end) is None)
                and _is_clear_of_bans(cursor, end, clear)
            ):
                return end
    return None


def _is_clear_of_bans(cursor: Cursor, end: int, clear: int) -> bool:
    """Whether no ban could still make the reply go back to a word before `end`."""
    has_ended = cursor.ending is not None and clear == len(cursor.ids)
    so_far, there = cursor.bans(clear - 1 if has_ended else clear), cursor.bans(end)
    if so_far is None or there is None:
        return True
    return there.may_end_with(b"") and (has_ended or so_far.open_from >= len(cursor.said(end)))
