"""A sequence's logits at a step when that step has no write of its own."""

from collections.abc import Sequence

from replaycert.engine.rows import Floats
from replaycert.engine.token_sequence import TokenSequence
from replaycert.model.masks.matcher import ReplyMatcher

STEPS_KEPT = 16


class LogitsWithoutWrite:
    def __init__(self, sequence: TokenSequence, matcher: ReplyMatcher) -> None:
        self._sequence, self._matcher, self._ids = sequence, matcher, matcher.ids
        self._kept: dict[int, Floats] = {}

    def note(self, step: int, logits: Floats) -> None:
        self._kept.pop(step - STEPS_KEPT, None)
        self._kept[step] = logits

    def rewind(self, steps: int) -> None:
        """Only the first steps stand, with their writes. That fixes the next step's logits too."""
        self._kept = {step: each for step, each in self._kept.items() if step <= steps}

    def has(self, step: int) -> bool:
        return step in self._kept

    def at(self, step: int) -> Floats:
        return self.at_each([step])[0]

    def scores(self, step: int) -> Floats:
        return self._sequence.state.sampler.scores(
            self._matcher, step, self.at(step), is_written=False
        )

    def at_each(self, steps: Sequence[int]) -> list[Floats]:
        """The sequence has run the steps before each. Those that are not kept share a pass."""
        sequence, found = self._sequence, {step: self._kept.get(step) for step in steps}
        missing = [step for step in steps if found[step] is None]
        near = [step for step in missing if sequence.resumable(step) == step]
        results = sequence.state.run(
            *(sequence.row_without_write(self._ids, step) for step in near)
        )
        computed = {step: each.logits[0] for step, each in zip(near, results, strict=True)}
        for step in missing:
            if step not in computed:
                fork = sequence.fork(step)
                earlier = {n: each for n, each in sequence.writes.items() if n < step}
                computed[step] = next(fork.follow(self._ids[:step], earlier)).logits
            self.note(step, computed[step])
        return [computed[step] if kept is None else kept for step, kept in found.items()]
