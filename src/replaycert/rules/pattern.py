"""A regex in the masks' dialect, that of Rust's `regex`, matched whole in linear time."""

from collections.abc import Callable
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from replaycert.errors import BadInput


@lru_cache(maxsize=32)
def compile_pattern(pattern: str) -> Callable[[str], bool]:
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
