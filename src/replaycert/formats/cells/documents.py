"""Where a JSON document keeps its rows."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from replaycert.errors import BadInput
from replaycert.formats.cells.advice import listed
from replaycert.formats.cells.layouts import FIELDS
from replaycert.formats.cells.row import Fields

KEY_MARK = "#"
"""As in `splits.json#test`."""
DEEPEST_KEY = 3
LISTS_OF_PROMPTS = "prompts", "questions", "instructions"


class DocumentRows(NamedTuple):
    values: list[Any]
    found_under: str | None = None
    """The key, if the user did not name it and the file's layout does not."""
    task: Fields | None = None


def rows_of(
    document: Any, path: Path, key: str | None, is_row: Callable[[Fields], bool]
) -> DocumentRows:
    """A list is the rows. An object is one row, or holds them under `key`, or its only list."""
    if not isinstance(document, dict):
        if key is not None:
            raise BadInput(f"it is not a JSON object, so it has no key {key!r}")
        return DocumentRows(document if isinstance(document, list) else [document])
    if key in (None, "examples") and _is_big_bench(document):
        return DocumentRows(document["examples"], task=document)
    lists = dict(_lists_in(document, DEEPEST_KEY))
    if key is not None:
        if key not in lists:
            raise BadInput(f"it has no list under {key!r}. Its lists are {listed(list(lists))}")
        return DocumentRows(lists[key])
    keys = [name for name, values in lists.items() if _holds_rows(name, values)]
    if not keys or is_row(document):
        return DocumentRows([document])
    if len(keys) > 1:
        raise BadInput(
            f"it has rows under {listed(keys)}. Name one after the file, as in "
            + shlex.quote(f"{path}{KEY_MARK}{keys[0]}")
        )
    return DocumentRows(lists[keys[0]], keys[0])


def _is_big_bench(document: Fields) -> bool:
    examples = document.get("examples")
    return isinstance(examples, list) and any(
        isinstance(each, dict) and "input" in each and "output" not in each for each in examples
    )


def _lists_in(document: Fields, depth: int) -> Iterator[tuple[str, list[Any]]]:
    for name, value in document.items():
        if isinstance(value, list):
            yield name, value
        elif isinstance(value, dict) and depth > 1:
            yield from ((f"{name}.{inner}", each) for inner, each in _lists_in(value, depth - 1))


def _holds_rows(key: str, values: list[Any]) -> bool:
    """A row has lists of its own, such as its messages or its tags."""
    names = key.lower().split(".")
    if names[0] in FIELDS or not values:
        return False
    return isinstance(values[0], dict) or names[-1] in LISTS_OF_PROMPTS
