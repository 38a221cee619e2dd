"""Policy files: TOML with a `name`, an optional `fallback` and a `[rule]` table."""

from pathlib import Path

import msgspec

from replaycert.errors import BadInput
from replaycert.formats.rule_file import MAX_RULE_BYTES, rule_of
from replaycert.formats.toml_file import settings_of
from replaycert.formats.topic_file import read_topics
from replaycert.rules.policy import Policy


def read_policy(path: Path) -> Policy:
    with settings_of(path, "policy", MAX_RULE_BYTES) as settings:
        unknown = [key for key in settings if key not in Policy.__struct_fields__]
        if unknown:
            raise BadInput(
                f"a policy has no key {unknown[0][:40]!r}. "
                "It has a `name`, an optional `fallback`, and its rule's keys under [rule]"
            )
        keys = settings.get("rule")
        if not isinstance(keys, dict):
            raise BadInput("a policy needs a [rule] table")
        if keys.keys() & {"name", "fallback"}:
            raise BadInput("`name` and `fallback` go above the line [rule]")
        try:
            settings["topics"] = read_topics(settings.get("topics", []), path.parent)
            policy = msgspec.convert(settings | {"rule": rule_of(keys)}, Policy)
        except msgspec.ValidationError as error:
            raise BadInput(f"not a policy: {error}") from error
        policy.check()
        return policy
