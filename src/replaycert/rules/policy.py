"""A policy: a rule that outlasts any one request. A request may tighten it, and never loosen it."""

from msgspec.structs import replace

from replaycert.errors import BadInput
from replaycert.rules.rule import FORMS, Rule
from replaycert.rules.topic import Topic
from replaycert.rules.validator import breach
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import Record, encode
from replaycert.wire.v1 import Name
from replaycert.wire.v3 import MAX_TOPICS

MAX_FALLBACK_CHARACTERS = 10_000
MAX_SYSTEM_CHARACTERS = 100_000
BLANK_LINE, DIVIDER = "\n\n", "\n\n---\n\n"
LISTS = "never", "never_words", "never_patterns", "stop"


class Policy(Record, frozen=True, kw_only=True):
    name: Name
    fallback: str | None = None
    """What the chat route says after an abstention. It is the operator's text, not the model's."""
    rule: Rule
    system: str | None = None
    """A system prompt that goes before the caller's."""
    append: str | None = None
    """The operator's text, which follows each reply but a form or a call."""
    topics: tuple[Topic, ...] = ()
    """A request that one of them flags is not answered by the model."""

    def check(self) -> None:
        self.rule.check()
        if self.rule.calls:
            raise BadInput("a policy has no `calls`, since the tools are each request's own")
        names = [topic.name for topic in self.topics]
        if len(names) > MAX_TOPICS:
            raise BadInput(f"a policy may have {MAX_TOPICS} topics at most")
        for topic in self.topics:
            if names.count(topic.name) > 1:
                raise BadInput(f"two topics are named {topic.name!r}. Give one a `name`")
        for fallback in (self.fallback, *(topic.fallback for topic in self.topics)):
            if fallback is not None:
                self._check_own_text("fallback", fallback)
        if self.system is not None:
            _check_length("`system`", self.system, MAX_SYSTEM_CHARACTERS)
        if self.append is not None:
            self._check_own_text("text of `append`", _parted(self.append))
        if self.append and self.rule.form:
            raise BadInput(f"nothing follows a form, so `append` cannot go with `{self.rule.form}`")

    def _check_own_text(self, what: str, text: str) -> None:
        """The operator's text reaches the same reader as the model's, so it keeps the bans."""
        _check_length(f"a {what}", text, MAX_FALLBACK_CHARACTERS)
        banned = self.rule.banned_in(text)
        if banned:
            key = self.rule.key_of(banned)
            held = f"a match of {banned!r}" if key == "never_patterns" else repr(banned)
            raise BadInput(f"the {what} holds {held}, which the policy's `{key}` bans")

    def fallback_under(self, rule: Rule, topic: str | None) -> str | None:
        """It is not given to a request that banned a string of it."""
        fallback = self.fallback_for(topic)
        return fallback if fallback and not rule.banned_in(fallback) else None

    def appended_to(self, text: str) -> str | None:
        """`append` with what parts it from this text, so that the two complete no ban."""
        if self.append is None:
            return None
        if not text:
            return self.append.lstrip()
        usual = _parted(self.append)
        return DIVIDER + self.append.lstrip() if self.rule.banned_in(usual, text) else usual

    def without_appended(self, text: str) -> str:
        """An earlier reply as the model gave it."""
        added = (self.append or "").strip()
        if not added or not text.rstrip().endswith(added):
            return text
        said = text.rstrip().removesuffix(added)
        if said and not said[-1].isspace():
            return text
        return said.removesuffix(DIVIDER).rstrip()

    def fallback_for(self, topic: str | None) -> str | None:
        """After an abstention: the named topic's own, or else the policy's."""
        own = next((each.fallback for each in self.topics if each.name == topic), None)
        return own or self.fallback

    def tightened_by(self, asked: Rule) -> Rule:
        """The rule that a reply keeps if it keeps both."""
        own = self.rule
        if own.form and (asked.form or asked.calls):
            raise BadInput(
                f"the policy {self.name!r} sets the form of every reply, by `{own.form}`, "
                "so a request cannot give its own"
            )
        forms = {name: getattr(own if own.form else asked, name) for name in FORMS}
        energies = [each for each in (own.max_energy, asked.max_energy) if each is not None]
        both = Rule(
            **forms,
            calls=asked.calls,
            never=tuple(dict.fromkeys([*own.never, *asked.never])),
            never_words=tuple(dict.fromkeys([*own.never_words, *asked.never_words])),
            never_patterns=tuple(dict.fromkeys([*own.never_patterns, *asked.never_patterns])),
            allow=tuple(
                each
                for each in dict.fromkeys([*own.allow, *asked.allow])
                if own.allowed_by(each) and asked.allowed_by(each)
            ),
            max_push=own.max_push if asked.max_push is None else min(own.most_push, asked.max_push),
            stop=tuple(dict.fromkeys([*own.stop, *asked.stop])),
            max_tokens=min(own.max_tokens, asked.max_tokens),
            max_energy=min(energies, default=None),
        )
        return replace(both, any_text=not (both.form or both.has_bans or both.calls))

    def is_kept_under(self, rule: Rule) -> bool:
        """Whether every reply that keeps this rule keeps the policy's."""
        own = self.rule
        if own.form and rule.calls:
            return False
        if own.form and encode(getattr(rule, own.form)) != encode(getattr(own, own.form)):
            return False
        if own.max_energy is not None and (
            rule.max_energy is None or rule.max_energy > own.max_energy
        ):
            return False
        if any(not set(getattr(own, key)) <= set(getattr(rule, key)) for key in LISTS):
            return False
        if not all(map(own.allowed_by, rule.allow)):
            return False
        return rule.max_tokens <= own.max_tokens and rule.most_push <= own.most_push

    def breach_by_target(
        self, text: str, tokens: int, most_energy: float, before: str = "", version: int = LATEST
    ) -> str | None:
        """The key of the rule that a fixed answer breaks, or could break, if any."""
        own = self.rule
        key = breach(own, text, before, version)
        if key:
            return key
        if tokens >= own.max_tokens:
            return "max_tokens"
        if own.max_energy is not None and most_energy > own.max_energy:
            return "max_energy"
        return None


def _parted(text: str) -> str:
    return text if text[:1].isspace() else BLANK_LINE + text


def _check_length(what: str, text: str, most: int) -> None:
    if not text.strip() or len(text) > most:
        raise BadInput(f"{what} is text of 1 to {most:,} characters")
