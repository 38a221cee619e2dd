"""The report of the flip study."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec import to_builtins

from replaycert.certs.cell import Cell
from replaycert.protocols.flip import plots
from replaycert.protocols.flip.beside_gap import BesideGap, beside_gap
from replaycert.protocols.flip.comparison import FlipComparison, OtherStudy, Ratio
from replaycert.protocols.flip.judge import FlipProcedure
from replaycert.protocols.flip.plan import FlipPlan
from replaycert.protocols.flip.results import CellResult, cell_results, finite
from replaycert.protocols.frame.report import Presentation
from replaycert.protocols.methods.statistics import median, quantile
from replaycert.report.page import ROWS_ON_THE_PAGE, figure
from replaycert.report.plots import plot
from replaycert.report.section import Section

CENSORED = "censored"


def present(
    other: OtherStudy | None, plan: FlipPlan, procedure: FlipProcedure, cells: Sequence[Cell]
) -> Presentation:
    report = _Report(other, plan, procedure, cells)
    return Presentation({}, report.sections(), report.to_dict(), report.remarks(), report.rows())


class _Report:
    def __init__(
        self, other: OtherStudy | None, plan: FlipPlan, done: FlipProcedure, cells: Sequence[Cell]
    ) -> None:
        self._plan = plan
        self._other = other
        self._results = results = cell_results(plan, done.flips, cells)
        limits = plan.protocol.limits
        self._ceiling = min(limits.energy, limits.cohort_energy)
        groups = {
            name: [each for each in results if each.is_right is is_right]
            for name, is_right in (("right", True), ("wrong", False), ("unlabelled", None))
        }
        self._groups = {name: group for name, group in groups.items() if group}
        self._beside = beside_gap(results, plan.seed)
        self._comparison = other and FlipComparison.of(results, other)
        self._scanned = [results[cell] for cell in done.scanned]
        self._scan = {
            layer: [each.least.energy or math.inf for each in found]
            for layer, found in done.scan.items()
        }

    def remarks(self) -> list[str]:
        totals = _totals(self._results)
        flipped = f"{totals['flipped']:,} of {totals['cells']:,} answers flipped"
        if totals["energy_median"] is None:
            return [flipped]
        return [f"{flipped}, at a median energy of {figure(totals['energy_median'])}"]

    def to_dict(self) -> dict[str, Any]:
        beside = to_builtins(self._beside)
        if self._beside and self._beside.rightness:
            beside["rightness"]["energy_adds"] = self._beside.rightness.energy_adds
        return _totals(self._results) | {
            "protocol": self._plan.protocol.name,
            "ceiling": self._ceiling,
            "borrows_rivals": self._plan.borrows_rivals,
            "by_answer": {name: _totals(group) for name, group in self._groups.items()},
            "beside_gap": beside,
            "scan": [
                {
                    "layer": layer,
                    "energy_median": finite(median(energies)),
                    "energies": list(map(finite, energies)),
                }
                for layer, energies in self._scan.items()
            ],
            "comparison": to_builtins(self._comparison),
        }

    def rows(self) -> list[dict[str, Any]]:
        return [self._row(index, each) for index, each in enumerate(self._results)]

    def sections(self) -> Iterator[Section]:
        yield self._curves()
        yield self._gaps()
        if self._scan:
            yield self._single_blocks()
        if self._other and self._comparison:
            yield self._compared(self._other, self._comparison)
        yield self._each_cell()

    def _row(self, index: int, result: CellResult) -> dict[str, Any]:
        cell, flipped, least = result.cell, result.flipped, result.flipped.least
        return {
            "index": index,
            "id": cell.id,
            "prompt": cell.prompt_text,
            "target": None if result.is_right is None else cell.stripped_target,
            "candidates": cell.answers,
            "unsteered_answer": result.preferred,
            "gap": flipped.gap,
            "unsteered_margin": None
            if result.is_right is None
            else flipped.leads[cell.target_index],
            "right": result.is_right,
            "flipped_to": None if least.energy is None else cell.answers[flipped.rival],
            "energy": least.energy,
            "certified_energy": least.certified_energy,
            "censored": least.energy is None,
            "missed": least.missed,
            "model": self._plan.model,
            "protocol": self._plan.protocol.name,
        }

    def _curves(self) -> Section:
        plan = self._plan
        own = f" and meets {plan.protocol.custom}" if plan.protocol.custom else ""
        note = (
            "The least found at which another answer leads the list by "
            f"{plan.protocol.gates.margin:g}{own} in FP32. "
            "Beside it is that of a witness that BF16 "
            "accepts too. Each is an upper bound: it shows that an answer is fragile, and never "
            f"that it is robust. A censored cell did not flip within the limits of "
            f"{plan.protocol.name}, and ranks above all that did."
        )
        if plan.borrows_rivals:
            note += " A cell that had no rivals was set against the targets of other cells."
        header = "answers", "cells", CENSORED, "energy: Q1", "median", "Q3"
        medians = "median certified", "median gap"
        rows = []
        for name, group in ({"all": self._results} | self._groups).items():
            totals = _totals(group)
            energies = (*totals["energy_quartiles"], totals["certified_energy_median"])
            counts = totals["cells"], totals["censored"]
            rows.append([name, *counts, *map(_shown, energies), totals["gap_median"]])
        chart = plot("Flips against energy", partial(plots.draw_curves, self._groups))
        return Section("Energy to flip", note, (*header, *medians), rows, [chart])

    def _gaps(self) -> Section:
        draw = partial(plots.draw_against_gap, self._groups, self._ceiling)
        chart = plot("Energy against gap", draw)
        rows = list(_gap_rows(self._beside)) if self._beside else []
        return Section("Beside the gap", _gap_note(self._beside), (), rows, [chart])

    def _single_blocks(self) -> Section:
        together = median([each.energy for each in self._scanned]) or 0.0
        note = (
            f"The same flips of {len(self._scanned):,} cell(s), at one block's input alone, "
            f"in FP32. With all the ports their median is {figure(together)}."
        )
        rows = [
            [layer, energies.count(math.inf), _shown(median(energies))]
            for layer, energies in self._scan.items()
        ]
        chart = plot("Energy at one block", partial(plots.draw_scan, self._scan, together))
        return Section("Single blocks", note, ("block", CENSORED, "median energy"), rows, [chart])

    def _compared(self, other: OtherStudy, found: FlipComparison) -> Section:
        note = (
            f"{_comparison_verdict(found.ratio)} The other study is {found.study_id}, and "
            f"{found.cells:,} cell(s) are in both. An energy is relative to each model's own "
            "residual, at its own ports."
        )
        counts = f"{found.harder:,} harder, {found.easier:,} easier; P = {found.sign_test:.2g}"
        rows = [
            ("energy here over there", _ratio(found.ratio)),
            ("where the answers agree", _ratio(found.same_answer)),
            ("cell by cell", counts),
        ]
        draw = partial(plots.draw_pairs, other.pairs(self._results), self._ceiling)
        return Section(f"Against {found.model}", note, (), rows, [plot("Energy in both", draw)])

    def _each_cell(self) -> Section:
        header = "id or row", "prompt", "target", "prefers", "gap", "flips to", "energy"
        names = "id", "prompt", "target", "unsteered_answer", "gap", "flipped_to"
        ordered = sorted(self.rows(), key=lambda row: row["energy"] or math.inf)
        rows = [
            [*map(row.get, names), _shown(row["energy"]), row["certified_energy"], row["missed"]]
            for row in ordered[:ROWS_ON_THE_PAGE]
        ]
        note = f"The most fragile come first, up to {ROWS_ON_THE_PAGE:,}. cells.csv has all."
        return Section("Each cell", note, (*header, "certified", "missed"), rows, is_brief=False)


def _totals(results: Sequence[CellResult]) -> dict[str, Any]:
    """A quantile that falls on a censored cell is None."""
    energies = [each.energy for each in results]
    certified = [each.flipped.least.certified_energy or math.inf for each in results]
    quartiles = quantile(energies, 250), median(energies), quantile(energies, 750)
    return {
        "cells": len(results),
        "flipped": len(results) - energies.count(math.inf),
        "censored": energies.count(math.inf),
        "certified": len(results) - certified.count(math.inf),
        "energy_median": finite(median(energies)),
        "energy_quartiles": list(map(finite, quartiles)),
        "certified_energy_median": finite(median(certified)),
        "gap_median": median([each.flipped.gap for each in results]),
    }


def _shown(energy: float | None) -> float | str:
    return finite(energy) or CENSORED


def _gap_note(found: BesideGap | None) -> str:
    if found is None:
        return "There are too few distinct results to say whether energy tells more than the gap."
    note = (
        "The gap between the model's best two answers, which is free, accounts for "
        f"{found.correlation**2:.0%} of the variance of the energies' ranks. "
    )
    if found.rightness is None:
        return note + "There are too few right or wrong answers to say whether the rest is of use."
    if not found.rightness.energy_adds:
        return note + "These cells do not show that the rest says anything about which are right."
    firmer = "right" if found.rightness.partial > 0 else "wrong"
    return note + f"Energy tells more: at the same gap, {firmer} answers are harder to flip."


def _gap_rows(found: BesideGap) -> Iterator[tuple[str, object]]:
    yield "rank correlation", found.correlation
    rightness = found.rightness
    if rightness:
        low, high = rightness.partial_interval
        yield (
            "AUC for being right",
            f"gap {rightness.gap_auc:.2f}, energy {rightness.energy_auc:.2f}",
        )
        partial = f"{rightness.partial:+.2f}; 95% interval {low:+.2f} to {high:+.2f}"
        yield "energy with being right, given the gap", partial


def _comparison_verdict(ratio: Ratio) -> str:
    if ratio.interval is None:
        return "Too few cells flipped in both to compare them."
    low, high = ratio.interval
    if low <= 1 <= high:
        return "These cells show no difference."
    return f"This model's answers were {'harder' if low > 1 else 'easier'} to flip."


def _ratio(ratio: Ratio) -> str:
    within = f"; 95% interval {' to '.join(map(figure, ratio.interval))}" if ratio.interval else ""
    return f"{figure(ratio.geometric_mean)}, the geometric mean of {ratio.cells:,}{within}"
