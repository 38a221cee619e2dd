"""A type's name leads to one definition, wherever in the source it is met."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src/replaycert"
ALIAS = re.compile(r"_?[A-Z]\w*[a-z]\w*")
"""A constant has no small letter, and a variable begins with one."""


def type_names(node):
    """Of its classes and its aliases, however deep they stand."""
    for each in ast.walk(node):
        match each:
            case ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()) if ALIAS.fullmatch(name):
                yield name


def repeated_names(paths):
    """A leading underscore does not tell two names apart."""
    homes = defaultdict(list)
    for path in sorted(paths):
        for name in type_names(ast.parse(path.read_text("utf-8"))):
            homes[name.lstrip("_")].append(path)
    return {name: found for name, found in homes.items() if len(found) > 1}


def test_no_two_types_share_a_name():
    paths = set(SOURCE.rglob("*.py"))
    assert len(paths) > 100
    assert repeated_names(paths) == {}


@pytest.mark.parametrize(
    "second",
    [
        "class Row: ...",
        "class _Row: ...",
        "Row = tuple[int, ...]",
        "Row: TypeAlias = 'list[int]'",
        "def make():\n    class Row: ...",
        "if TYPE_CHECKING:\n    Row = int",
    ],
)
def test_a_repeated_name_is_found(second, tmp_path):
    one, other = tmp_path / "one.py", tmp_path / "other.py"
    one.write_text("class Row: ...\nMAX_ROWS = rows = 1")
    other.write_text(f"{second}\nMAX_ROWS = rows = 2")
    assert repeated_names([one, other]) == {"Row": [one, other]}
