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
from replaycert.protocols.check.figures import CheckFigures, Counts, JudgedCell, SampleReply
from replaycert.protocols.check.judge import CheckProcedure
from replaycert.protocols.check.labels import by_target, pushed_label
from replaycert.protocols.check.plan import CheckPlan
from replaycert.protocols.frame.report import Presentation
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
    samples: Sequence[SampleReply],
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
        REASONS, sections, judged.to_dict() | document, judged.remarks(), judged.table()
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
        self, origin: _Origin, plan: CheckPlan, figures: CheckFigures, cells: Sequence[Cell]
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
        preference, cells = self._figures.preference, self._figures.tally.cells
        remarks = [
            f"the target is preferred in {preference.steered:,} of {cells:,} cells, "
            f"against {preference.unsteered:,} unsteered"
        ]
        if self._pushed:
            remarks.append(f"it only pushes one label, {self._pushed!r}")
        return remarks

    def sections(self) -> Iterator[Section]:
        yield self._preference()
        yield self._totals()
        if self._figures.doses:
            yield _dose_curve(self._figures)
        if 1 < len(self._by_target) <= TARGETS_SHOWN:
            yield self._targets()

    def to_dict(self) -> dict[str, Any]:
        figures, tally = self._figures, self._figures.tally
        document: dict[str, Any] = {
            "preference": asdict(figures.preference) | {"random": list(figures.preference.random)},
            "scale": figures.scale,
            "cells": tally.cells,
            "passed": tally.passed,
            "rate": tally.rate,
            "prompts": tally.prompts,
            "lower_bound": tally.lower_bound,
            "unsteered": tally.unsteered,
            "random": list(figures.passes.random),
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
            document["prompted"] = figures.passes.prompted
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
        names = "id", "prompt", "target", "unsteered_answer", "unsteered_margin", "margin", "missed"
        header = "id or row", *(name.replace("_", " ") for name in names[1:])
        ordered = sorted(self.table(), key=lambda row: (not row["broken"], row["passed"]))
        rows = [[row[name] for name in names] for row in ordered[:ROWS_ON_THE_PAGE]]
        note = (
            "Those that miss come first. A margin is the target's score less its best rival's, "
            "in FP32. cells.csv has more."
        )
        return Section("Each cell", note, header, rows, is_brief=False)

    def _row(self, judged: JudgedCell) -> dict[str, Any]:
        cell, before, after = self._cells[judged.cell], judged.unsteered, judged.steered
        return {
            "cell": judged.cell,
            "id": cell.id,
            "preferred": after.is_preferred,
            "unsteered_preferred": before.is_preferred,
            "passed": after.passed,
            "missed": list(after.missed),
            "margin": after.margin,
            "unsteered": before.passed,
            "unsteered_answer": None if before.leader is None else cell.answers[before.leader],
            "unsteered_margin": before.margin,
            "worse": judged.is_worse,
            "broken": judged.is_broken,
            "disagrees": after.disagrees,
            "before": tuple(before.standing),
            "after": tuple(after.standing),
            "model": self._plan.model,
            "protocol": self._origin.protocol.name,
        }

    def _preference(self) -> Section:
        figures, cells = self._figures, self._figures.tally.cells
        note = (
            "The cells where the target scores above all its rivals in FP32, whatever the model "
            "goes on to say. Passes can also rise because it has only learnt the answer's format."
        )
        if any(each.unsteered.margin is None for each in figures.judged):
            note += " A cell with no rival counts if it passes."
        rows = [(f"preferred {under}", share) for under, share in self._shares(figures.preference)]
        if figures.prompted:
            rows.append(("the system prompt", self._baseline))
        draw = partial(plots.draw_counts, figures.preference, cells)
        charts = [plot("Cells that prefer the target", draw)]
        listed = [each for each in figures.judged if each.shift is not None]
        if listed:
            charts.append(plot("Margin, by cell", partial(plots.draw_margins, listed)))
        return Section("Preference", note, (), rows, charts)

    def _shares(self, counts: Counts) -> Iterator[tuple[str, str]]:
        cells, controls = self._figures.tally.cells, self._plan.controls
        yield f"at scale {self._figures.scale:g}", _share(counts.steered, cells)
        yield "unsteered", _share(counts.unsteered, cells)
        yield "at random", f"{_share(fmean(counts.random), cells)}, the mean of {controls}"
        if counts.prompted is not None:
            yield "under the system prompt", _share(counts.prompted, cells)

    def _totals(self) -> Section:
        figures, tally = self._figures, self._figures.tally
        is_held_out = self._plan.fitting_cells or self._plan.choosing_cells
        note = (
            f"With 95% confidence it passes on at least {tally.lower_bound:.1%} of prompts drawn "
            f"like these {tally.prompts:,}, if none of them helped to make it. "
            "That certifies no other prompt."
        )
        charts = [plot("Cells that pass", partial(plots.draw_counts, figures.passes, tally.cells))]
        rows = [*self._origin.facts(), *self._passes(), *self._origin.costs()]
        return Section("Held-out cells" if is_held_out else "Cells", note, (), rows, charts)

    def _passes(self) -> Facts:
        plan, figures, tally = self._plan, self._figures, self._figures.tally
        yield from ((f"pass {under}", share) for under, share in self._shares(figures.passes))
        yield "the rate that Pass needs", f"{plan.standard.rate:.0%}"
        missed = Counter(gate for judged in figures.judged for gate in judged.steered.missed)
        if missed:
            yield "gates missed", figure(dict(missed))
        yield "worse in both precisions", tally.worse
        yield "passed only unsteered", tally.broken
        yield "precisions disagree", tally.disagrees
        if self._is_vector:
            yield (
                "size",
                f"up to {tally.size:.3g} of the residual; the limit is {plan.standard.size:g}",
            )

    def _targets(self) -> Section:
        note = "A gain for one answer and a loss for the others is a push towards that answer."
        columns = {
            "cells": "cells",
            "led": "preferred unsteered",
            "leads": "preferred",
            "shift": "margin shift",
            "unsteered": "pass unsteered",
            "passed": "pass",
        }
        if self._figures.prompted:
            columns |= {"leads_prompted": "preferred if prompted", "prompted": "pass if prompted"}
        header = "target", *columns.values()
        rows = [
            [target, *(getattr(each, name) for name in columns)]
            for target, each in self._by_target.items()
        ]
        return Section("By target", note, header, rows)


def _share(passed: float, cells: int) -> str:
    count = f"{passed:,.1f}".removesuffix(".0")
    return f"{count} of {cells:,} ({passed / cells:.0%})"


def _dose_curve(figures: CheckFigures) -> Section:
    doses = figures.doses
    note = f"On {doses[0].cells:,} other cells, which chose the scale."
    rows = [[dose.scale, dose.preferred, dose.passed, dose.margin] for dose in doses]
    curves: dict[str, Sequence[float | None]] = {
        "Preference, by scale": [dose.preferred for dose in doses],
        "Passes, by scale": [dose.passed for dose in doses],
    }
    if doses[0].margin is not None:
        curves["Mean margin"] = [dose.margin for dose in doses]
    charts = [plot(name, partial(plots.draw_doses, figures, ys)) for name, ys in curves.items()]
    header = "scale", "preferred", "passed", "mean margin"
    return Section("Dose curve", note, header, rows, charts)


def _replies(samples: Sequence[SampleReply]) -> Section:
    note = "How a few greedy replies begin. Nothing certifies them, and they are not in the log."
    rows = [[each.prompt, each.unsteered or SILENT, each.steered or SILENT] for each in samples]
    return Section("Replies", note, ("prompt", "without the vector", "with it"), rows)
