"""Where the calls of a reply, or of its beginning, stand in its text."""

import json
import re
from typing import NamedTuple

from replaycert.errors import BadInput
from replaycert.rules.calls import Call, Parameters, pieces
from replaycert.rules.json_place import LEXEME
from replaycert.rules.rule import Rule
from replaycert.rules.schema import check_schema
from replaycert.rules.schema_places import listed_in, parts_at
from replaycert.wire.v2 import JsonObject

SPACE = r"\s*+"
AS_PYTHON_PRINTS = {"True": "true", "False": "false", "None": "null"}
TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    dict: {"object"},
    list: {"array"},
    type(None): {"null"},
}


class CallArgument(NamedTuple):
    key: str
    start: int
    end: int | None


class CallSpan(NamedTuple):
    """A call that has named its tool. The places are those of its arguments."""

    name: str
    start: int
    end: int | None
    """None while they are unfinished."""
    arguments: tuple[CallArgument, ...] = ()
    """If the format gives them one by one."""


class CallReading(NamedTuple):
    start: int
    """Where the first call opens."""
    spans: list[CallSpan]
    is_whole: bool


class CallReader:
    def __init__(self, rule: Rule) -> None:
        if rule.calls is None:
            raise ValueError("the rule has no `calls`")
        self.calls, self.format = rule.calls, rule.calls.format
        self.takes_text = rule.form is None and not rule.calls.required
        """Whether any text may come before a call."""
        written, names = self.format, sorted(rule.calls.tools, key=len, reverse=True)
        named = f"({'|'.join(map(re.escape, names))}){_pattern(written.after_name.rstrip())}"
        marker = f"(?:{re.escape(written.marker)}){'' if written.needs_marker else '?'}"
        self._first = re.compile(SPACE + marker + SPACE + _pattern(written.first) + named)
        self._next = re.compile(SPACE + _pattern(written.between or "") + named)
        self._last = re.compile(SPACE + _pattern(written.last) + SPACE)
        heads = (
            [] if written.needs_marker else [written.first + n + written.after_name for n in names]
        )
        self._bare_heads = ["".join(each.split()) for each in heads]
        self._faults: dict[str, str | None] = {}

    def opening(self, text: str) -> int | None:
        marker = self.format.marker
        if self.calls.required or self._first.match(text):
            return 0
        if marker and text.lstrip().startswith(marker):
            return 0
        return text.index(marker) if marker and self.takes_text and marker in text else None

    def content_end(self, text: str) -> int:
        """How much of the beginning of a reply is no part of a call, whatever follows."""
        start, marker = self.opening(text), self.format.marker
        if start is not None:
            return start
        if self._bare_heads:
            most = max(map(len, self._bare_heads))
            begun = "".join(text.split(maxsplit=most))
            if any(each.startswith(begun) for each in self._bare_heads):
                return 0
        sizes = (size for size in range(len(marker), 0, -1) if text.endswith(marker[:size]))
        return len(text) - next(sizes, 0)

    def read(self, text: str) -> CallReading | None:
        """None if no call has opened."""
        start = self.opening(text)
        if start is None:
            return None
        spans, named, around = [], self._first.match(text, start), self.format.parameters
        while named:
            if around:
                span = _one_by_one(around, named[1], text, named.end())
            else:
                span = CallSpan(named[1], named.end(), _end_of_json(text, named.end()))
            spans.append(span)
            if span.end is None:
                break
            if self._last.fullmatch(text, span.end):
                return CallReading(start, spans, is_whole=True)
            named = None if self.format.between is None else self._next.match(text, span.end)
        return CallReading(start, spans, is_whole=False)

    def call(self, span: CallSpan, text: str) -> Call:
        """Of a span that is finished."""
        if self.format.parameters is None:
            given = text[span.start : span.end].strip()
            return Call(span.name, "{}" if re.fullmatch(r"\{[ \t\r\n]*\}", given) else given)
        pairs = (
            f"{_quoted(key)}: {_as_json(text[start:end], self.types_of(span.name, key))}"
            for key, start, end in span.arguments
        )
        return Call(span.name, "{" + ", ".join(pairs) + "}")

    def open_json(self, text: str) -> tuple[CallSpan, str] | None:
        """The call whose arguments the text ends in, and those so far as JSON."""
        reading = self.read(text)
        if reading is None or not reading.spans:
            return None
        span = reading.spans[-1]
        if self.format.parameters is None:
            return (span, text[span.start :]) if span.end is None else None
        if span.end is not None:
            return None
        key, start, _ = span.arguments[-1]
        value = text[start:]
        if self.is_text(span.name, key):
            value = _quoted(value)[:-1]
        return span, f"{{{_quoted(key)}: {value}"

    def fault_of(self, name: str) -> str | None:
        """Why no arguments can be judged by this tool's schema, if so."""
        if name not in self._faults:
            try:
                check_schema(self.calls.tools[name])
                self._faults[name] = None
            except BadInput as error:
                self._faults[name] = str(error)
        return self._faults[name]

    def schema_of(self, name: str) -> JsonObject:
        """One that has been checked. Where the tool's is at fault, it is that of any object."""
        return {"type": "object"} if self.fault_of(name) else self.calls.tools[name]

    def types_of(self, name: str, key: str) -> set[str]:
        """None are given for an argument that may be anything."""
        types: set[str] = set()
        for part in parts_at(self.schema_of(name), (key,)):
            given = part.get("type", ())
            types.update([given] if isinstance(given, str) else given)
            types.update(*(TYPES.get(type(each), {"array"}) for each in listed_in(part)))
        return types

    def is_text(self, name: str, key: str) -> bool:
        """Whether this argument, given by itself, may be a string, which then has no quotes."""
        types = self.types_of(name, key)
        return not types or "string" in types


def _pattern(text: str) -> str:
    return SPACE.join(map(re.escape, pieces(text)))


def _end_of_json(text: str, start: int) -> int | None:
    depth = 0
    for lexeme in LEXEME.finditer(text, start):
        if lexeme[0] in ("{", "["):
            depth += 1
        elif lexeme[0] in ("}", "]"):
            depth -= 1
        if depth <= 0:
            return lexeme.end()
    return None


def _one_by_one(around: Parameters, name: str, text: str, start: int) -> CallSpan:
    before, after = re.escape(around.before_key), re.escape(around.after_key)
    key, closing = re.compile(f"{SPACE}{before}([^<>\n]+?){after}"), around.after_value.rstrip()
    arguments, end = [], start
    while found := key.match(text, end):
        stop = text.find(closing, found.end())
        arguments.append(CallArgument(found[1], found.end(), None if stop < 0 else stop))
        if stop < 0:
            return CallSpan(name, start, None, tuple(arguments))
        end = stop + len(closing)
    return CallSpan(name, start, end, tuple(arguments))


def _as_json(value: str, types: set[str]) -> str:
    """It is a string unless it spells a value of another type that the schema allows."""
    spelt = AS_PYTHON_PRINTS.get(value.strip(), value.strip())
    try:
        kinds = TYPES[type(json.loads(spelt))] - {"string"}
    except (ValueError, RecursionError):
        return _quoted(value)
    return spelt if (kinds & types if types else kinds) else _quoted(value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
