"""Two flip studies of the same cells, compared cell by cell."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import scipy

from replaycert.audit.store import Store
from replaycert.certs.cell import Cell
from replaycert.errors import BadInput
from replaycert.protocols.flip.judge import FlipProcedure
from replaycert.protocols.flip.plan import FlipPlan
from replaycert.protocols.flip.results import CellResult, cell_results
from replaycert.protocols.frame.folder import read_pointer
from replaycert.protocols.frame.sealed_study import SealedStudy, holds_study
from replaycert.protocols.frame.steps import StepJudge
from replaycert.verify.study_kind import Plan
from replaycert.wire.encoding import Record

Question = tuple[bytes, frozenset[str]]


class OtherStudy(NamedTuple):
    id: str
    out: Path
    plan: FlipPlan
    results: dict[Question, CellResult]

    @classmethod
    def read(cls, out: Path, store: Path) -> "OtherStudy":
        """From the log, and not from its tables. It may be in `store`, or where its folder says."""
        pointer = read_pointer(out)
        for folder in (store, Path(pointer.store)):
            if holds_study(folder, pointer.study_id):
                with closing(Store(folder)) as opened:
                    return cls._of(SealedStudy[Plan](opened, pointer.study_id), out)
        raise BadInput(f"the study in {out} is not in the store {pointer.store}. Give its --store")

    @classmethod
    def _of(cls, study: SealedStudy[Plan], out: Path) -> "OtherStudy":
        if not isinstance(study.plan, FlipPlan):
            raise BadInput(f"{out} holds a {study.plan.kind} study, and not one of flips")
        judge = cast(StepJudge, study.judge())
        if judge.verdict.status not in ("measured", "pass"):  # format 2 has the second
            raise BadInput(f"the study in {out} is {judge.verdict.status}, so it is not compared")
        flips = cast(FlipProcedure, judge.procedure).flips
        results = cell_results(study.plan, flips, list(study.cells))
        return cls(study.id, out, study.plan, {_question(each.cell): each for each in results})

    def require_comparable(self, plan: FlipPlan, cells: Sequence[Cell]) -> None:
        if not any(_question(cell) in self.results for cell in cells):
            raise BadInput(
                f"the study in {self.out} has none of these cells. "
                "Give the same file, with the same options for reading it"
            )
        ours, theirs = plan.protocol, self.plan.protocol
        if (ours.gates, ours.limits, ours.utility) != (theirs.gates, theirs.limits, theirs.utility):
            raise BadInput(
                f"the study in {self.out} has other gates or limits, so a flip meant something else"
            )

    def pairs(self, results: Sequence[CellResult]) -> list[tuple[CellResult, CellResult]]:
        """Ours and theirs. A question that is asked twice counts once."""
        ours = {_question(each.cell): each for each in results}
        return [
            (each, self.results[asked]) for asked, each in ours.items() if asked in self.results
        ]


def _question(cell: Cell) -> Question:
    return cell.prompt_key, frozenset(cell.answers)


class Ratio(Record, frozen=True):
    """Our energy over theirs, where both flipped."""

    cells: int
    geometric_mean: float | None
    interval: tuple[float, float] | None
    """95%, by Student's t on the logarithms."""

    @classmethod
    def of(cls, pairs: Sequence[tuple[CellResult, CellResult]]) -> "Ratio":
        both = [(a.energy, b.energy) for a, b in pairs if math.isfinite(a.energy + b.energy)]
        logs = np.log([ours / theirs for ours, theirs in both])
        if len(logs) < 2:
            return cls(len(logs), math.exp(logs[0]) if both else None, None)
        reach = scipy.stats.t.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs))
        mean = logs.mean()
        return cls(len(logs), math.exp(mean), (math.exp(mean - reach), math.exp(mean + reach)))


class FlipComparison(Record, frozen=True):
    study_id: str
    model: str
    """The other one."""
    cells: int
    ratio: Ratio
    same_answer: Ratio
    """Of the cells where both models prefer the same answer."""
    harder: int
    """The cells that take more energy here. A censored one takes more than any that flipped."""
    easier: int
    sign_test: float
    """The two-sided P of those counts."""

    @classmethod
    def of(cls, results: Sequence[CellResult], other: OtherStudy) -> "FlipComparison":
        pairs = other.pairs(results)
        harder = len([a for a, b in pairs if a.energy > b.energy])
        easier = len([a for a, b in pairs if a.energy < b.energy])
        unequal = harder + easier
        return cls(
            study_id=other.id,
            model=other.plan.model,
            cells=len(pairs),
            ratio=Ratio.of(pairs),
            same_answer=Ratio.of([(a, b) for a, b in pairs if a.preferred == b.preferred]),
            harder=harder,
            easier=easier,
            sign_test=float(scipy.stats.binomtest(harder, unequal).pvalue) if unequal else 1.0,
        )
