"""The report of `check` and `fit`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes

from replaycert.certs.cell import Cell
from replaycert.protocols.check.plan import REASONS, CheckPlan
from replaycert.protocols.lifecycle.steps import Figures
from replaycert.protocols.lifecycle.study_report import Presentation
from replaycert.report.page import figure
from replaycert.report.plots import AMBER, BLUE, GREY, PALE, bars, plot
from replaycert.report.section import Section

TARGETS_SHOWN = 16
ROWS_ON_THE_PAGE = 1000


def present(
    file: str | None, plan: CheckPlan, figures: Figures, cells: Sequence[Cell]
) -> Presentation:
    """`file` is where the intervention came from, or where a fitted one was saved."""
    if "rows" not in figures:
        return Presentation(REASONS, ())
    rows = [row | {"id": cells[row["cell"]].id} for row in figures["rows"]]
    grouped = defaultdict(list)
    for row in rows:
        grouped[cells[row["cell"]].target.strip()].append(row)
    by_target = {target: _group(grouped[target]) for target in sorted(grouped)}
    extra = {"file": file, "protocol": plan.protocol.name, "standard": plan.standard}
    sections = _sections(plan, figures | extra, by_target, cells)
    return Presentation(REASONS, sections, extra | {"rows": rows, "by_target": by_target})


def _group(rows: list[Figures]) -> Figures:
    return {
        "cells": len(rows),
        "unsteered": sum(row["unsteered"] for row in rows),
        "passed": sum(row["passed"] for row in rows),
        "shift": fmean(fmean(row["after"]) - fmean(row["before"]) for row in rows),
    }


def _of(passed: float, cells: int) -> str:
    return f"{passed:,.4g} of {cells:,} ({passed / cells:.0%})"


def _facts(plan: CheckPlan, f: Figures, given: Sequence[Cell]) -> Iterator[tuple[str, object]]:
    needs, cells = plan.standard, f["cells"]
    blocks = f" at block {', '.join(map(str, f['layers']))}" if plan.form == "vector" else ""
    yield plan.form, f"{f['digest'][:16]}{blocks}, under protocol {f['protocol']}"
    if f["file"]:
        yield "saved as" if plan.kind == "fit" else "read from", f["file"]
    if fitting := f.get("fitting"):
        yield "fitting cells", fitting["cells"]
    if fitting and fitting["missed"]:
        yield "of them uncertified", ", ".join(str(given[n].id) for n in fitting["missed"])
    yield f"pass at scale {f['scale']:g}", f"{_of(f['passed'], cells)}; Pass needs {needs.rate:.0%}"
    yield "pass unsteered", _of(f["unsteered"], cells)
    yield "pass at random", f"{_of(fmean(f['random']), cells)}, the mean of {plan.controls}"
    if missed := Counter(gate for row in f["rows"] for gate in row["missed"]):
        yield "gates missed", figure(dict(missed))
    yield "margin fell", f["worse"]
    yield "passed only unsteered", f["broken"]
    yield "precisions disagree", f["disagrees"]
    if plan.form == "action":
        yield "energy at scale 1", f["energy"]
    else:
        yield "size", f"up to {f['size']:.3g} of the residual; the limit is {needs.size:g}"
    if kl := f.get("kl"):
        measured = f"{kl['mean']:.3g} a token, at most {kl['largest']:.3g}"
        yield "benign KL", f"{measured}; Pass allows a mean of {needs.kl:g}"


def _sections(
    plan: CheckPlan, f: Figures, by_target: Figures, cells: Sequence[Cell]
) -> Iterator[Section]:
    counts = {"steered": f["passed"], "unsteered": f["unsteered"], "random": fmean(f["random"])}
    note = (
        f"With 95% confidence it holds on at least {f['lower_bound']:.1%} of prompts drawn like "
        f"these {f['prompts']:,}, if none of them helped to make it. "
        "That certifies no other prompt."
    )
    chart = plot("Cells that pass", lambda axes: bars(axes, counts, [BLUE, PALE, GREY]))
    title = "Held-out cells" if sum(plan.parts[:2]) else "Cells"
    margins = plot("Margin, by cell", partial(_margins, f["rows"]))
    yield Section(title, note, (), list(_facts(plan, f, cells)), [chart, margins])
    if dose := f.get("dose"):
        note = f"On {dose[0]['cells']:,} other cells, which chose the scale."
        rows = [[each["scale"], each["passed"], each["margin"]] for each in dose]
        plots = [
            plot(title, partial(_dose, dose, key, f["scale"]))
            for title, key in (("Cells that pass", "passed"), ("Mean margin", "margin"))
        ]
        yield Section("Dose curve", note, ("scale", "passed", "mean margin"), rows, plots)
    if 1 < len(by_target) <= TARGETS_SHOWN:
        note = "A gain for one answer and a loss for the others is a push towards that answer."
        rows = [[target, *each.values()] for target, each in by_target.items()]
        yield Section(
            "By target", note, ("target", "cells", "unsteered", "passed", "margin shift"), rows
        )
    shown = sorted(f["rows"], key=lambda row: (not row["broken"], row["passed"]))[:ROWS_ON_THE_PAGE]
    header = (
        "id or row",
        "prompt",
        "target",
        "unsteered",
        "missed",
        "margin fell",
        "precisions disagree",
    )
    rows = [_cell_row(cells[row["cell"]], row) for row in shown]
    yield Section("Each cell", "Those that miss come first.", header, rows, is_brief=False)


def _cell_row(cell: Cell, row: Figures) -> list[object]:
    results = row["unsteered"], ", ".join(row["missed"]) or None, row["worse"], row["disagrees"]
    return [str(cell.id), cell.prompt_text, cell.target, *results]


def _margins(rows: list[Figures], axes: Axes) -> None:
    for label, colour, passed in (("passes", BLUE, True), ("misses", AMBER, False)):
        some = [row for row in rows if row["passed"] == passed]
        before, after = ([fmean(row[when]) for row in some] for when in ("before", "after"))
        axes.scatter(before, after, s=14, color=colour, alpha=0.8, linewidths=0, label=label)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
    axes.set(xlabel="unsteered", ylabel="steered")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)


def _dose(dose: list[Figures], key: str, chosen: float, axes: Axes) -> None:
    axes.plot(
        [each["scale"] for each in dose], [each[key] for each in dose], color=BLUE, marker="o"
    )
    axes.axvline(chosen, color=AMBER, linestyle="--", label="chosen")
    axes.set(xlabel="scale")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
