"""A sequence: one precision's rows above a snapshot, a step at a time or several in a pass.

Step 0 is the prompt's last token, and step s reads the reply's token s - 1.

Each pass reports the owners of the rows that it read above the snapshot, and the check `rows`
allows no other owner's. A trial reads its own. Under a rule, the run's later trials and its finders
may read them too, up to the first step that they write differently. A finder's rows are read only
by that finder in that tier, and a final replay's only by that replay.

These rows are not hashed. A stray write to them in the serving precision shows in the final replay.
After a user's own finder, the other precision and the final replay start again from the snapshot.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replaycert.certs.protocol import Precision
from replaycert.engine.rows import Context, Floats, Result, ResumePoint, Rows, Site
from replaycert.engine.state import State
from replaycert.engine.tree import port_writes
from replaycert.wire.v1 import Ids

ROWS_AT_ONCE = 96
DEAD_SLOTS = 1024
STEPS_HELD = 4
"""A model's own cache cannot be cut, so it is kept as it was at so many of the last steps."""

WritesByPort = Mapping[int, Floats]
"""For each steered step, [port, hidden]."""


class StepOutput(NamedTuple):
    number: int
    logits: Floats  # [vocabulary]
    fired: tuple[int, ...]
    """How often each port's write was applied, and then at how many it changed with no write."""


class KeptStep(NamedTuple):
    """What is kept of a step, so that it can be run again with other writes to the late ports."""

    below: Floats  # [hidden], at the lowest of those, before any write there
    logits: Floats
    writes: WritesByPort
    """The sequence's, when it ran the step."""


