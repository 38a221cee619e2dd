"""Policy files: TOML with a `name`, the operator's own texts and a `[rule]` table."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from replaycert.errors import BadInput
from replaycert.formats.list_file import read_list
from replaycert.formats.rule_file import MAX_RULE_BYTES, rule_of
from replaycert.formats.toml_file import settings_of
from replaycert.formats.topic_file import read_topics
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.wire.v3 import MAX_REPLY_TOKENS

LISTS = "never", "never_words", "never_patterns", "allow", "one_of"
"""These may name files."""
ENOUGH_ALONE = {"system", "append", "topics"}


def read_policy(path: Path) -> Policy:
    """It holds the contents of the files that it names, and none of their names."""
    with settings_of(path, "policy", MAX_RULE_BYTES) as settings:
        known = Policy.__struct_fields__
        unknown = [key for key in settings if key not in known]
        if unknown:
            raise BadInput(
                f"a policy has no key {unknown[0][:40]!r}. "
                f"Its keys are {', '.join(known)}, and its rule's keys go under [rule]"
            )
        try:
            settings["topics"] = read_topics(settings.get("topics", []), path.parent)
            policy = msgspec.convert(settings | {"rule": _rule(settings, path.parent)}, Policy)
        except msgspec.ValidationError as error:
            raise BadInput(f"not a policy: {error}") from error
        policy.check()
        return policy


def _rule(settings: dict[str, Any], folder: Path) -> Rule:
    needs_no_ban = any(settings.get(key) for key in ENOUGH_ALONE)
    keys = settings.get("rule", {} if needs_no_ban else None)
    if not isinstance(keys, dict):
        raise BadInput("a policy needs a [rule] table, a `system`, an `append` or topics")
    for key in keys:
        if key in Policy.__struct_fields__:
            raise BadInput(f"`{key}` goes above the line [rule]")
    lists = {key: _entries(key, keys[key], folder) for key in LISTS if key in keys}
    rule = rule_of({"max_tokens": MAX_REPLY_TOKENS} | keys | lists)
    if needs_no_ban and not (rule.form or rule.has_bans or rule.calls):
        return replace(rule, any_text=True)
    return rule


def _entries(key: str, given: object, folder: Path) -> object:
    """With each `{ file = "NAME" }` replaced by that file's entries."""
    items = [given] if isinstance(given, dict) else given
    if not isinstance(items, list):
        return given
    entries = []
    for item in items:
        match item:
            case {"file": str(name), **others} if not others:
                entries += read_list(folder / name, is_of_patterns=key == "never_patterns")
            case dict():
                raise BadInput(f'a table in `{key}` names a list, as {{ file = "names.txt" }}')
            case _:
                entries.append(item)
    return entries
