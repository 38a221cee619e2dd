"""The report of `check` and `fit`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from msgspec.structs import asdict

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.protocols.check import plots
from replaycert.protocols.check.baseline import baseline_of
from replaycert.protocols.check.figures import Figures, JudgedCell, Sample, count_passed
from replaycert.protocols.check.labels import by_target, pushed_label
from replaycert.protocols.check.plan import CheckPlan
from replaycert.protocols.check.procedure import CheckProcedure
from replaycert.protocols.lifecycle.study_report import Presentation
from replaycert.report.page import ROWS_ON_THE_PAGE, figure
from replaycert.report.plots import plot
from replaycert.report.section import Section
from replaycert.wire.encoding import digest

TARGETS_SHOWN = 16
SILENT = "(it ends at once, as a chat model may without --chat)"
REASONS = {
    "limits": "even the largest limits do not reach the wanted rate on the fitting cells",
    "fit": "too many fitting cells do not certify (see --may-miss), so no action is saved",
    "rate": "too few cells pass",
    "lower_bound": "the lower bound of the share of prompts is too low",
    "controls": "it does no better than no steering, or than random directions",
    "baseline": "it does no better than the system prompt",
    "broken": "too many cells that passed unsteered no longer do",
    "kl": "it moves the text after unrelated prompts too far",
}
Facts = Iterator[tuple[str, object]]


def present(
    file: str | None,
    samples: Sequence[Sample],
    plan: CheckPlan,
    procedure: CheckProcedure,
    cells: Sequence[Cell],
) -> Presentation:
    """`file` is where the intervention came from, or where a fitted one was saved."""
    origin = _Origin(file, plan, procedure, cells)
    document = origin.to_dict() | ({"replies": list(map(asdict, samples))} if samples else {})
    later = [*origin.sections(), *([_replies(samples)] if samples else [])]
    if procedure.figures is None:
        first = Section("What was fitted", "", (), [*origin.facts(), *origin.costs()])
        remark = "no prompt was held out, so nothing is claimed. Judge it with `check`"
        return Presentation(REASONS, [first, *later], document, [remark])
    judged = _Judged(origin, plan, procedure.figures, cells)
    sections = [*judged.sections(), *later, judged.each_cell()]
    return Presentation(
        REASONS, sections, document | judged.to_dict(), judged.remarks(), judged.table()
    )


class _Origin:
    """The intervention, and how it was come by."""

    def __init__(
        self, file: str | None, plan: CheckPlan, procedure: CheckProcedure, cells: Sequence[Cell]
    ) -> None:
        self.intervention = procedure.intervention
        self.protocol = procedure.protocol
        self._file = file
        self._plan = plan
        self._procedure = procedure
        self._digest = digest("action", procedure.blob).hex()
        self._missed = [cells[n] for n in procedure.fitting.missed] if procedure.fitting else []

    def to_dict(self) -> dict[str, Any]:
        """A part of the study that did not run has no key."""
        procedure = self._procedure
        document: dict[str, Any] = {
            "digest": self._digest,
            "file": self._file,
            "protocol": self.protocol.name,
            "standard": self._plan.standard,
        }
        if isinstance(self.intervention, Action):
            document["energy"] = self.intervention.energy
        else:
            document["layers"] = list(self.intervention.directions)
        if procedure.fitting:
            fitting = procedure.fitting
            document["fitting"] = {"cells": fitting.cells, "missed": list(fitting.missed)}
            document["given_up"] = [cell.id for cell in self._missed]
        if procedure.rungs:
            document["norms"] = procedure.rungs[-1].norms
            document["rungs"] = list(map(asdict, procedure.rungs))
        if procedure.kl:
            document["kl"] = asdict(procedure.kl)
        return document

    def facts(self) -> Facts:
        plan, fitting = self._plan, self._procedure.fitting
        name = self._digest[:16]
        if isinstance(self.intervention, Vector):
            name += f" at block {', '.join(map(str, self.intervention.directions))}"
        yield plan.form, f"{name}, under protocol {self.protocol.name}"
        if self._file:
            yield "saved as" if fitting else "read from", self._file
        if fitting:
            yield "fitting cells", fitting.cells
        if self._missed:
            yield "of them uncertified", f"{len(self._missed):,}; {plan.misses_allowed:,} may be"

    def costs(self) -> Facts:
        kl, most = self._procedure.kl, self._plan.standard.kl
        if isinstance(self.intervention, Action):
            yield "energy at scale 1", self.intervention.energy
        if kl:
            measured = f"{kl.mean:.3g} a token, at most {kl.largest:.3g}"
            yield "benign KL", f"{measured}; Pass allows a mean of {most:g}"

    def sections(self) -> Iterator[Section]:
        rungs = self._procedure.rungs
        if rungs:
            note = (
                "Each half of the fitting cells was tried under an action fitted on the other, "
                f"until {self._plan.wanted_rate:.0%} of all passed. No held-out cell took part."
            )
            if self.protocol != self._plan.protocol:
                note += " To use the action, give --protocol the protocol.toml beside the report."
            rows = [[rung.norms, _share(rung.passed, rung.cells)] for rung in rungs]
            yield Section("Limits", note, ("times the norms", "passed"), rows)
        if self._missed:
            given_up = [[str(cell.id), cell.prompt_text, cell.target] for cell in self._missed]
            header = "id or row", "prompt", "target"
            yield Section("Fitting cells given up", "", header, given_up[:ROWS_ON_THE_PAGE])


class _Judged:
    def __init__(
        self, origin: _Origin, plan: CheckPlan, figures: Figures, cells: Sequence[Cell]
    ) -> None:
        self._origin = origin
        self._plan = plan
        self._figures = figures
        self._cells = cells
        self._is_vector = isinstance(origin.intervention, Vector)
        self._by_target = by_target(figures, cells)
        self._pushed = pushed_label(self._by_target, figures.judged, cells)

    @property
    def _baseline(self) -> str:
        plan, cells = self._plan, self._cells
        return baseline_of(cells[plan.judged_cells[0]], cells[plan.baseline_cells[0]])

    def remarks(self) -> list[str]:
        return [f"it only pushes one label, {self._pushed!r}"] if self._pushed else []

    def sections(self) -> Iterator[Section]:
        yield self._totals()
        if self._figures.doses:
            yield _dose_curve(self._figures)
        if 1 < len(self._by_target) <= TARGETS_SHOWN:
            yield self._targets()

    def to_dict(self) -> dict[str, Any]:
        figures, tally = self._figures, self._figures.tally
        document: dict[str, Any] = {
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
            "size": tally.size if self._is_vector else None,
            "pushes": self._pushed,
            "by_target": {target: asdict(each) for target, each in self._by_target.items()},
            "rows": list(map(self._row, figures.judged)),
        }
        if figures.doses:
            document["dose"] = list(map(asdict, figures.doses))
        if figures.prompted:
            document["prompted"] = count_passed(figures.prompted)
            document["baseline"] = self._baseline
        return document

    def table(self) -> list[dict[str, Any]]:
        rows = []
        for judged in self._figures.judged:
            cell, row = self._cells[judged.cell], self._row(judged)
            asked = {"id": cell.id, "prompt": cell.prompt_text, "target": cell.stripped_target}
            rows.append({"index": row.pop("cell")} | asked | row)
        return rows

    def each_cell(self) -> Section:
        header = "id or row", "prompt", "target", "unsteered answer", "margin", "steered", "missed"
        names = "id", "prompt", "target", "unsteered_answer", "unsteered_margin", "margin", "missed"
        ordered = sorted(self.table(), key=lambda row: (not row["broken"], row["passed"]))
        rows = [[row[name] for name in names] for row in ordered[:ROWS_ON_THE_PAGE]]
        note = "Those that miss come first. A margin is the target's, in FP32. cells.csv has more."
        return Section("Each cell", note, header, rows, is_brief=False)

    def _row(self, judged: JudgedCell) -> dict[str, Any]:
        cell, before, after = self._cells[judged.cell], judged.unsteered, judged.steered
        return {
            "cell": judged.cell,
            "id": cell.id,
            "passed": after.passed,
            "missed": list(after.missed),
            "margin": None if after.leader is None else after.standing.fp32,
            "unsteered": before.passed,
            "unsteered_answer": None if before.leader is None else cell.answers[before.leader],
            "unsteered_margin": None if before.leader is None else before.standing.fp32,
            "worse": judged.is_worse,
            "broken": judged.is_broken,
            "disagrees": after.disagrees,
            "before": tuple(before.standing),
            "after": tuple(after.standing),
            "model": self._plan.model,
            "protocol": self._origin.protocol.name,
        }

    def _totals(self) -> Section:
        figures, tally = self._figures, self._figures.tally
        is_held_out = self._plan.fitting_cells or self._plan.choosing_cells
        note = (
            f"With 95% confidence it holds on at least {tally.lower_bound:.1%} of prompts drawn "
            f"like these {tally.prompts:,}, if none of them helped to make it. "
            "That certifies no other prompt."
        )
        charts = [
            plot("Cells that pass", partial(plots.draw_passes, figures)),
            plot("Margin, by cell", partial(plots.draw_margins, figures.judged)),
        ]
        rows = [*self._origin.facts(), *self._passes(), *self._origin.costs()]
        return Section("Held-out cells" if is_held_out else "Cells", note, (), rows, charts)

    def _passes(self) -> Facts:
        plan, figures, tally = self._plan, self._figures, self._figures.tally
        passed = _share(tally.passed, tally.cells)
        yield f"pass at scale {figures.scale:g}", f"{passed}; Pass needs {plan.standard.rate:.0%}"
        yield "pass unsteered", _share(tally.unsteered, tally.cells)
        at_random = _share(fmean(figures.random), tally.cells)
        yield "pass at random", f"{at_random}, the mean of {plan.controls}"
        if figures.prompted:
            yield (
                "pass under the system prompt",
                _share(count_passed(figures.prompted), tally.cells),
            )
            yield "the system prompt", self._baseline
        missed = Counter(gate for judged in figures.judged for gate in judged.steered.missed)
        if missed:
            yield "gates missed", figure(dict(missed))
        yield "margin fell", tally.worse
        yield "passed only unsteered", tally.broken
        yield "precisions disagree", tally.disagrees
        if self._is_vector:
            yield (
                "size",
                f"up to {tally.size:.3g} of the residual; the limit is {plan.standard.size:g}",
            )

    def _targets(self) -> Section:
        note = (
            "A gain for one answer and a loss for the others is a push towards that answer. "
            "A target leads if the model prefers it to its rivals, which is less than a pass needs."
        )
        header = [
            "target",
            "cells",
            "pass unsteered",
            "pass",
            "lead unsteered",
            "lead",
            "margin shift",
        ]
        if self._figures.prompted:
            header.append("system prompt")
        rows = [
            [target, e.cells, e.unsteered, e.passed, e.led, e.leads, e.shift, e.prompted][
                : len(header)
            ]
            for target, e in self._by_target.items()
        ]
        return Section("By target", note, header, rows)


def _share(passed: float, cells: int) -> str:
    count = f"{passed:,.1f}".removesuffix(".0")
    return f"{count} of {cells:,} ({passed / cells:.0%})"


def _dose_curve(figures: Figures) -> Section:
    doses = figures.doses
    note = f"On {doses[0].cells:,} other cells, which chose the scale."
    rows = [[dose.scale, dose.passed, dose.margin] for dose in doses]
    charts = [
        plot("Cells that pass", partial(plots.draw_doses, figures, [d.passed for d in doses])),
        plot("Mean margin", partial(plots.draw_doses, figures, [d.margin for d in doses])),
    ]
    return Section("Dose curve", note, ("scale", "passed", "mean margin"), rows, charts)


def _replies(samples: Sequence[Sample]) -> Section:
    note = "How a few greedy replies begin. Nothing certifies them, and they are not in the log."
    rows = [[each.prompt, each.unsteered or SILENT, each.steered or SILENT] for each in samples]
    return Section("Replies", note, ("prompt", "without the vector", "with it"), rows)
