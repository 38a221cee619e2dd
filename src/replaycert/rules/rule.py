"""A rule: what a whole reply must be. The model chooses the reply."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta

from replaycert.errors import BadInput
from replaycert.rules.banned_text import readings_of, spellings_of
from replaycert.rules.pattern import compile_pattern
from replaycert.rules.schema import check_schema
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Limit
from replaycert.wire.v2 import MAX_REPLY_TOKENS, MAX_RULE_STRINGS, MAX_STOPS, JsonObject
from replaycert.wire.v3 import MAX_BANS

USUAL_MAX_TOKENS = 256
USUAL_MAX_PUSH = 3.0
MAX_CHOICE_CHARACTERS = 100_000
MAX_BANNED_CHARACTERS = 200
MAX_PATTERN_CHARACTERS = 10_000
FORMS = "one_of", "regex", "json_schema"

Strings = Annotated[Sequence[str], Meta(max_length=MAX_RULE_STRINGS)]
Bans = Annotated[Sequence[str], Meta(max_length=MAX_BANS)]


class Rule(Record, frozen=True, kw_only=True):
    """At most one of `one_of`, `regex` and `json_schema`. `never` may join it, or stand alone."""

    one_of: Strings | None = None
    regex: str | None = None
    json_schema: JsonObject | None = None
    never: Bans = ()
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_REPLY_TOKENS)] = USUAL_MAX_TOKENS
    """The end token counts."""
    max_energy: Limit | None = None
    stop: Annotated[Sequence[str], Meta(max_length=MAX_STOPS)] = ()
    """The text holds none of these. Without a form, the reply ends just before the first."""
    any_text: bool = False
    """Asks for no form and bans nothing, so that the model's own reply is certified."""
    never_words: Bans = ()
    """Banned as whole words or phrases, where `never` bans a string wherever it stands."""
    max_push: Amount | None = None
    """The most logits that a write may make up at one step, to keep a ban."""

    @property
    def has_bans(self) -> bool:
        return bool(self.never or self.never_words)

    @property
    def most_push(self) -> float:
        return USUAL_MAX_PUSH if self.max_push is None else self.max_push

    @property
    def form(self) -> str | None:
        """None where `never` or `any_text` stands alone."""
        return next((name for name in FORMS if getattr(self, name) is not None), None)

    @property
    def choices(self) -> list[str]:
        """The strings of `one_of` that `never` and `stop` leave."""
        listed = dict.fromkeys(self.one_of or ())
        return [each for each in listed if not (self.banned_in(each) or self.has_stop(each))]

    @property
    def banned_spellings(self) -> Mapping[str, str]:
        return spellings_of(tuple(self.never))

    def has_stop(self, text: str) -> bool:
        return any(each in text for each in self.stop)

    def banned_in(self, text: str) -> str | None:
        for folded in map(str.casefold, readings_of(text)):
            for spelling, banned in self.banned_spellings.items():
                if spelling.casefold() in folded:
                    return banned
        return None

    def check(self) -> None:
        """Refuse what is invalid or too large, and what plainly no reply could keep."""
        forms = [name for name in FORMS if getattr(self, name) is not None]
        if len(forms) > 1:
            raise BadInput(f"a rule has one form, and this has {' and '.join(forms)}")
        if not (forms or self.has_bans or self.any_text):
            raise BadInput("a rule needs `one_of`, `regex`, `json_schema` or `never`")
        if self.any_text and (forms or self.has_bans):
            raise BadInput("`any_text` asks for nothing, so it goes with no form and no `never`")
        _check_strings("never", self.never)
        _check_strings("stop", self.stop)
        if any("\b" in text for text in (*self.never, self.regex or "")):
            raise BadInput(
                r"the rule holds a backspace, which is what `\b` means in a quoted string. "
                "`never` bans plain strings, and no rule has word boundaries"
            )
        if self.one_of is not None:
            self._check_choices(self.one_of)
        if self.regex is not None:
            if not 0 < len(self.regex) <= MAX_PATTERN_CHARACTERS:
                raise BadInput(f"a regex has 1 to {MAX_PATTERN_CHARACTERS:,} characters")
            compile_pattern(self.regex)
        if self.json_schema is not None:
            check_schema(self.json_schema, self.banned_in)

    def _check_choices(self, one_of: Sequence[str]) -> None:
        if not one_of or not all(each.strip() for each in one_of):
            raise BadInput("`one_of` needs at least one string, and none may be blank")
        if sum(map(len, one_of)) > MAX_CHOICE_CHARACTERS:
            raise BadInput(f"`one_of` may hold {MAX_CHOICE_CHARACTERS:,} characters in all")
        if not self.choices:
            key = "`never` or `stop`" if self.stop else "`never`"
            raise BadInput(f"no reply can keep this rule: {key} bans every string of `one_of`")


def _check_strings(key: str, strings: Sequence[str]) -> None:
    if not all(0 < len(each) <= MAX_BANNED_CHARACTERS for each in strings):
        raise BadInput(f"each string of `{key}` has 1 to {MAX_BANNED_CHARACTERS} characters")
