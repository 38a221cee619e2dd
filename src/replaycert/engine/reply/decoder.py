"""Running the steps of a reply, several in one pass wherever their tokens can be guessed."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.abi.action import Action
from replaycert.certs.protocol import Precision
from replaycert.engine.forward import forward
from replaycert.engine.pacing import Paced
from replaycert.engine.passes import Branching, Network, Pass, Site, Write
from replaycert.engine.past import AnyPast, cut, tokens_in
from replaycert.engine.replay import best_token
from replaycert.engine.state import State
from replaycert.wire.v1 import Ids

ROWS_AT_ONCE = 96


class Step(NamedTuple):
    logits: Tensor  # [vocabulary]
    fired: tuple[int, ...]
    """How often each port's write was applied to this step."""
    strays: int
    """At how many ports it changed, though the action has no write for it."""


class Decoder:
    """Step 0 is the prompt's last token, and step s reads the reply's token s - 1."""

    def __init__(self, state: State, precision: Precision, at_once: bool) -> None:
        """`at_once` allows several steps in a pass. Only `one_pass` keeps their bits then."""
        self._state = state
        self._precision = precision
        self._is_by_token = state.pair.anatomy.scoring == "trees"
        self._most_guessed = ROWS_AT_ONCE - 1 if at_once and self._is_by_token else 0
        self._pasts: dict[int, AnyPast] = {0: state.snapshots[precision]}
        """By the number of steps that each holds."""

    def follow(self, ids: list[int], action: Action, guess: Callable[[int], Ids]) -> Iterator[Step]:
        """The step after `ids`, again and again. The caller adds a token to them each time.

        `guess` gives up to so many likely next tokens. A wrong guess only costs time.
        """
        while True:
            first = len(ids)
            guessed = guess(self._most_guessed) if self._most_guessed else ()
            for offset, step in enumerate(self._run(first, [*ids, *guessed], action)):
                yield step
                if tuple(ids[first:]) != guessed[: offset + 1]:
                    break

    def resumable(self, step: int) -> int:
        """The last step up to this one that it can run again without those before."""
        return step if self._is_by_token else max(held for held in self._pasts if held <= step)

    def run_with(self, network: Network, first: int, ids: Sequence[int], values: Tensor) -> Tensor:
        """Steps from `first` through the one after `ids`, each with its row of `values`.

        Nothing is kept, so this can be differentiated: [steps, port, hidden] -> [steps, vocabulary]
        """
        inputs = [self._state.prompt_ids[-1], *ids][first:]
        rows = range(len(inputs))
        writes = [Write(site, rows, values[:, port]) for port, site in enumerate(self._ports)]
        if len(inputs) == 1 and not self._is_by_token:
            inputs *= 2  # a lone row overwrites a recurrent state that the backward pass needs
        done = forward(network, [inputs], writes=writes, past=self._before(first))
        return done.logits[0, : len(rows)]

    def unwritten(self, ids: Sequence[int], steps: Sequence[int]) -> Paced[list[int]]:
        """The best token at each of these steps, were it given no write of its own."""
        best: list[int] = []
        for start in range(0, len(steps), ROWS_AT_ONCE):
            yield
            best += map(best_token, self._run_again(ids, steps[start : start + ROWS_AT_ONCE]))
        return best

    def _run_again(self, ids: Sequence[int], steps: Sequence[int]) -> Tensor:
        """Each sees the steps before it as they were written: [steps, vocabulary]."""
        inputs = [self._state.prompt_ids[-1], *ids]
        rows, past = [inputs[step] for step in steps], self._before(steps[-1])
        if len(steps) == 1:
            return self._state.run(self._precision, rows, past=past).logits[0]
        prompt = len(self._state.prompt_ids) - 1
        positions, columns = prompt + torch.tensor(steps), torch.arange(prompt + steps[-1])
        sees = torch.cat([columns < positions[:, None], torch.eye(len(steps), dtype=torch.bool)], 1)
        layout = Branching(torch.cat([columns, positions]), sees)
        return self._state.run(self._precision, rows, past=past, branching=layout).logits[0]

    @property
    def _ports(self) -> list[Site]:
        return [Site(layer) for layer in self._state.abi.layers]

    def _before(self, step: int) -> AnyPast:
        if step in self._pasts:
            return self._pasts[step]
        longest = self._pasts[max(self._pasts)]
        return cut(longest, tokens_in(self._pasts[0]) + step)

    def _run(self, first: int, ids: list[int], action: Action) -> list[Step]:
        inputs = [self._state.prompt_ids[-1], *ids][first:]
        steps = action.steps or ()
        here = slice(bisect_left(steps, first), bisect_left(steps, first + len(inputs)))
        rows = [step - first for step in steps[here]]
        values = torch.tensor(action.values[here], device=self._state.pair.device)
        writes = [Write(site, rows, values[:, port]) for port, site in enumerate(self._ports)]
        watched = [port for port in self._ports if port.layer]
        past = self._before(first)
        done = self._state.run(
            self._precision,
            inputs,
            writes if rows else [],
            past=past,
            captures=[*watched, *map(_below, watched)],
            keeps_past=True,
        )
        # A model's own cache cannot be cut, so the step that was just run stays open to a retry.
        earlier = {} if self._is_by_token else {first: past}
        self._pasts = {0: self._pasts[0], **earlier, first + len(inputs): done.past}
        changes, unfired = _changes(done, watched), (0,) * len(writes)
        return [
            Step(logits, tuple(done.fired), 0)
            if row in rows
            else Step(logits, unfired, changes[row])
            for row, logits in enumerate(done.logits[0])
        ]


def _below(port: Site) -> Site:
    return Site(port.layer - 1, "output")


def _changes(done: Pass, ports: list[Site]) -> list[int]:
    """For each row, at how many ports it is not what the block below gave."""
    differs = [(done.captured[p] != done.captured[_below(p)]).any(dim=-1)[0] for p in ports]
    counts: list[int] = torch.stack(differs).sum(dim=0).tolist()
    return counts
