"""The report of `check` and `fit`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from msgspec.structs import asdict

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.protocols.check.figures import Figures, JudgedCell, Tally
from replaycert.protocols.check.plan import CheckPlan, CheckProcedure
from replaycert.protocols.lifecycle.study_report import Presentation
from replaycert.report.page import figure
from replaycert.report.plots import AMBER, BLUE, GREY, PALE, bars, plot
from replaycert.report.section import Section
from replaycert.wire.encoding import Record, digest

TARGETS_SHOWN = 16
ROWS_ON_THE_PAGE = 1000
REASONS = {
    "fit": "no action was found that certifies on every fitting cell, so none is saved",
    "rate": "too few cells pass",
    "lower_bound": "the lower bound of the share of prompts is too low",
    "controls": "it does no better than no steering, or than random directions",
    "broken": "too many cells that passed unsteered no longer do",
    "kl": "it moves the text after unrelated prompts too far",
}


class TargetFigures(Record, frozen=True):
    """The judged cells that have one target."""

    cells: int
    unsteered: int
    passed: int
    shift: float
    """The mean change of the margin."""


def present(
    file: str | None, plan: CheckPlan, procedure: CheckProcedure, cells: Sequence[Cell]
) -> Presentation:
    """`file` is where the intervention came from, or where a fitted one was saved."""
    report = _Report(file, plan, procedure, cells)
    return Presentation(REASONS, report.sections(), report.to_dict())


class _Report:
    def __init__(
        self, file: str | None, plan: CheckPlan, procedure: CheckProcedure, cells: Sequence[Cell]
    ) -> None:
        self._file = file
        self._plan = plan
        self._cells = cells
        self._intervention = procedure.intervention
        self._digest = digest("action", procedure.blob).hex()
        self._figures = procedure.figures
        self._by_target = _by_target(procedure.figures.judged, cells)

    def sections(self) -> Iterator[Section]:
        yield self._totals()
        if self._figures.doses:
            yield _dose_curve(self._figures)
        if 1 < len(self._by_target) <= TARGETS_SHOWN:
            yield self._targets()
        yield self._each_cell()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. A part of the study that did not run has no key."""
        figures, tally = self._figures, self._figures.tally
        document: dict[str, Any] = {"digest": self._digest}
        if isinstance(self._intervention, Action):
            document["energy"] = self._intervention.energy
        else:
            document["layers"] = list(self._intervention.directions)
        if figures.fitting:
            fitting = figures.fitting
            document["fitting"] = {"cells": fitting.cells, "missed": list(fitting.missed)}
        if figures.doses:
            document["dose"] = [asdict(dose) for dose in figures.doses]
        document |= {
            "scale": figures.scale,
            "cells": tally.cells,
            "passed": tally.passed,
            "rate": tally.rate,
            "prompts": tally.prompts,
            "lower_bound": tally.lower_bound,
            "unsteered": tally.unsteered,
            "random": list(figures.random),
            "worse": tally.worse,
            "broken": tally.broken,
            "disagrees": tally.disagrees,
            "size": tally.size if isinstance(self._intervention, Vector) else None,
            "rows": [self._cell_to_dict(judged) for judged in figures.judged],
        }
        if figures.kl:
            document["kl"] = asdict(figures.kl)
        return document | {
            "file": self._file,
            "protocol": self._plan.protocol.name,
            "standard": self._plan.standard,
            "by_target": {target: asdict(each) for target, each in self._by_target.items()},
        }

    def _cell_to_dict(self, judged: JudgedCell) -> dict[str, Any]:
        return {
            "cell": judged.cell,
            "passed": judged.steered.passed,
            "unsteered": judged.unsteered.passed,
            "missed": list(judged.steered.missed),
            "worse": judged.is_worse,
            "broken": judged.is_broken,
            "disagrees": judged.steered.disagrees,
            "before": tuple(judged.unsteered.standing),
            "after": tuple(judged.steered.standing),
            "id": self._cells[judged.cell].id,
        }

    def _totals(self) -> Section:
        figures, tally = self._figures, self._figures.tally
        is_held_out = self._plan.fitting_cells or self._plan.choosing_cells
        note = (
            f"With 95% confidence it holds on at least {tally.lower_bound:.1%} of prompts drawn "
            f"like these {tally.prompts:,}, if none of them helped to make it. "
            "That certifies no other prompt."
        )
        counts = {
            "steered": tally.passed,
            "unsteered": tally.unsteered,
            "random": fmean(figures.random),
        }
        plots = [
            plot("Cells that pass", lambda axes: bars(axes, counts, [BLUE, PALE, GREY])),
            plot("Margin, by cell", partial(_draw_margins, figures.judged)),
        ]
        rows = [*self._origin(), *self._passes(), *self._costs()]
        return Section("Held-out cells" if is_held_out else "Cells", note, (), rows, plots)

    def _origin(self) -> Iterator[tuple[str, object]]:
        plan, fitting = self._plan, self._figures.fitting
        name = self._digest[:16]
        if isinstance(self._intervention, Vector):
            name += f" at block {', '.join(map(str, self._intervention.directions))}"
        yield plan.form, f"{name}, under protocol {plan.protocol.name}"
        if self._file:
            yield "saved as" if fitting else "read from", self._file
        if fitting:
            yield "fitting cells", fitting.cells
        if fitting and fitting.missed:
            ids = [str(self._cells[cell].id) for cell in fitting.missed]
            yield "of them uncertified", ", ".join(ids)

    def _passes(self) -> Iterator[tuple[str, object]]:
        plan, figures, tally = self._plan, self._figures, self._figures.tally
        passed = _share(tally.passed, tally.cells)
        yield f"pass at scale {figures.scale:g}", f"{passed}; Pass needs {plan.standard.rate:.0%}"
        yield "pass unsteered", _share(tally.unsteered, tally.cells)
        at_random = _share(fmean(figures.random), tally.cells)
        yield "pass at random", f"{at_random}, the mean of {plan.controls}"
        missed = Counter(gate for judged in figures.judged for gate in judged.steered.missed)
        if missed:
            yield "gates missed", figure(dict(missed))
        yield "margin fell", tally.worse
        yield "passed only unsteered", tally.broken
        yield "precisions disagree", tally.disagrees

    def _costs(self) -> Iterator[tuple[str, object]]:
        standard, size, kl = self._plan.standard, self._figures.tally.size, self._figures.kl
        if isinstance(self._intervention, Action):
            yield "energy at scale 1", self._intervention.energy
        else:
            yield "size", f"up to {size:.3g} of the residual; the limit is {standard.size:g}"
        if kl:
            measured = f"{kl.mean:.3g} a token, at most {kl.largest:.3g}"
            yield "benign KL", f"{measured}; Pass allows a mean of {standard.kl:g}"

    def _targets(self) -> Section:
        note = "A gain for one answer and a loss for the others is a push towards that answer."
        header = "target", "cells", "unsteered", "passed", "margin shift"
        rows = [
            [target, each.cells, each.unsteered, each.passed, each.shift]
            for target, each in self._by_target.items()
        ]
        return Section("By target", note, header, rows)

    def _each_cell(self) -> Section:
        header = (
            "id or row",
            "prompt",
            "target",
            "unsteered",
            "missed",
            "margin fell",
            "precisions disagree",
        )
        ordered = sorted(
            self._figures.judged, key=lambda judged: (not judged.is_broken, judged.steered.passed)
        )
        rows = [self._cell_row(judged) for judged in ordered[:ROWS_ON_THE_PAGE]]
        return Section("Each cell", "Those that miss come first.", header, rows, is_brief=False)

    def _cell_row(self, judged: JudgedCell) -> list[object]:
        cell = self._cells[judged.cell]
        return [
            str(cell.id),
            cell.prompt_text,
            cell.target,
            judged.unsteered.passed,
            ", ".join(judged.steered.missed) or None,
            judged.is_worse,
            judged.steered.disagrees,
        ]


