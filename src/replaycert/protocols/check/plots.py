"""The plots of `check` and `fit`."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes

from replaycert.protocols.check.figures import Figures, JudgedCell, count_passed
from replaycert.report.plots import AMBER, BLUE, GREY, PALE, bars, legend_above


def draw_passes(figures: Figures, axes: Axes) -> None:
    tally = figures.tally
    counts = {
        "steered": tally.passed,
        "unsteered": tally.unsteered,
        "random": fmean(figures.random),
    }
    if figures.prompted:
        counts["system prompt"] = count_passed(figures.prompted)
    bars(axes, counts, [BLUE, PALE, GREY, AMBER])


def draw_margins(judged: Sequence[JudgedCell], axes: Axes) -> None:
    for label, colour, passed in (("passes", BLUE, True), ("misses", AMBER, False)):
        some = [each for each in judged if each.steered.passed == passed]
        before = [fmean(each.unsteered.standing) for each in some]
        after = [fmean(each.steered.standing) for each in some]
        axes.scatter(before, after, s=14, color=colour, alpha=0.8, linewidths=0, label=label)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
    axes.set(xlabel="unsteered", ylabel="steered")
    legend_above(axes)


def draw_doses(figures: Figures, heights: Sequence[float], axes: Axes) -> None:
    axes.plot([dose.scale for dose in figures.doses], heights, color=BLUE, marker="o")
    axes.axvline(figures.scale, color=AMBER, linestyle="--", label="chosen")
    axes.set(xlabel="scale")
    legend_above(axes)
