"""Guesses at a reply's next tokens, to be checked in spare rows. A wrong one only costs time."""

from collections import defaultdict

from replaycert.engine.scheduler import Client
from replaycert.model.masks.cursor import Cursor
from replaycert.wire.v1 import Ids

MOST_KNOWN = 95
MOST_LOOKED_UP = 32
FREE_ROWS = 3
"""While passes are small, a lookup goes this much further than the text that it matched."""
LEAST_MATCH = 4
"""While they are not, rows cost time, and it must have matched so many tokens."""
PLACES_TRIED = 32


class Drafts:
    def __init__(self, prompt_ids: Ids, client: Client, hint: Ids = ()) -> None:
        self.hint = hint
        """A reply that this one may well repeat."""
        self._prompt, self._client = prompt_ids, client
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        for place, token in enumerate(prompt_ids[:-1]):
            self._places[token].append(place)

    def guess(self, cursor: Cursor, limit: int) -> Ids:
        """For a reply of `limit` steps at most: the hint, what the rule forces, or the prompt's."""
        said = len(cursor.ids)
        most = min(MOST_KNOWN, limit - said - 1)
        if len(self.hint) > said and list(self.hint[:said]) == cursor.ids:
            return self.hint[said:-1][:most]
        return cursor.forced(most) or self._look_up(cursor.ids)[:most]

    def _look_up(self, ids: list[int]) -> Ids:
        """What follows the longest end of the reply that the prompt also has, and the last such."""
        places = self._places.get(ids[-1], []) if ids else []
        matches = ((self._matched(ids, place), place) for place in places[-PLACES_TRIED:])
        matched, place = max(matches, default=(0, 0))
        if matched and self._client.has_spare_rows:
            matched += FREE_ROWS
        return self._prompt[place + 1 : place + 1 + matched] if matched >= LEAST_MATCH else ()

    def _matched(self, ids: list[int], place: int) -> int:
        most = min(MOST_LOOKED_UP, len(ids), place + 1)
        return next((n for n in range(most) if ids[-1 - n] != self._prompt[place - n]), most)
