"""JSON as users write it, with errors that say where."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaycert.errors import BadInput
from replaycert.formats.text_file import read_text


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        is_lines = line and error.msg == "Extra data"
        advice = ". JSON Lines needs the suffix .jsonl" if is_lines else ""
        raise BadInput(f"not JSON at {line}column {error.colno}: {error.msg}{advice}") from error
    except RecursionError as error:
        raise BadInput("the JSON is nested too deeply") from error
    except ValueError as error:
        raise BadInput(str(error)) from error


def json_object(text: str) -> dict[str, Any]:
    record = parse_json(text)
    if not isinstance(record, dict):
        raise BadInput(f"{text[:40]!r} is not a JSON object")
    return record


def json_list(text: str) -> list[Any]:
    with suppress(BadInput):
        items = parse_json(text)
        if isinstance(items, list):
            return items
    raise BadInput(f"{text[:40]!r} is not a JSON list, whose text stands in double quotes")


def read_json_text(path: Path) -> str:
    """As it stands, once it is known to be JSON with one meaning."""
    try:
        text = read_text(path, None)
        parse_json(text)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return text


def read_json_list(path: Path) -> list[Any]:
    try:
        items = parse_json(read_text(path, None))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    if not isinstance(items, list):
        raise BadInput(f"{path}: it is not a JSON list")
    return items


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise BadInput(f"the key {key!r} is given twice, with different values")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
