"""The tokens that would finish a banned string, however it is split among tokens or cased."""

import json
from collections import defaultdict

import numpy as np

from replaycert.engine.reply.spellings import Mask, Spellings, whole_characters
from replaycert.rules.rule import Rule


class Banned:
    def __init__(self, spellings: Spellings, rule: Rule) -> None:
        self._spellings = spellings
        strings = list(rule.never)
        if rule.json_schema is not None:  # as a JSON string would spell them
            strings += [json.dumps(each, ensure_ascii=False)[1:-1] for each in rule.never]
        self._folded = list(dict.fromkeys(each.casefold() for each in strings))
        self._longest = max(map(len, self._folded))
        self._always = spellings.mask_of(
            [t for each in self._folded for t in spellings.holding(each)]
        )
        self._rests: defaultdict[str, list[str]] = defaultdict(list)
        for each in self._folded:
            for cut in range(1, len(each)):
                self._rests[each[:cut]].append(each[cut:])

    def take_from(self, allowed: Mask, said: bytes) -> None:
        """Forbid the tokens that may not follow what has been said."""
        text, unfinished = whole_characters(said)
        tail = text[-self._longest :].casefold()
        if unfinished:  # few tokens can follow part of a character, so each is tried
            for token in np.flatnonzero(allowed).tolist():
                after = whole_characters(unfinished + self._spellings.of[token])[0].casefold()
                allowed[token] = not any(each in tail + after for each in self._folded)
            return
        allowed &= ~self._always
        for start in range(len(tail)):
            for rest in self._rests.get(tail[start:], ()):
                allowed[self._spellings.starting_with(rest)] = False
