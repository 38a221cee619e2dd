"""Where the beginning of a JSON text has got to."""

import json
import re
from typing import Literal, NamedTuple

LEXEME = re.compile(
    r'(?P<string>"(?:[^"\\]++|\\.)*+(?:(?P<closed>")|\\?\Z))'
    r"|(?P<number>[-0-9][-+.0-9eE]*)|(?P<word>[a-z]+)|\S",
    re.DOTALL,
)

JsonPath = tuple[str | int, ...]
JsonStage = Literal["value", "string", "number", "key", "between"]


class JsonPlace(NamedTuple):
    at: JsonStage
    """`value` is where one may begin, and `key` is inside one."""
    begun: str
    """The string, with its opening quote, or the number that is not finished."""
    path: JsonPath
    """Of the value that is being written, or failing that of the last."""
    keys: tuple[str, ...] | None
    """Those of the innermost object so far. None in a list, or at the top."""


class JsonReader:
    """Each text that it is given begins with the one before, and is read only from there on."""

    def __init__(self) -> None:
        self._read = 0
        self._path: list[str | int] = []
        self._keys: list[list[str] | None] = [None]
        self._expects: Literal["value", "key", "mark"] = "value"

    def copy(self) -> "JsonReader":
        other = JsonReader()
        other._read, other._path, other._expects = self._read, self._path[:], self._expects
        other._keys = [None if keys is None else keys[:] for keys in self._keys]
        return other

    def place(self, text: str) -> JsonPlace:
        for lexeme in LEXEME.finditer(text, self._read):
            is_last = lexeme.end() == len(text)
            if lexeme["string"] and not lexeme["closed"]:
                return self._place("key" if self._expects == "key" else "string", lexeme[0])
            if is_last and lexeme["number"]:
                return self._place("number", lexeme[0])
            if is_last and lexeme["word"]:
                return self._place("between", "")
            self._take(lexeme[0])
            self._read = lexeme.end()
        return self._place("value" if self._expects == "value" else "between", "")

    def _place(self, at: JsonStage, begun: str) -> JsonPlace:
        keys = self._keys[-1]
        return JsonPlace(at, begun, tuple(self._path), None if keys is None else tuple(keys))

    def _take(self, lexeme: str) -> None:
        keys, expected = self._keys[-1], self._expects
        self._expects = "mark"
        if lexeme == "{":
            self._keys.append([])
            self._path.append("")
            self._expects = "key"
        elif lexeme == "[":
            self._keys.append(None)
            self._path.append(0)
            self._expects = "value"
        elif not self._path:
            return
        elif lexeme in ("}", "]"):
            del self._keys[-1], self._path[-1]
        elif lexeme == ":":
            self._expects = "value"
        elif lexeme == "," and isinstance(self._path[-1], int):
            self._path[-1] += 1
            self._expects = "value"
        elif lexeme == ",":
            self._expects = "key"
        elif expected == "key" and keys is not None:
            keys.append(unquoted(lexeme))
            self._path[-1] = keys[-1]


def unquoted(string: str) -> str:
    """What is not a JSON string is left as it is."""
    try:
        return str(json.loads(string))
    except ValueError:
        return string
