"""The plots of `check` and `fit`."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from replaycert.protocols.check.figures import CheckFigures, Counts, JudgedCell
from replaycert.report.plots import AMBER, BLUE, GREY, PALE, bars, legend_above


def draw_counts(counts: Counts, cells: int, axes: Axes) -> None:
    lengths = {
        "steered": counts.steered,
        "unsteered": counts.unsteered,
        "random": round(fmean(counts.random), 1),
    }
    if counts.prompted is not None:
        lengths["system prompt"] = counts.prompted
    bars(axes, lengths, [BLUE, PALE, GREY, AMBER], unit=f"cells, of {cells:,}")
    axes.set_xlim(0, 1.12 * cells)


def draw_margins(judged: Sequence[JudgedCell], axes: Axes) -> None:
    """Each of the cells has a margin, both unsteered and steered."""
    for label, colour, passed in (("passes", BLUE, True), ("misses", AMBER, False)):
        some = [each for each in judged if each.steered.passed == passed]
        before = np.array([each.unsteered.margin for each in some])
        after = np.array([each.steered.margin for each in some])
        axes.scatter(before, after, s=14, color=colour, alpha=0.8, linewidths=0, label=label)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
    axes.set(xlabel="unsteered margin", ylabel="margin")
    legend_above(axes)


def draw_doses(figures: CheckFigures, heights: Sequence[float | None], axes: Axes) -> None:
    scales = [dose.scale for dose in figures.doses]
    axes.plot(scales, np.array(heights, dtype=float), color=BLUE, marker="o")
    axes.axvline(figures.scale, color=AMBER, linestyle="--", label="chosen")
    axes.set(xlabel="scale")
    legend_above(axes)
