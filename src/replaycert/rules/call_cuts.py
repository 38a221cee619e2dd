"""The gates on cuts, for the arguments of each call as for any JSON."""

from replaycert.rules.call_reader import CallReader
from replaycert.rules.cuts import Cuts, Fork, can_cut
from replaycert.rules.refusal import Refusal
from replaycert.rules.rule import Rule


class CallCuts:
    """Judges the forks of one reply, in the order of their places."""

    def __init__(self, rule: Rule, reader: CallReader) -> None:
        self._reader = reader
        self._of_the_form = Cuts(rule) if can_cut(rule) else None
        self._by_place: dict[tuple[int, int], Cuts] = {}

    def at(self, fork: Fork) -> Refusal | None:
        reader = self._reader
        if reader.opening(fork.before + fork.said) is None:
            return self._of_the_form.at(fork) if self._of_the_form else None
        found = reader.open_json(fork.before)
        if found is None:
            return None
        span, before = found
        if span.arguments and reader.is_text(span.name, span.arguments[-1].key):
            return None  # it is free, or one of those listed
        place = span.start, len(span.arguments)
        if place not in self._by_place:
            self._by_place[place] = Cuts(Rule(json_schema=reader.schema_of(span.name)))
        return self._by_place[place].at(fork._replace(before=before))


def cuts_of(rule: Rule, reader: CallReader | None = None) -> Cuts | CallCuts:
    return CallCuts(rule, reader or CallReader(rule)) if rule.calls else Cuts(rule)
