"""The flip study's plots. A censored cell is never drawn as if it had been measured."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from replaycert.protocols.flip.results import CellResult
from replaycert.report.plots import AMBER, BLUE, GREY, PALE, legend_above, nothing

COLOURS = {"right": BLUE, "wrong": AMBER}
Groups = Mapping[str, Sequence[CellResult]]


def draw_curves(groups: Groups, axes: Axes) -> None:
    """A curve stops short of the top by its share of censored cells."""
    flipped = [r.energy for group in groups.values() for r in group if math.isfinite(r.energy)]
    if not flipped:
        nothing(axes, "No cell flipped.")
        return
    left, right = min(flipped) / 1.5, max(flipped) * 1.5
    for name, group in groups.items():
        energies = sorted(each.energy for each in group if math.isfinite(each.energy))
        shares = np.arange(len(energies) + 1) / len(group)
        axes.step(
            [left, *energies, right],
            [*shares, shares[-1]],
            where="post",
            color=COLOURS.get(name, GREY),
            label=f"{name} ({len(group):,})",
        )
    axes.set(xscale="log", xlabel="energy", ylabel="cells flipped", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_above(axes)


def draw_against_gap(groups: Groups, ceiling: float, axes: Axes) -> None:
    for name, group in groups.items():
        points = [(each.flipped.gap, each.energy) for each in group]
        _scatter(axes, points, ceiling, COLOURS.get(name, GREY), name)
    axes.set(yscale="log", xlabel="gap between the best two answers", ylabel="energy")
    legend_above(axes)


def draw_pairs(pairs: Sequence[tuple[CellResult, CellResult]], ceiling: float, axes: Axes) -> None:
    for name, colour, is_same in (("same answer", BLUE, True), ("other answer", GREY, False)):
        some = [(b.energy, a.energy) for a, b in pairs if (a.preferred == b.preferred) == is_same]
        _scatter(axes, some, ceiling, colour, name)
    energies = [min(each.energy, ceiling) for pair in pairs for each in pair]
    ends = min(energies) / 1.5, max(energies) * 1.5
    axes.plot(ends, ends, color=GREY, linewidth=0.6)
    axes.set(xscale="log", yscale="log", xlabel="the other model", ylabel="this model")
    legend_above(axes)


def draw_scan(by_layer: Mapping[int, Sequence[float]], together: float, axes: Axes) -> None:
    """`together` is the same cells' median with all the ports."""
    for energies in zip(*by_layer.values(), strict=True):
        axes.plot(list(by_layer), energies, color=PALE, linewidth=0.7, marker=".", markersize=3)
    medians = [np.median(energies) for energies in by_layer.values()]
    axes.plot(list(by_layer), medians, color=BLUE, marker="o", label="median")
    axes.axhline(together, color=AMBER, linestyle="--", label="all ports")
    axes.set(yscale="log", xlabel="block", ylabel="energy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_above(axes)


def _scatter(
    axes: Axes, points: Sequence[tuple[float, float]], ceiling: float, colour: str, label: str
) -> None:
    """A censored cell is a hollow triangle at the ceiling."""
    array = np.reshape(points, (-1, 2))
    is_measured = np.isfinite(array).all(axis=1)
    x, y = array[is_measured].T
    axes.scatter(x, y, s=14, color=colour, alpha=0.8, linewidths=0, label=label)
    x, y = np.nan_to_num(array[~is_measured], posinf=ceiling).T
    axes.scatter(x, y, s=22, marker="^", facecolors="none", edgecolors=colour)
