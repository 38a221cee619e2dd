"""A regex in the masks' dialect, that of Rust's `regex`, matched whole in linear time."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from replaycert.errors import BadInput

MAX_PROPERTIES = 256
MAX_FOLDED_CLASSES = 100

PROPERTY = re.compile(r"\\[pP]")
IGNORES_CASE = re.compile(r"\?[a-zA-Z-]{0,8}i[a-zA-Z-]{0,8}[:)]")
ASCII_CLASS = re.compile(r"""\[\^?+(?! )(?:[ -"$-Z^-~]|\\[-dnrst.+*?/()|^$\\])++\]""")
"""One that spells out a few ASCII characters. Under `(?x)`, a `#` could hide its true end."""
FOLDED = re.compile(r"\\[pP]|\[|&&|--|~~")
"""Under `(?i)`, each of these makes the compiler walk a class, which may be all of Unicode."""


def check_work(patterns: Sequence[str], name: str) -> None:
    """Refuse what is slow to compile. The compiler's own limit is only on the size of its result.

    The counts are taken from the text, and may be too high but never too low.
    """
    if sum(len(PROPERTY.findall(each)) for each in patterns) > MAX_PROPERTIES:
        raise BadInput(
            f"{name} would take too long to compile: the limit is {MAX_PROPERTIES} Unicode "
            r"classes such as `\p{L}`. Repeat one with a count, as in `\p{L}{9}`"
        )
    folded = [ASCII_CLASS.sub("a", each) for each in patterns if IGNORES_CASE.search(each)]
    if sum(len(FOLDED.findall(each)) for each in folded) > MAX_FOLDED_CLASSES:
        raise BadInput(
            f"{name} would take too long to compile: with `(?i)`, the limit is "
            f"{MAX_FOLDED_CLASSES} classes that are not plain ASCII. Repeat one with a count"
        )


@lru_cache(maxsize=32)
def compile_pattern(pattern: str) -> Callable[[str], bool]:
    check_work([pattern], "the regex")
    _compile(pattern)  # alone first, so that a stray bracket cannot close the group around it
    ends_in_comment = "#" in pattern and not _is_valid(rf"(?:{pattern})")
    closing = "\n)" if ends_in_comment else ")"
    return _compile(rf"\A(?:{pattern}{closing}\z").isinstance_python


def _is_valid(pattern: str) -> bool:
    try:
        _compile(pattern)
    except BadInput:
        return False
    return True


def _compile(pattern: str) -> SchemaValidator:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError as error:
        cause = str(error).strip().splitlines()[-1].strip().removeprefix("SchemaError: ")
        raise BadInput(f"the regex cannot be used: {cause.removeprefix('error: ')}") from error
