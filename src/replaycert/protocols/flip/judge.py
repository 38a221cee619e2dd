"""The flip study's steps: each cell's least energy, and for a few, that of single blocks."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from replaycert.abi.action import Action
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.flip import wire, wire_v3
from replaycert.protocols.flip.plan import FlipPlan
from replaycert.protocols.frame.steps import (
    Procedure,
    StepJudge,
    StudySteps,
    require_sound_scorer,
)
from replaycert.protocols.frame.trial import require_fit
from replaycert.protocols.methods.least_wire import EnergySearch, Least, in_groups
from replaycert.verify.study_kind import StudyKind, require
from replaycert.wire.encoding import Record


class Flipped(Record, frozen=True):
    """What one search showed. Answers are places in the cell's list."""

    preferred: int
    leads: tuple[float, ...]
    """Each answer's over the best of the others, unsteered and in FP32."""
    rival: int
    """The answer that it was flipped to, or came nearest to."""
    least: Least

    @property
    def gap(self) -> float:
        """Between the best two answers. A margin is the target's, and may be negative."""
        return self.leads[self.preferred]


class FlipProcedure(Procedure):
    def __init__(self, plan: FlipPlan) -> None:
        self.flips: list[Flipped] = []
        self.scanned: list[int] = []
        """The cells of the scan."""
        self.scan: dict[int, list[Flipped]] = {}
        """By block, for each of those."""
        self._plan = plan

    def run(self) -> StudySteps[StudyVerdict]:
        yield from self._flip()
        yield from self._scan()
        # Format 2 had no status for a study that tests nothing.
        return StudyVerdict("measured" if self._plan.version >= 3 else "pass")

    def _flip(self) -> StudySteps[None]:
        plan = self._plan
        for cells in in_groups(range(plan.cells)):
            self.note_progress(len(self.flips), plan.cells, "Flipping")
            searches = yield wire.Flip(cells)
            self.flips += [_flipped(search, plan.protocol) for search in searches]

    def _scan(self) -> StudySteps[None]:
        plan = self._plan
        flipped = [cell for cell, each in enumerate(self.flips) if each.least.energy is not None]
        self.scanned = _spread(flipped, plan.scan_cells)
        self.scan = {layer: [] for layer in plan.scan_layers if self.scanned}
        done = 0
        for cells in in_groups(self.scanned):
            answers = tuple(self.flips[cell].rival for cell in cells)
            for layer, results in self.scan.items():
                self.note_progress(done, len(self.scanned) * len(self.scan), "Single blocks")
                searches = yield wire.Scan(layer, cells, answers)
                protocol = plan.scan_protocol(layer)
                for search, answer in zip(searches, answers, strict=True):
                    results.append(_flipped(search, protocol))
                    require_fit(results[-1].rival == answer)
                    _require_alone(search, layer, plan.depth)
                done += len(cells)


def _flipped(search: EnergySearch, protocol: Protocol) -> Flipped:
    least = Least.of(search, protocol)
    require_sound_scorer(least.missed, wire.SCORER_GATES)
    trial = search[-1].trial
    scores = np.array(trial.fp32.unsteered)
    preferred, rival = int(scores.argmax()), trial.terms.utility.shape.target
    require(rival != preferred, "an answer is flipped to the one that the model prefers")
    second, best = np.sort(scores)[-2:]
    leads = scores - best
    leads[preferred] = best - second
    return Flipped(preferred, tuple(leads.tolist()), rival, least)


def _require_alone(search: EnergySearch, layer: int, depth: int) -> None:
    port = wire.ports_around(layer, depth).index(layer)
    for tried in search:
        others = np.delete(Action.from_blob(tried.action).values, port, axis=1)
        require(not others.any(), "an action of the scan writes to another block")


def _spread(cells: Sequence[int], count: int) -> list[int]:
    """From all through the file, which may be sorted by subject."""
    count = min(count, len(cells))
    return [cells[number * len(cells) // count] for number in range(count)]


KIND = StudyKind(
    FlipPlan, {2: wire.FlipPlanV2, 3: wire_v3.FlipPlanV3}, partial(StepJudge, FlipProcedure)
)
