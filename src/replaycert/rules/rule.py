"""A rule: what a whole reply must be. The model chooses the reply."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from replaycert.errors import BadInput
from replaycert.rules.banned_forms import (
    Conflict,
    conflict_in_choices,
    conflict_in_regex,
    conflict_in_schema,
)
from replaycert.rules.banned_text import LISTS_KEPT, BanList, BanMatch, automaton_of, ban_list
from replaycert.rules.calls import Calls
from replaycert.rules.pattern import check_work, compile_pattern
from replaycert.rules.presets import PRESETS
from replaycert.rules.schema import check_schema
from replaycert.rules.schema_drafts import plain
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Limit
from replaycert.wire.v2 import MAX_RULE_STRINGS, MAX_STOPS, JsonObject
from replaycert.wire.v3 import MAX_BANS, MAX_PATTERNS, MAX_REPLY_TOKENS

USUAL_MAX_TOKENS = 256
USUAL_MAX_PUSH = 3.0
MAX_CHOICE_CHARACTERS = 100_000
MAX_BANNED_CHARACTERS = 200
MAX_BANNED_BYTES = 2_000_000
"""Of all bans, in UTF-8."""
MAX_PATTERN_CHARACTERS = 10_000
FORMS = "one_of", "regex", "json_schema"

Strings = Annotated[Sequence[str], Meta(max_length=MAX_RULE_STRINGS)]
Bans = Annotated[Sequence[str], Meta(max_length=MAX_BANS)]


class Rule(Record, frozen=True, kw_only=True):
    """At most one of `one_of`, `regex` and `json_schema`. Bans may join it, or stand alone."""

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
    calls: Calls | None = None
    """Tools that the reply may call: after any text, or in place of its `json_schema`."""
    never_patterns: Annotated[Sequence[str], Meta(max_length=MAX_PATTERNS)] = ()
    """Banned regexes, or the presets `email`, `phone`, `card`, `iban` and `url`."""
    allow: Strings = ()
    """These may stand, though a ban matches inside them."""

    @property
    def has_bans(self) -> bool:
        return bool(self.never or self.never_words or self.never_patterns)

    @property
    def most_push(self) -> float:
        return USUAL_MAX_PUSH if self.max_push is None else self.max_push

    @property
    def form(self) -> str | None:
        """None where bans or `any_text` stand alone."""
        return next((name for name in FORMS if getattr(self, name) is not None), None)

    def longest_reply(self, joiner: str) -> int:
        """In tokens. Each has a byte at least, so `one_of` may need far fewer than `max_tokens`."""
        if self.one_of is None:
            return self.max_tokens
        longest = max(len((joiner + each).encode()) for each in self.one_of)
        return min(longest + 1, self.max_tokens)

    @property
    def choices(self) -> list[str]:
        """The strings of `one_of` that `stop` leaves. A ban changes no choice among them."""
        listed = dict.fromkeys(self.one_of or ())
        return [each for each in listed if not self.has_stop(each)]

    def has_stop(self, text: str) -> bool:
        return any(each in text for each in self.stop)

    def banned_in(self, text: str, before: str = "") -> str | None:
        """A ban that the text holds, or that it completes after the caller's text."""
        return self.bans.found_in(text, before)

    def matches_in(self, text: str, before: str = "") -> list[BanMatch]:
        """Every ban's matches in the text, in order, but for those that `allow` lets stand."""
        return self.bans.matches_in(text, before)

    def key_of(self, ban: str) -> str:
        if ban in self.never_patterns:
            return "never_patterns"
        return "never" if ban in self.never else "never_words"

    def allowed_by(self, string: str) -> bool:
        """Whether another rule's `allow` may hold this string, and open none of these bans."""
        return string in self.allow or not replace(self, allow=()).banned_in(string)

    @property
    def bans(self) -> BanList:
        """Finding it hashes every string, so keep it if there are many texts to judge."""
        return ban_list(
            *map(tuple, (self.never, self.never_words, self.never_patterns, self.allow))
        )

    def check(self) -> None:
        """Refuse what is invalid or too large, and what plainly no reply could keep."""
        self.check_limits()
        if self.calls and self.calls.required and len(self.calls.tools) == 1:
            [(name, schema)] = self.calls.tools.items()  # so it is sure to be called
            try:
                replace(self, calls=None, one_of=[name], stop=()).check()
                replace(self, calls=None, json_schema=schema).check()
            except BadInput as error:
                raise BadInput(f"the tool {name!r} cannot be called: {error}") from error
        conflict = self._conflict() if self.has_bans else None
        if conflict:
            ban, clause = conflict
            raise BadInput(
                f"no reply can keep this rule: `{self.key_of(ban)}` bans {ban!r}, and {clause}"
            )

    def check_limits(self) -> None:
        """Refuse what is invalid or too large. Any other rule is quick to judge a text by."""
        forms = [name for name in FORMS if getattr(self, name) is not None]
        if len(forms) > 1:
            raise BadInput(f"a rule has one form, and this has {' and '.join(forms)}")
        if not (forms or self.has_bans or self.any_text or self.calls):
            raise BadInput(
                "a rule needs `one_of`, `regex`, `json_schema`, `never`, `never_words` "
                "or `never_patterns`"
            )
        if self.any_text and (forms or self.has_bans or self.calls):
            raise BadInput("`any_text` asks for nothing, so it goes with no form and no ban")
        if self.calls:
            self.calls.check()
            if forms and (self.calls.required or forms != ["json_schema"]):
                raise BadInput(f"`{forms[0]}` leaves no room for the rule's `calls`")
        _check_bans(tuple(self.never), tuple(self.never_words))
        _check_patterns(tuple(self.never_patterns), tuple(self.allow))
        _check_strings("stop", self.stop)
        _check_no_backspace(self.regex or "")
        if self.one_of is not None:
            self._check_choices(self.one_of)
        if self.regex is not None:
            if not 0 < len(self.regex) <= MAX_PATTERN_CHARACTERS:
                raise BadInput(f"a regex has 1 to {MAX_PATTERN_CHARACTERS:,} characters")
            compile_pattern(self.regex)
        if self.json_schema is not None:
            check_schema(self.json_schema)

    def _check_choices(self, one_of: Sequence[str]) -> None:
        if not one_of or not all(each.strip() for each in one_of):
            raise BadInput("`one_of` needs at least one string, and none may be blank")
        if sum(map(len, one_of)) > MAX_CHOICE_CHARACTERS:
            raise BadInput(f"`one_of` may hold {MAX_CHOICE_CHARACTERS:,} characters in all")
        if not self.choices:
            raise BadInput("no reply can keep this rule: `stop` bans every string of `one_of`")

    def _conflict(self) -> Conflict | None:
        if self.one_of is not None:
            return conflict_in_choices(self.choices, self.banned_in)
        if self.regex is not None:
            if self.allow:  # what the regex leaves open could make an allowed string of a ban
                return None
            return conflict_in_regex(self.regex, replace(self, never_patterns=()).banned_in)
        if self.json_schema is not None:
            return conflict_in_schema(plain(self.json_schema), self.banned_in)
        return None


