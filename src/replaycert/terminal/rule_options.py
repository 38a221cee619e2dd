"""The options that make a rule, for one prompt or for every prompt of a file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options

if TYPE_CHECKING:
    from replaycert.rules.rule import Rule

RULE_FLAGS = "--one-of, --regex, --json-schema, --rule, --never, --never-word or --never-pattern"


def _only_one(_: click.Context, option: click.Parameter, given: tuple[object, ...]) -> object:
    """Click would keep the last, and a reply would be certified without the others."""
    if len(given) > 1:
        raise click.UsageError(f"A rule has one form: give {option.opts[0]} once.")
    return given[0] if given else None


_form = partial(click.option, multiple=True, callback=_only_one)
rule_options = options.together(
    click.option(
        "--one-of", metavar="TEXT", multiple=True, help="A whole reply. Give one flag for each."
    ),
    _form("--regex", metavar="PATTERN", help="The whole reply must match this."),
    _form("--json-schema", type=options.FILE, help="The reply must be JSON of this schema."),
    _form("--rule", "rule_file", type=options.FILE, help="A rule, in JSON or TOML."),
    click.option(
        "--never",
        metavar="TEXT",
        multiple=True,
        help="The reply must not hold this, in any letter case. Give one flag for each.",
    ),
    click.option(
        "--never-word",
        "never_words",
        metavar="WORD",
        multiple=True,
        help="Likewise, but only as a whole word or phrase.",
    ),
    click.option(
        "--never-pattern",
        "never_patterns",
        metavar="PATTERN",
        multiple=True,
        help="Likewise, for a regex or a preset: email, phone, card, iban or url.",
    ),
    click.option(
        "--allow",
        metavar="TEXT",
        multiple=True,
        help="This may stand, though a ban matches inside it.",
    ),
    click.option(
        "--max-tokens",
        type=int,
        metavar="N",
        help="Under a rule, the reply must end within this many tokens.  [default: 256]",
    ),
    click.option(
        "--max-energy",
        type=float,
        metavar="E",
        help="Under a rule, abstain if the action needs more energy than this.",
    ),
    click.option(
        "--max-push",
        type=float,
        metavar="P",
        help="Abstain if keeping a ban takes a token so many logits below the model's own.  "
        "[default: 3]",
    ),
)


@dataclass(frozen=True)
class RuleOptions:
    one_of: tuple[str, ...]
    regex: str | None
    json_schema: Path | None
    rule_file: Path | None
    never: tuple[str, ...]
    never_words: tuple[str, ...]
    never_patterns: tuple[str, ...]
    allow: tuple[str, ...]
    max_tokens: int | None
    max_energy: float | None
    max_push: float | None

    def rule(self) -> "Rule | None":
        """The checked rule, if any. Bans add to a file's, and the limits replace a file's."""
        from msgspec.structs import asdict

        from replaycert.formats.rule_file import read_rule, read_schema, rule_of

        forms = self._forms()
        if len(forms) > 1:
            raise click.UsageError(f"A rule has one form: give {forms[0]} or {forms[1]}, not both.")
        limits = {
            "max_tokens": self.max_tokens,
            "max_energy": self.max_energy,
            "max_push": self.max_push,
        }
        limits = {key: value for key, value in limits.items() if value is not None}
        if not (forms or self.never or self.never_words or self.never_patterns):
            if self.allow:
                raise click.UsageError("--allow goes with a ban.")
            if limits:
                raise click.UsageError(
                    f"--max-tokens, --max-energy and --max-push go with {RULE_FLAGS}."
                )
            return None
        if self.rule_file:
            keys = asdict(read_rule(self.rule_file))
        else:
            schema = read_schema(self.json_schema) if self.json_schema else None
            keys = {"one_of": self.one_of or None, "regex": self.regex, "json_schema": schema}
        for key in ("never", "never_words", "never_patterns", "allow"):
            keys[key] = (*keys.get(key, ()), *getattr(self, key))
        rule = rule_of(keys | limits)
        rule.check()
        return rule

    def _forms(self) -> list[str]:
        given = {
            "--one-of": self.one_of or None,
            "--regex": self.regex,
            "--json-schema": self.json_schema,
            "--rule": self.rule_file,
        }
        return [flag for flag, value in given.items() if value is not None]
