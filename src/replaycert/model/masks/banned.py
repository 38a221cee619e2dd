"""The tokens that would finish a banned string, however it is split among tokens or cased."""

import json
from collections import defaultdict

import numpy as np

from replaycert.certs.reply import text_start
from replaycert.model.masks.spellings import Mask, Spellings, whole_characters
from replaycert.rules.rule import Rule


class Banned:
    def __init__(self, spellings: Spellings, rule: Rule, joiner: bytes) -> None:
        self._spellings = spellings
        self._joiner = joiner
        strings = list(rule.banned_spellings)
        if rule.json_schema is not None:  # as a JSON string would spell them
            strings += [json.dumps(each, ensure_ascii=False)[1:-1] for each in strings]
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
        """Forbid the tokens that may not follow what has been said, which starts at the joiner."""
        start = text_start(said, self._joiner)
        if start == len(said) < len(self._joiner):  # it is no part of the text, so bans skip it
            for token in np.flatnonzero(allowed & self._always).tolist():
                spelt = said + self._spellings.of[token]
                allowed[token] = not self._is_in("", spelt[text_start(spelt, self._joiner) :])
            return
        text, unfinished = whole_characters(said[start:])
        tail = text[-self._longest :].casefold()
        if unfinished:  # few tokens can follow part of a character, so each is tried
            for token in np.flatnonzero(allowed).tolist():
                allowed[token] = not self._is_in(tail, unfinished + self._spellings.of[token])
            return
        allowed &= ~self._always
        for cut in range(len(tail)):
            for rest in self._rests.get(tail[cut:], ()):
                allowed[self._spellings.starting_with(rest)] = False

    def _is_in(self, folded: str, more: bytes) -> bool:
        text = folded + whole_characters(more)[0].casefold()
        return any(each in text for each in self._folded)
