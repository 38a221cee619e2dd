"""Rule files, in JSON or TOML, and files of a JSON Schema."""

from pathlib import Path
from typing import Any

import msgspec

from replaycert.errors import BadInput
from replaycert.file_access import read_whole
from replaycert.formats.json_text import json_object
from replaycert.formats.toml_file import settings_of
from replaycert.rules.rule import Rule

MAX_SCHEMA_BYTES = 2**20
MAX_RULE_BYTES = 8 * 2**20
"""Room for the longest list of bans, with its quotes, indents and escapes."""


def read_rule(path: Path) -> Rule:
    """The file's keys, of the right types. Whoever completes the rule calls its `check`."""
    suffix = path.suffix.lower()
    if suffix == ".toml":
        with settings_of(path, "rule", MAX_RULE_BYTES) as settings:
            return rule_of(settings)
    if suffix != ".json":
        raise BadInput(f"{path}: a rule file's name ends in .json or .toml")
    keys = _json_object(path, MAX_RULE_BYTES, "a rule file")
    try:
        return rule_of(keys)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def read_schema(path: Path) -> dict[str, Any]:
    return _json_object(path, MAX_SCHEMA_BYTES, "a schema file")


def rule_of(keys: dict[str, Any]) -> Rule:
    if not keys:
        raise BadInput("the rule is empty")
    known = Rule.__struct_fields__
    unknown = [key for key in keys if key not in known]
    if unknown:
        is_schema = not keys.keys().isdisjoint({"$schema", "type", "properties"})
        advice = ". A JSON Schema goes under `json_schema`, or to --json-schema"
        raise BadInput(
            f"a rule has no key {unknown[0][:40]!r}. Its keys are {', '.join(known)}"
            + (advice if is_schema else "")
        )
    try:
        return msgspec.convert(keys, Rule)
    except msgspec.ValidationError as error:
        raise BadInput(f"not a rule: {error}") from error


def _json_object(path: Path, most_bytes: int, kind: str) -> dict[str, Any]:
    data = read_whole(path, most_bytes, kind)
    try:
        return json_object(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: JSON must be saved as UTF-8") from error
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
