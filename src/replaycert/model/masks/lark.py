"""Writing and compiling grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits

from replaycert.model.masks.loose_schema import needs_escapes
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.wire.v2 import JsonObject

JSON_STYLE = {
    # White space between two parts is bounded, so no reply can loop on it.
    "whitespace_pattern": r"[ ]{1,2}|\n{1,2}[ \t]{0,20}",
    # Each character has one spelling, so no escape can hide a banned string.
    "json_allowed_escapes": 'nrbtf\\"',
}
MOST_PARSES = 20_000
"""At one place. Before a reply tells alternatives apart, every key of each may come next."""


def compiled(token_bytes: TokenBytes, lines: Sequence[str]) -> tuple[LLMatcher, str]:
    """A matcher at the start, and why it can give no first mask, if so."""
    limits = LLParserLimits(
        max_items_in_row=MOST_PARSES,
        step_max_items=25 * MOST_PARSES,
        verbose_errors=False,  # which would hold the rule's text
    )
    # Without forcing, a mask allows every way to spell a forced text, and not just the usual one.
    grammar = "\n".join(['%llguidance {"no_forcing": true}', *lines])
    matcher = LLMatcher(token_bytes.tokenizer, grammar, log_level=0, limits=limits)
    first = matcher.deep_copy()
    first.compute_bitmask()
    cause = first.get_error().strip().partition("\n")[0][:300]
    return matcher, re.sub(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?", "", cause)


def json_rule(loose: JsonObject, given: JsonObject) -> str:
    """For the loose form of the schema that was given."""
    style = JSON_STYLE
    if needs_escapes(given):  # the validator still finds a banned string that they hide
        style = style | {"json_allowed_escapes": style["json_allowed_escapes"] + "u"}
    return f"%json {json.dumps({**loose, 'x-guidance': style})}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
