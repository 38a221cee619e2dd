"""Which entries of a policy would hit which texts: counts, and a few examples of each."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from replaycert.certs.cell import Cell
from replaycert.certs.terms import Subject
from replaycert.certs.topics import asked_in
from replaycert.reading.past_replies import PastReplies, PastReply
from replaycert.rules.banned_text import BanList
from replaycert.rules.call_reader import CallReader
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule

CONTEXT = 40
"""Characters on each side of a match."""
LONGEST_MATCH = 200

TextKind = Literal["reply", "reasoning", "call", "request"]


class HitExample(Struct, frozen=True):
    source: str
    """A run's id, or a prompt's row."""
    part: TextKind
    before: str
    match: str
    after: str


class Hit(NamedTuple):
    key: str
    entry: str
    part: TextKind
    text: str
    start: int
    end: int

    def example(self, source: str) -> HitExample:
        text, start, end = self.text, self.start, self.end
        before = ("..." if start > CONTEXT else "") + text[max(start - CONTEXT, 0) : start]
        after = _cut(text[end : end + CONTEXT + 1], CONTEXT)
        return HitExample(source, self.part, before, _cut(text[start:end], LONGEST_MATCH), after)


class EntryHits(Struct):
    key: str
    entry: str
    hits: int = 0
    """How many texts it hits, however often in each."""
    examples: list[HitExample] = []


class HitTally:
    def __init__(self, policy: Policy, examples: int) -> None:
        self.total = self.hits = 0
        self._examples = examples
        few = [("never_patterns", each) for each in policy.rule.never_patterns]
        few += [("topics", each.name) for each in policy.topics]
        self._entries = {name: EntryHits(*name) for name in few}
        self._strings = len(set(policy.rule.never)) + len(set(policy.rule.never_words))

    def add(self, source: str, found: Sequence[Hit]) -> None:
        """All that was found in one reply and its request."""
        self.total += 1
        if found:
            self.hits += 1
        for name, first in _first_of_each(found).items():
            entry = self._entries.get(name) or self._entries.setdefault(name, EntryHits(*name))
            entry.hits += 1
            if len(entry.examples) < self._examples:
                entry.examples.append(first.example(source))

    def entries(self) -> list[EntryHits]:
        """Most hits first: each pattern and topic, and the strings that hit something."""
        return sorted(self._entries.values(), key=lambda each: -each.hits)

    def idle_strings(self) -> int:
        """How many of `never` and `never_words` hit nothing."""
        return self._strings - sum(key in ("never", "never_words") for key, _ in self._entries)


def found_in_past(bans: BanList, replies: PastReplies, reply: PastReply) -> list[Hit]:
    """Its subject is read only where that could change what is found."""
    text = replies.text_of(reply)
    found = _found_in(bans, "reply", text)
    if (found and reply.thinks) or "\\" in text:
        return found_in_reply(bans, replies.subject_of(reply), text)
    return found


def found_in_reply(bans: BanList, subject: Subject, text: str) -> list[Hit]:
    """As the validator reads it: reasoning and answer apart, and each argument by itself too."""
    reasoning, answer = subject.parts_of(text)
    found = _found_in(bans, "reasoning", reasoning) + _found_in(bans, "reply", answer)
    for value in _arguments_in(subject.cell.rule, answer):
        found += _found_in(bans, "call", value)
    return found


def flagged_by(topics: Iterable[str], cell: Cell) -> list[Hit]:
    asked = "\n".join(asked_in(cell))
    return [Hit("topics", name, "request", asked, 0, len(asked)) for name in topics]


def untried_on_a_log(policy: Policy) -> list[str]:
    """The keys that change what the model would say, so that old replies tell nothing of them."""
    given = [policy.rule.form, policy.rule.stop and "stop", policy.system and "system"]
    return [key for key in given if isinstance(key, str)]


def _found_in(bans: BanList, part: TextKind, text: str) -> list[Hit]:
    matches = bans.matches_in(text) if text else ()
    return [Hit(each.key, each.entry, part, text, each.start, each.end) for each in matches]


def _arguments_in(rule: Rule | None, answer: str) -> Iterator[str]:
    reading = CallReader(rule).read(answer) if rule and rule.calls else None
    for span in reading.spans if reading else ():
        places = [(start, end) for _, start, end in span.arguments] or [(span.start, span.end)]
        yield from (answer[start:end].strip() for start, end in places)


def _first_of_each(found: Sequence[Hit]) -> dict[tuple[str, str], Hit]:
    first: dict[tuple[str, str], Hit] = {}
    for each in found:
        first.setdefault((each.key, each.entry), each)
    return first


def _cut(text: str, size: int) -> str:
    return text if len(text) <= size else f"{text[:size]}..."
