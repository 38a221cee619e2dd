"""A regex in the masks' dialect, that of Rust's `regex`, matched whole in linear time."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

import jsonschema_rs
from pydantic_core import SchemaError, SchemaValidator, core_schema

from replaycert.errors import BadInput
from replaycert.rules.ecma import MEMBER, PIECE, in_rust

MAX_PROPERTIES = 256
MAX_FOLDED_CLASSES = 100
MAX_COMPILED_BYTES = 2**26
r"""Of a regex that repeats a Unicode class. Each `\w` takes some 50 kB."""
MAX_OUTLINE_BYTES = 2**20
"""Of that regex with a letter for each class. It bounds the work of matching a character."""

PROPERTY = re.compile(r"\\[pP]")
IGNORES_CASE = re.compile(r"\?[a-zA-Z-]{0,8}i[a-zA-Z-]{0,8}[:)]")
ASCII_CLASS = re.compile(r"""\[\^?+(?! )(?:[ -"$-Z^-~]|\\[-dnrst.+*?/()|^$\\])++\]""")
"""One that spells out a few ASCII characters. Under `(?x)`, a `#` could hide its true end."""
FOLDED = re.compile(r"\\[pP]|\[|&&|--|~~")
"""Under `(?i)`, each of these makes the compiler walk a class, which may be all of Unicode."""
UNICODE_CLASSES = {
    r"\w": r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}",
    r"\d": r"\p{Nd}",
    r"\s": r"\p{White_Space}",
}
ONLY_IN_RUST = re.compile(r"\(\?[^:]|\\[bBDSW]|&&|--|~~|\[:")
"""Flags, named groups and set operations, and escapes that `_spelt_out` does not know."""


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
    try:
        return _compile_whole(pattern)
    except BadInput as error:
        is_common = in_rust(pattern) == pattern and not ONLY_IN_RUST.search(pattern)
        if not ("size limit" in str(error) and is_common):
            raise
    return _compile_large(pattern)


def _compile_large(pattern: str) -> Callable[[str], bool]:
    r"""Such as `\w{1,255}`. pydantic's limit on size is fixed, and jsonschema-rs's is not.

    That reads JavaScript's dialect, so the pattern must be one that means the same in both.
    """
    pieces = PIECE.findall(pattern)
    outline = "".join("a" if each.startswith(("[", "\\")) else each for each in pieces)
    try:
        _compile_within(outline, MAX_OUTLINE_BYTES)
        return _compile_within(f"^(?:{''.join(map(_spelt_out, pieces))})$", MAX_COMPILED_BYTES)
    except ValueError as error:
        raise BadInput(
            "the regex cannot be used: it exceeds the size limit. Lower its counts, "
            "or use ASCII classes"
        ) from error


def _compile_within(pattern: str, size: int) -> Callable[[str], bool]:
    options = jsonschema_rs.RegexOptions(size_limit=size)
    return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options).is_valid


def _spelt_out(piece: str) -> str:
    if piece in UNICODE_CLASSES:
        return f"[{UNICODE_CLASSES[piece]}]"
    if piece.startswith("["):
        return "".join(UNICODE_CLASSES.get(each, each) for each in MEMBER.findall(piece))
    return r"[^\n]" if piece == "." else piece


def _compile_whole(pattern: str) -> Callable[[str], bool]:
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
