"""The grammars of calls: one up to the first tool's name, and one from each name to the next."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from llguidance import LLMatcher

from replaycert.errors import BadInput
from replaycert.model.masks.any_order import AnyOrder
from replaycert.model.masks.lark import JSON_STYLE, compiled, json_rule, literal
from replaycert.model.masks.listed_numbers import ListedNumbers
from replaycert.model.masks.loose_schema import lists_large_numbers, loosened
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.rules.call_reader import AS_PYTHON_PRINTS, CallReader
from replaycert.rules.calls import Parameters, pieces
from replaycert.rules.rule import Rule
from replaycert.rules.schema_places import listed_in
from replaycert.wire.v2 import JsonObject

GAP = f"GAP: /{JSON_STYLE['whitespace_pattern']}/"
MOST_COUNTED_KEYS = 64
"""llguidance has so many bits for the keys given so far. The validator counts any others."""


class CallGrammar(NamedTuple):
    matcher: LLMatcher
    any_order: AnyOrder | None = None
    listed_numbers: ListedNumbers | None = None


class CallGrammars:
    """Any thread may use this. A tool's schema is compiled when a reply names the tool."""

    def __init__(self, token_bytes: TokenBytes, rule: Rule) -> None:
        self.token_bytes, self.reader = token_bytes, CallReader(rule)
        self._format = written = self.reader.format
        names = " | ".join(map(literal, self.reader.calls.tools))
        brace = "" if written.parameters else ' "{"?'
        self._named = f"({names}) {_spaced(written.after_name.rstrip())} GAP?{brace}"
        marker = written.marker and f"({literal(written.marker)} GAP?)"
        marker += "?" if marker and not written.needs_marker else ""
        lead = "" if rule.form else "GAP?"  # or white space would rule out the form
        head = f"HEAD: {lead} {marker} {_spaced(written.first.lstrip())} {self._named}"
        self._stages: dict[str | None, CallGrammar] = {
            None: CallGrammar(self._compiled("start: HEAD", head))
        }
        self._lock = threading.Lock()
        is_special = token_bytes.tokenizer.is_special_token
        tags = {each.encode() for each in written.texts}
        self.markers = [
            token
            for token, spelling in enumerate(token_bytes.of)
            if spelling[:1] in (b"<", b"[")
            and any(spelling in each for each in tags)
            and is_special(token)
            and token not in token_bytes.eos_ids
        ]
        """The added and special tokens of the format, which llguidance takes for no text."""

    def stage(self, name: str | None) -> CallGrammar:
        with self._lock:
            if name is not None and name not in self._stages:
                self._stages[name] = self._stage_of(name)
            return self._stages[name]

    def _stage_of(self, name: str) -> CallGrammar:
        """What the masks cannot enforce is left to the validator."""
        build: Callable[[str, JsonObject], CallGrammar]
        build = self._one_by_one if self._format.parameters else self._as_json
        with suppress(BadInput):
            return build(name, self.reader.schema_of(name))
        return build(name, {"type": "object"})

    def _as_json(self, name: str, schema: JsonObject) -> CallGrammar:
        order = AnyOrder(self.token_bytes, loosened(schema))
        matcher = self._with_tail("GAP? body", f"body: {json_rule(order.schema, schema)}")
        numbers = ListedNumbers(self.token_bytes, schema) if lists_large_numbers(schema) else None
        return CallGrammar(matcher, order, numbers)

    def _one_by_one(self, name: str, schema: JsonObject) -> CallGrammar:
        """Keys come in any order, each once, and the call ends only after the required ones."""
        around, loose = self._format.parameters or Parameters("", "", ""), loosened(schema)
        closing, required = literal(around.after_value.rstrip()), loose.get("required", ())
        keys = [key for key, each in loose.get("properties", {}).items() if each is not False]
        keys.sort(key=lambda key: key not in required)
        lines = [f"text[lazy]: /(?s:.*)/ {closing}", f"CLOSING: {closing}"]
        counted = min(sum(key in required for key in keys), MOST_COUNTED_KEYS)
        choices = [f'"" %if is_ones([0:{counted}])' if counted else '""']
        for n, key in enumerate(keys):
            opening = literal(around.before_key + key + around.after_key)
            lines.append(f"key{n}: {opening} {self._value(name, key, loose, schema)} GAP?")
            once = f"set_bit({n}) %if bit_clear({n})" if n < MOST_COUNTED_KEYS else "_"
            choices.append(f"key{n} keys::{once}")
        if loose.get("additionalProperties") is not False or "patternProperties" in loose:
            others = " ".join([r"/[^<>\n]+/", *(f"& ~{literal(key)}" for key in keys)])
            before, after = literal(around.before_key), literal(around.after_key)
            lines.append(f"OTHER: {before} ({others}) {after}")
            choices.append("OTHER text GAP? keys::_")
        if len(choices) == 1:
            return CallGrammar(self._with_tail("GAP?"))
        lines.append(f"keys::_ : {' | '.join(choices)}")
        return CallGrammar(self._with_tail("GAP? keys::0x0", *lines))

    def _value(self, name: str, key: str, loose: JsonObject, schema: JsonObject) -> str:
        part = loose["properties"][key]
        part = part if isinstance(part, dict) else {}
        listed = listed_in(part)
        if listed and all(isinstance(each, str) and each for each in listed):
            return f"({' | '.join(map(literal, listed))}) CLOSING"
        if self.reader.is_text(name, key):
            return "text"
        if '"$ref": "#"' in json.dumps(loose):  # which would now mean the argument's own schema
            part = {}
        definitions = {each: loose[each] for each in ("$defs", "definitions") if each in loose}
        order, types = (
            AnyOrder(self.token_bytes, part | definitions),
            self.reader.types_of(name, key),
        )
        words = [
            literal(word)
            for word, value in AS_PYTHON_PRINTS.items()
            if ("null" if value == "null" else "boolean") in types
        ]
        return f"({' | '.join([*words, json_rule(order.schema, schema)])}) CLOSING"

    def _with_tail(self, arguments: str, *lines: str) -> LLMatcher:
        last, between = self._format.last.strip(), self._format.between
        lead = "" if self._format.parameters else "GAP?"
        tails = [f"{lead} {_spaced(last)} GAP?" if last else "GAP"]
        if between is not None:
            tails.append(f"{lead} {_spaced(between.lstrip())} {self._named}")
        start = f"start: {arguments} TAIL{'' if last else '?'}"
        return self._compiled(start, f"TAIL: {' | '.join(tails)}", *lines)

    def _compiled(self, *lines: str) -> LLMatcher:
        matcher, cause = compiled(self.token_bytes, [*lines, GAP])
        if cause:
            raise BadInput(f"the rule's `calls` cannot be enforced: {cause}")
        return matcher


def _spaced(text: str) -> str:
    return " GAP? ".join(literal(each) if each else "" for each in pieces(text))