@lru_cache(maxsize=LISTS_KEPT)
def _check_bans(never: tuple[str, ...], never_words: tuple[str, ...]) -> None:
    if len(never) + len(never_words) > MAX_BANS:
        raise BadInput(f"`never` and `never_words` may hold {MAX_BANS:,} strings in all")
    _check_strings("never", never)
    _check_strings("never_words", never_words)
    joined = "".join(never + never_words)
    _check_no_backspace(joined)
    try:
        size = len(joined.encode())
    except UnicodeEncodeError as error:
        raise BadInput("a ban holds text that is not valid UTF-8") from error
    if size > MAX_BANNED_BYTES:
        raise BadInput(f"`never` and `never_words` may hold {MAX_BANNED_BYTES:,} bytes in all")


@lru_cache(maxsize=LISTS_KEPT)
def _check_patterns(patterns: tuple[str, ...], allow: tuple[str, ...]) -> None:
    if len(allow) > MAX_RULE_STRINGS:
        raise BadInput(f"`allow` may hold {MAX_RULE_STRINGS:,} strings")
    _check_strings("allow", allow)
    if len(patterns) > MAX_PATTERNS or sum(map(len, patterns)) > MAX_PATTERN_CHARACTERS:
        raise BadInput(
            f"`never_patterns` may hold {MAX_PATTERNS} patterns, "
            f"of {MAX_PATTERN_CHARACTERS:,} characters in all"
        )
    if re.search("[\ud800-\udfff]", "".join(patterns + allow)):
        raise BadInput("`never_patterns` or `allow` holds text that is not valid UTF-8")
    regexes = [each for each in patterns if each not in PRESETS]
    _check_no_backspace("".join(regexes))
    check_work([f"(?i){each}" for each in regexes], "`never_patterns`")
    for regex in regexes:
        if re.fullmatch("[A-Za-z_ -]+", regex):
            raise BadInput(
                f"`never_patterns` has no preset {regex[:40]!r}. Its presets are "
                f"{', '.join(PRESETS)}, and a plain string goes into `never`"
            )
        try:
            automaton_of(regex)
        except BadInput as error:
            raise BadInput(f"`never_patterns` cannot hold {regex[:100]!r}: {error}") from error


def _check_strings(key: str, strings: Sequence[str]) -> None:
    if not all(0 < len(each) <= MAX_BANNED_CHARACTERS for each in strings):
        raise BadInput(f"each string of `{key}` has 1 to {MAX_BANNED_CHARACTERS} characters")


def _check_no_backspace(text: str) -> None:
    if "\b" in text:
        raise BadInput(
            r"the rule holds a backspace, which is what `\b` means in a quoted string. "
            "A ban is a plain string, and `never_words` bans it as a whole word"
        )
