"""A study's plots: PNG for a page to embed, and SVG for a paper."""

import io
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from replaycert.audit.private_file import private_folder, write_private

BLUE, PALE, AMBER, RED, GREY = "#1f6fb2", "#9cc3e4", "#e09f1f", "#c0392b", "#8a8f98"
FOLDER = "plots"


class Plot(NamedTuple):
    title: str
    png: str
    svg: bytes


def plot(title: str, draw: Callable[[Axes], None], height: float = 3.1) -> Plot:
    figure = Figure(figsize=(4.8, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=160, metadata={"Software": None})
    figure.set_layout_engine("none")  # it is laid out now, and that is the slow part
    figure.savefig(svg, format="svg", metadata={"Title": title, "Creator": None, "Date": None})
    return Plot(title, b64encode(png.getvalue()).decode(), svg.getvalue())


def save_plots(out: Path, plots: Iterable[Plot]) -> None:
    """Each is named for its place on the page and its title."""
    for number, each in enumerate(plots, start=1):
        name = "-".join(re.findall(r"[a-z0-9]+", each.title.lower()))
        private_folder(out / FOLDER)
        write_private(out / FOLDER / f"{number}-{name}.svg", each.svg)


def bars(axes: Axes, counts: Mapping[str, float], colours: list[str], unit: str = "cells") -> None:
    axes.bar_label(axes.barh(list(counts), list(counts.values()), color=colours), padding=3)
    axes.invert_yaxis()
    axes.set(xlabel=unit, xlim=(0, 1.12 * max(1, *counts.values())))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def legend_above(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)


def nothing(axes: Axes, why: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, why, ha="center", color=GREY)
