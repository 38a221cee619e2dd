"""Guesses at a reply's next tokens, to be checked in spare rows. A wrong one only costs time."""

import numpy as np

from replaycert.engine.scheduler import SchedulerHandle
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.wire.v1 import Ids

MOST_KNOWN = 95
MOST_LOOKED_UP = 7
"""A pass with so many is bound by its arithmetic already, so more could only be wasted."""
LEAST_MATCH = 4
"""Once passes are full, rows cost time, and a lookup must have matched so many tokens."""


class Drafts:
    def __init__(self, prompt_ids: Ids, client: SchedulerHandle, hint: Ids = ()) -> None:
        self.hint = hint
        """A reply that this one may well repeat."""
        self._prompt, self._client = np.array(prompt_ids), client

    def guess(self, matcher: ReplyMatcher, limit: int) -> Ids:
        """For a reply of `limit` steps at most: the hint, forced text and a key, or a lookup."""
        said = len(matcher.ids)
        most = min(MOST_KNOWN, limit - said - 1)
        if len(self.hint) > said and list(self.hint[:said]) == matcher.ids:
            return self.hint[said:-1][:most]
        forced = matcher.forced(most)
        return (forced + self._likely_key(matcher, forced) or self._look_up(matcher.ids))[:most]

    def _likely_key(self, matcher: ReplyMatcher, forced: Ids) -> Ids:
        if matcher.keys is None or matcher.is_in_call() or not self._client.has_spare_rows:
            return ()
        token_bytes = matcher.grammar.token_bytes
        read = matcher.form_text(more=b"".join(token_bytes.of[token] for token in forced))
        return () if read is None else token_bytes.usual_tokens(matcher.keys.likely(read))

    def _look_up(self, ids: list[int]) -> Ids:
        """What followed the longest end of the reply where that last stood, in it or the prompt."""
        text, matched = np.concatenate([self._prompt, ids]) if ids else self._prompt, 0
        places = np.arange(len(text) - 1)
        while matched < min(len(ids), MOST_LOOKED_UP):
            longer = places[(text[places - matched] == ids[-1 - matched]) & (places >= matched)]
            if not len(longer):
                break
            places, matched = longer, matched + 1
        if matched < (1 if self._client.has_spare_rows else LEAST_MATCH):
            return ()
        return tuple(text[places[-1] + 1 :][: min(2 * matched, MOST_LOOKED_UP)].tolist())
