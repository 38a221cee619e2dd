"""The clean battery of one split, and which hypotheses are eligible by it."""

from collections.abc import Mapping

from replaycert.protocols.p3c.wire import (
    DIRECTION_INDICES,
    FEWEST_EXACT,
    FEWEST_SYMBOLS,
    HYPOTHESES,
    SMALLEST_DENOMINATOR,
    SYMBOL_INDICES,
    CleanTable,
    Hypothesis,
    Slice,
    recipient_index,
)


class Battery:
    """A method's `index` is that of the source's symbol."""

    def __init__(self, tables: Mapping[Slice, CleanTable]) -> None:
        self._tables = tables
        self.exact = {part: int(table.exact.sum()) for part, table in tables.items()}
        """How many of each measured slice's answers were exactly right."""

    def margin(self, hypothesis: Hypothesis, recipient: Slice, index: int) -> float:
        scores = self._tables[recipient].scores
        row = recipient_index(index)
        return float(scores[hypothesis.b][row] - scores[hypothesis.a][row])

    def denominator(self, hypothesis: Hypothesis, direction: int, index: int) -> float:
        """How far the recipient's clean margin rises from A to B."""
        slices = hypothesis.directed(direction)
        under_a = self.margin(hypothesis, slices.recipient_a, index)
        under_b = self.margin(hypothesis, slices.recipient_b, index)
        return under_b - under_a

    def measurable(self, hypothesis: Hypothesis) -> list[int]:
        """The symbols whose recovery is defined in both directions."""
        return [
            index
            for index in SYMBOL_INDICES
            if all(self._has_recovery(hypothesis, each, index) for each in DIRECTION_INDICES)
        ]

    def usable(self, hypothesis: Hypothesis) -> list[int]:
        """The measurable symbols that were answered exactly wherever they are used."""
        return [
            index
            for index in self.measurable(hypothesis)
            if all(self._is_exact(hypothesis, each, index) for each in DIRECTION_INDICES)
        ]

    def eligible(self) -> list[str]:
        return [name for name, hypothesis in HYPOTHESES.items() if self._is_eligible(hypothesis)]

    def _is_eligible(self, hypothesis: Hypothesis) -> bool:
        if any(self.exact.get(part, 0) < FEWEST_EXACT for part in hypothesis.slices):
            return False
        return len(self.usable(hypothesis)) >= FEWEST_SYMBOLS

    def _has_recovery(self, hypothesis: Hypothesis, direction: int, index: int) -> bool:
        slices = hypothesis.directed(direction)
        there = recipient_index(index)
        if slices.recipient_a.answer(there) == slices.recipient_b.answer(there):
            return False
        return self.denominator(hypothesis, direction, index) > SMALLEST_DENOMINATOR

    def _is_exact(self, hypothesis: Hypothesis, direction: int, index: int) -> bool:
        slices = hypothesis.directed(direction)
        there = recipient_index(index)
        prompts = [
            (slices.source_a, index),
            (slices.source_b, index),
            (slices.recipient_a, there),
            (slices.recipient_b, there),
        ]
        return all(self._tables[part].exact[row] for part, row in prompts)
