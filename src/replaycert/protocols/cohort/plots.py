"""A cohort's plots."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from replaycert.certs.protocol import Protocol
from replaycert.protocols.cohort.panels import Cascade, PanelFigures, Transfer
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.protocols.cohort.summary import Summary
from replaycert.report.plots import (
    AMBER,
    BLUE,
    GREY,
    PALE,
    RED,
    Plot,
    bars,
    legend_above,
    nothing,
    plot,
)

FAR_OFF = 4
"""A limit so many times the largest energy would squeeze every reply into a few bars."""


def plots(
    summary: Summary, figures: PanelFigures | None, protocol: Protocol, cells: Sequence[RunFacts]
) -> Iterator[Plot]:
    yield plot("Coverage", partial(_coverage, summary))
    yield plot("Certifying tier", partial(_tiers, summary))
    yield plot("Energy of steered cells", partial(_energy, summary, cells))
    yield plot("Margin in FP32 against BF16", partial(_margins, protocol, cells))
    if summary.replies:
        yield plot("Steered steps of each reply", partial(_steered_steps, cells))
    if isinstance(figures, Transfer):
        yield plot("Actions that certify, by context", partial(_transfer, figures.matrix))
    if isinstance(figures, Cascade):
        yield plot("Median cost of the cascade, as a ratio", partial(_costs, figures))


def _coverage(summary: Summary, axes: Axes) -> None:
    counts = {
        "steered": summary.steered,
        "needed no steering": summary.unsteered,
        "abstained": summary.abstained,
        "failed closed": summary.failed_closed,
        "not yet run": summary.missing,
    }
    bars(axes, counts, [BLUE, PALE, AMBER, RED, GREY])


def _tiers(summary: Summary, axes: Axes) -> None:
    counts = {"no search" if t == "0" else f"tier {t}": n for t, n in summary.tiers.items()}
    bars(axes, counts, [PALE, BLUE, BLUE, BLUE])


def _energy(summary: Summary, cells: Sequence[RunFacts], axes: Axes) -> None:
    energies = [cell.energy for cell in cells if cell.energy]
    if not energies:
        nothing(axes, "No cell was steered.")
        return
    limit = summary.criteria.energy_p99
    if "energy_p99" not in summary.tested:
        axes.hist(energies, bins=30, range=(0, max(energies)), color=BLUE)
        axes.plot([], [], " ", label="P99 is not tested")
    elif summary.replies and limit > FAR_OFF * max(energies):
        axes.hist(energies, bins=30, range=(0, max(energies)), color=BLUE)
        axes.plot([], [], " ", label=f"the limit for P99, {limit:g}, is off the scale")
    else:
        axes.hist(energies, bins=30, range=(0, max(limit, *energies)), color=BLUE)
        axes.axvline(limit, color=RED, linestyle="--", label="limit for P99")
    axes.set(xlabel="energy", ylabel="cells")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    legend_above(axes)


def _steered_steps(cells: Sequence[RunFacts], axes: Axes) -> None:
    steps = [cell.steered_steps for cell in cells if cell.steered_steps is not None]
    if not steps:
        nothing(axes, "No reply was committed.")
        return
    counts = np.bincount(steps)
    axes.bar(range(len(counts)), counts, color=[PALE] + [BLUE] * (len(counts) - 1))
    axes.set(xlabel="steered steps", ylabel="replies")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _margins(protocol: Protocol, cells: Sequence[RunFacts], axes: Axes) -> None:
    listed = [cell for cell in cells if None not in (cell.margin_fp32, cell.margin_bf16)]
    if not listed:
        nothing(axes, "No cell that was replayed has a margin over a rival.")
        return
    certified = [cell for cell in listed if cell.witness]
    missed = [cell for cell in listed if not cell.witness]
    for label, colour, group in (("certified", BLUE, certified), ("last miss", AMBER, missed)):
        if group:
            fp32 = np.array([cell.margin_fp32 for cell in group])
            bf16 = np.array([cell.margin_bf16 for cell in group])
            axes.scatter(fp32, bf16, s=14, color=colour, alpha=0.7, linewidths=0, label=label)
    needed = protocol.gates.margin
    axes.axline((needed, needed), slope=1, color=GREY, linewidth=0.6)
    axes.axvline(needed, color=RED, linestyle="--", linewidth=0.8, label="threshold")
    axes.axhline(needed, color=RED, linestyle="--", linewidth=0.8)
    axes.set(xlabel="FP32 margin", ylabel="BF16 margin")
    legend_above(axes)


def _transfer(matrix: list[list[int]], axes: Axes) -> None:
    axes.imshow(matrix, cmap="Blues", vmin=0)
    if len(matrix) <= 12:
        for (row, column), count in np.ndenumerate(matrix):
            colour = "white" if count > np.max(matrix) / 2 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    axes.set(xlabel="replayed in context", ylabel="found in context")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))


def _costs(cascade: Cascade, axes: Axes) -> None:
    for arm, ratios in cascade.cost_against.items():
        windows = [ratio.label for ratio in ratios]
        axes.semilogy(windows, [ratio.median for ratio in ratios], marker="o", label=arm)
    axes.axhline(1, color=GREY, linewidth=0.6)
    axes.set(xlabel="Utilities that share one frame", ylabel="cascade / other solver")
    legend_above(axes)