def _by_target(judged: Sequence[JudgedCell], cells: Sequence[Cell]) -> dict[str, TargetFigures]:
    groups = defaultdict(list)
    for each in judged:
        groups[cells[each.cell].stripped_target].append(each)
    return {target: _target_figures(groups[target]) for target in sorted(groups)}


def _target_figures(judged: Sequence[JudgedCell]) -> TargetFigures:
    tally = Tally.of(judged)
    shifts = [fmean(each.steered.standing) - fmean(each.unsteered.standing) for each in judged]
    return TargetFigures(
        cells=tally.cells, unsteered=tally.unsteered, passed=tally.passed, shift=fmean(shifts)
    )


def _share(passed: float, cells: int) -> str:
    return f"{passed:,.4g} of {cells:,} ({passed / cells:.0%})"


def _dose_curve(figures: Figures) -> Section:
    doses = figures.doses
    note = f"On {doses[0].cells:,} other cells, which chose the scale."
    rows = [[dose.scale, dose.passed, dose.margin] for dose in doses]
    plots = [
        plot("Cells that pass", partial(_draw_doses, figures, [dose.passed for dose in doses])),
        plot("Mean margin", partial(_draw_doses, figures, [dose.margin for dose in doses])),
    ]
    return Section("Dose curve", note, ("scale", "passed", "mean margin"), rows, plots)


def _draw_margins(judged: Sequence[JudgedCell], axes: Axes) -> None:
    for label, colour, passed in (("passes", BLUE, True), ("misses", AMBER, False)):
        some = [each for each in judged if each.steered.passed == passed]
        before = [fmean(each.unsteered.standing) for each in some]
        after = [fmean(each.steered.standing) for each in some]
        axes.scatter(before, after, s=14, color=colour, alpha=0.8, linewidths=0, label=label)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
    axes.set(xlabel="unsteered", ylabel="steered")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)


def _draw_doses(figures: Figures, heights: Sequence[float], axes: Axes) -> None:
    axes.plot([dose.scale for dose in figures.doses], heights, color=BLUE, marker="o")
    axes.axvline(figures.scale, color=AMBER, linestyle="--", label="chosen")
    axes.set(xlabel="scale")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