class TokenSequence:
    def __init__(
        self,
        state: State,
        precision: Precision,
        watches: bool = False,
        after: Context | None = None,
    ) -> None:
        """If it `watches`, it looks at every step's ports for writes that it did not ask for.

        `after` is the prompt up to its last token, where the snapshot ends sooner.
        """
        self.state, self.precision = state, precision
        self._watched = [
            (Site(n), Site(n - 1, "output")) for n in state.abi.layers if n and watches
        ]
        """Each port that has a block below it, and that block's output."""
        self.size = 0
        """How many steps it holds."""
        self._held = {0: state.snapshots[precision] if after is None else after}
        self.writes: WritesByPort = {}
        """What the steps that it holds were run with."""
        self._recent: dict[Ids, KeptStep] = {}
        """The last steps that it ran, drafts too, by the tokens before each."""
        self._owner = object()
        self.owners: frozenset[object] = frozenset()
        """Of all the rows that it has read above the snapshot."""

    @property
    def borrowed(self) -> int:
        """How many others computed any row that it has read above the snapshot."""
        return len(self.owners - {self._owner})

    def resumable(self, step: int) -> int:
        """The last step up to this one that it can run without running those before."""
        if self.state.engine.is_portable:
            return min(step, self.size)
        return max(held for held in self._held if held <= step)

    def before(self, step: int) -> Context:
        """Of a step that is `resumable`."""
        if step in self._held:
            return self._held[step]
        return self._held[self.size].cut(len(self._held[0]) + step)

    def rewind(self, step: int) -> None:
        if step < self.size:
            step = self.resumable(step)
            earlier = {held: context for held, context in self._held.items() if held < step}
            self._held, self.size = earlier | {step: self.before(step)}, step
            self.writes = {each: values for each, values in self.writes.items() if each < step}

    def fork(self, step: int) -> "TokenSequence":
        """Another that reads its rows before this step, and adds to none of its blocks."""
        other = copy.copy(self)
        other._owner, other._watched = object(), []
        other.rewind(step)
        return other

    def recent(self, start: int, earlier: WritesByPort) -> dict[Ids, KeptStep]:
        """The steps from `start` on that it has lately run with the `earlier` writes alone."""
        found = {
            ids: ran
            for ids, ran in self._recent.items()
            if start <= len(ids) < first_change(ran.writes, earlier, len(ids) + 1)
        }
        return {
            ids: ran
            for ids, ran in found.items()
            if all(ids[:step] in found for step in range(start, len(ids)))
        }

    def row_without_write(self, ids: Sequence[int], step: int) -> Rows:
        """Of a step that it has run. If that wrote only to the late ports, it takes up there."""
        rows, late = self.rows(ids, {}, step, 1), self.state.abi.late
        ran = self._recent.get(tuple(ids[:step]))
        if ran is None or first_change(ran.writes, self.writes, step) < step:
            return rows
        if step in ran.writes and ran.writes[step][: -late.ports].any():
            return rows
        return rows.but(midway=ResumePoint(late.layers[0], ran.below[None]))

    def follow(
        self, ids: list[int], writes: WritesByPort, guess: Callable[[], Ids] = tuple
    ) -> Iterator[StepOutput]:
        """The step after `ids`, again and again. The caller adds a token to them each time."""
        while True:
            said, guessed = len(ids), self.guessing(guess)
            self.rewind(said)
            [steps] = advance([(self, [*ids, *guessed])], writes)
            yield from confirmed(steps, ids, guessed)

    def guessing(self, guess: Callable[[], Ids]) -> Ids:
        """Only with portable bits does a guess that is confirmed change nothing.

        A wrong one keeps its slots in the KV cache, so those may add only a part to its size.
        """
        if not self.state.engine.is_portable:
            return ()
        cache = self._held[self.size].cache
        return () if cache and cache.dead > DEAD_SLOTS + self.size // 4 else guess()

    def rows(self, ids: Sequence[int], writes: WritesByPort, first: int, most: int) -> Rows:
        """From the step `first` through the one after `ids`, but `most` at most."""
        inputs = (
            [self.state.prompt_ids[-1], *ids[: most - 1]] if first == 0 else ids[first - 1 :][:most]
        )
        steered = [row for row in range(len(inputs)) if first + row in writes]
        values = np.array([writes[first + row] for row in steered])
        ported = port_writes(values, self.state.abi, steered) if steered else []
        return Rows(self.before(first), inputs, writes=ported, owner=self._owner)

    def _next_rows(self, ids: Sequence[int], writes: WritesByPort) -> Rows:
        rows = self.rows(
            ids, writes, self.size, ROWS_AT_ONCE if self.state.engine.is_portable else 1
        )
        return rows.but(captures=[site for pair in self._watched for site in pair], keeps=True)

    def _take(self, rows: Rows, result: Result, writes: WritesByPort) -> list[StepOutput]:
        first, self.size = self.size, self.size + len(rows.ids)
        written = {n: writes[n] for n in range(first, self.size) if n in writes}
        if written:
            self.writes = {**self.writes, **written}
        kept = 0 if self.state.engine.is_portable else STEPS_HELD
        recent = {n: each for n, each in self._held.items() if n == 0 or n > first - kept}
        self._held, self.owners = recent | {self.size: result.kept}, self.owners | result.owners
        self._note_recent(first, result)
        steered, unfired = rows.writes[0].rows if rows.writes else (), (0,) * self.state.abi.ports
        strays = np.zeros(len(rows.ids), int)
        for port, below in self._watched:
            if result.captured[port].tobytes() != result.captured[below].tobytes():  # seldom
                strays += (result.captured[port] != result.captured[below]).any(axis=-1)
        counts = (
            (*result.fired, 0) if n in steered else (*unfired, s)
            for n, s in enumerate(strays.tolist())
        )
        return list(map(StepOutput, range(first, self.size), result.logits, counts))

    def _note_recent(self, first: int, result: Result) -> None:
        below = result.captured.get(Site(self.state.abi.late.layers[0] - 1, "output"))
        if below is None or not self.state.resumes:
            return
        said = result.kept.ids[len(self.state.prompt_ids) :]
        self._recent = self._recent.copy()  # which, unlike building one, hashes no reply again
        for ids in [ids for ids in self._recent if not 0 < first - len(ids) <= STEPS_HELD]:
            del self._recent[ids]
        for row, logits in enumerate(result.logits):
            self._recent[said[: first + row]] = KeptStep(below[row], logits, self.writes)


def advance(
    asked: Sequence[tuple[TokenSequence, Sequence[int]]], writes: WritesByPort
) -> list[list[StepOutput]]:
    """Each sequence's next steps towards the one after its tokens, all in one pass."""
    rows = [sequence._next_rows(ids, writes) for sequence, ids in asked]
    results = asked[0][0].state.run(*rows)
    return [
        sequence._take(own, result, writes)
        for (sequence, _), own, result in zip(asked, rows, results, strict=True)
    ]


def confirmed(steps: Iterable[StepOutput], ids: list[int], guessed: Ids) -> Iterator[StepOutput]:
    """The steps after `ids`, while each token that the caller adds is the one that was guessed."""
    said = len(ids)
    for step in steps:
        if step.number >= said:
            yield step
            if tuple(ids[said:]) != guessed[: step.number - said + 1]:
                return


def first_change(old: WritesByPort, new: WritesByPort, default: int) -> int:
    """The first step before `default` that is written otherwise."""
    if old is new:
        return default
    both = old.keys() & new.keys()
    changed = (n for n in both if old[n] is not new[n] and not np.array_equal(old[n], new[n]))
    return min([default, *(old.keys() ^ new.keys()), *changed])
