"""Where a reply is cut into segments. It depends on the reply's tokens alone."""

from replaycert.model.masks.matcher import ReplyMatcher

TOKENS = 16
MOST_TOKENS = 32
"""Past this, a segment may end inside a word, since some scripts have no spaces."""


def segment_end(matcher: ReplyMatcher, start: int, clear: int) -> int | None:
    """The first word is one, and later ones end before a word. It reads only `clear` tokens."""
    grammar = matcher.grammar
    stops = [stop.encode() for stop in grammar.rule.stop]
    for end in range(start + TOKENS if start else 1, clear):
        first = grammar.token_bytes.of[matcher.ids[end]][:1]
        begins_a_character = bool(first) and first[0] & 0xC0 != 0x80
        is_last = matcher.ending is not None and end == len(matcher.ids) - 1
        if not is_last and (first.isspace() or (end - start >= MOST_TOKENS and begins_a_character)):
            said = matcher.said(end)
            may_stop = any(said.endswith(stop[:n]) for stop in stops for n in range(1, len(stop)))
            if (
                said.removeprefix(grammar.joiner).strip()
                and len(said) > len(grammar.joiner)
                and not may_stop
                and not matcher.may_be_in_call(end)
                and (grammar.rule.form is None or matcher.form_text(end) is None)
                and _is_clear_of_bans(matcher, end, clear)
            ):
                return end
    return None


def _is_clear_of_bans(matcher: ReplyMatcher, end: int, clear: int) -> bool:
    """Whether no ban could still make the reply go back to a word before `end`."""
    has_ended = matcher.ending is not None and clear == len(matcher.ids)
    so_far, there = matcher.bans(clear - 1 if has_ended else clear), matcher.bans(end)
    if so_far is None or there is None:
        return True
    return there.may_end_with(b"") and (has_ended or so_far.open_from >= len(matcher.said(end)))
