"""A study's plots, as PNG data for a page to embed."""

import io
from base64 import b64encode
from collections.abc import Callable, Mapping
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

BLUE, PALE, AMBER, RED, GREY = "#1f6fb2", "#9cc3e4", "#e09f1f", "#c0392b", "#8a8f98"


class Plot(NamedTuple):
    title: str
    png: str


def plot(title: str, draw: Callable[[Axes], None], height: float = 3.1) -> Plot:
    figure = Figure(figsize=(4.8, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=160, metadata={"Software": None})
    return Plot(title, b64encode(data.getvalue()).decode())


def bars(axes: Axes, counts: Mapping[str, float], colours: list[str], unit: str = "cells") -> None:
    axes.bar_label(axes.barh(list(counts), list(counts.values()), color=colours), padding=3)
    axes.invert_yaxis()
    axes.set(xlabel=unit, xlim=(0, 1.12 * max(1, *counts.values())))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
