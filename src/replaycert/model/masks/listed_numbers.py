"""The digits of a `const` or an `enum`, where llguidance would round them."""

import re
from decimal import Decimal

import numpy as np

from replaycert.model.masks.token_bytes import Mask, TokenBytes
from replaycert.rules.json_place import JsonPlace
from replaycert.rules.schema_places import listed_numbers
from replaycert.wire.v2 import JsonObject

NUMBER_AND_REST = re.compile(rb"\s*([-+.0-9eE]*)(.*)", re.DOTALL)


class ListedNumbers:
    def __init__(self, token_bytes: TokenBytes, schema: JsonObject) -> None:
        self._token_bytes = token_bytes
        self._schema = schema

    def take_from(self, allowed: Mask, place: JsonPlace) -> None:
        """Forbid the tokens that would begin, go on with or end a number that is not listed."""
        if place.at not in ("value", "number"):
            return
        listed = listed_numbers(self._schema, place.path)
        if not listed:
            return
        texts = {_spelt(each).encode() for each in listed}
        starts = {text[:size] for text in texts for size in range(len(text) + 1)}
        for token in np.flatnonzero(allowed).tolist():
            text = place.begun.encode() + self._token_bytes.of[token]
            parts = NUMBER_AND_REST.match(text)
            if parts and parts[1]:
                is_ended = bool(parts[2]) or token in self._token_bytes.eos_ids
                allowed[token] = parts[1] in (texts if is_ended else starts)


def _spelt(number: Decimal) -> str:
    return str(int(number)) if number == int(number) else f"{number:f}"
