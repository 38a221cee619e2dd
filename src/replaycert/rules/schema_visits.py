"""How many subschemas a validator holds each value of a reply against, counted before it does.

A recursive schema may multiply its alternatives at each level, so the cost depends on the reply.
The counts may be too high but never too low.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from replaycert.rules.schema import MAX_VISITS, on_the_same_value, subschemas, under
from replaycert.wire.v2 import JsonObject

MAX_REPLY_VISITS = 1_000_000
READS_IT_ALL: JsonObject = {"uniqueItems": True}
"""Stands for that keyword in each value that it compares, however deep."""

Visits = Counter[int]
"""For one value, the `id` of each subschema and how often it is applied."""
PathStep = str | int


def is_quick_to_judge(schema: JsonObject, value: Any, most: int | None) -> bool:
    """The schema is plain and checked. `most` limits the visits to all values together."""
    total = 0
    for count in _VisitCounts(schema).of_each(value):
        total += count
        if count > MAX_VISITS or (most is not None and total > most):
            return False
    return True


class _VisitCounts:
    def __init__(self, schema: JsonObject) -> None:
        self._schema = schema
        self._parts = {id(part): part for part in (*subschemas(schema), READS_IT_ALL)}
        self._same = {key: on_the_same_value(part, schema) for key, part in self._parts.items()}

    def of_each(self, whole: Any) -> Iterator[int]:
        visits, count = self._spread([(self._schema, 1)])
        yield count
        waiting = [(whole, visits)]
        while waiting:
            value, visits = waiting.pop()
            if not (visits and isinstance(value, dict | list)):
                continue
            for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                inner, count = self._spread(list(self._inside(visits, step)))
                yield max(count, len(visits))  # each of those looks for the step
                waiting.append((item, inner))

    def _inside(self, visits: Visits, step: PathStep) -> Iterator[tuple[JsonObject, int]]:
        for key, times in visits.items():
            for each in _applied_at(self._parts[key], step):
                yield each, times

    def _spread(self, waiting: list[tuple[JsonObject, int]]) -> tuple[Visits, int]:
        """With all that those apply to the same value. It stops once that is too many."""
        visits: Visits = Counter()
        count = 0
        while waiting and count <= MAX_VISITS:
            part, times = waiting.pop()
            visits[id(part)] += times
            count += times
            waiting += [(each, times) for each in self._same[id(part)]]
        return visits, count


def _applied_at(part: JsonObject, step: PathStep) -> list[JsonObject]:
    if isinstance(step, str):
        own = part.get("properties", {}).get(step, part.get("additionalProperties"))
        found = [own, *under(part, "patternProperties", "propertyNames")]
    else:
        first, others = part.get("prefixItems", ()), part.get("items")
        if isinstance(others, list):
            first, others = others, part.get("additionalItems")
        found = [first[step] if step < len(first) else others, part.get("contains")]
    if part.get("uniqueItems"):
        found.append(READS_IT_ALL)
    return [each for each in found if isinstance(each, dict)]
