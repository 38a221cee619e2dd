"""The parts that the reports of `study offset` and `explain` share."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from replaycert.abi.action import Array
from replaycert.protocols.methods.attribution import Weighing
from replaycert.protocols.methods.attribution_wire import COMPONENTS, downstream, update_name
from replaycert.report.plots import plot
from replaycert.report.section import Section

EXPLANATIONS = {
    "direct": "the direct path to the output",
    "random": "any direction of this norm",
}
"""The rival explanations that both studies weigh, in words."""
UPDATES_SHOWN = 3


def specific_reasons(weighing: Weighing, explanations: Mapping[str, str]) -> dict[str, str]:
    """A sentence that names the rival explanations, to replace the study's general one."""
    if isinstance(weighing.explained_by, str):
        return {"rejected": f"the gain is explained by {explanations[weighing.explained_by]}"}
    if weighing.standing:
        rivals = ", or ".join(explanations[name] for name in weighing.standing)
        return {
            "narrowed": f"downstream computation is needed, but {rivals} gives much of the gain"
        }
    return {}


def explanations_section(weighing: Weighing, explanations: Mapping[str, str]) -> Section:
    rows = [
        [explanations[name], share, "stands" if name in weighing.standing else "rejected"]
        for name, share in weighing.shares.items()
    ]
    note = f"The verdict on a mechanism: {weighing.mechanism.replace('_', ' ')}."
    header = "explanation", "share of the gain", "finding"
    return Section("Other explanations", note, header, rows)


def frozen_section(
    frozen: Mapping[str, float], blocks: range, *, bare: float, steered: float, unit: str
) -> Section:
    """`frozen` is what is left of `steered` with each update or group of `blocks` frozen."""
    singles = downstream(blocks.start, blocks.stop)
    worst = sorted(singles, key=lambda name: frozen[name])[:UPDATES_SHOWN]
    rows = [[name, value] for name, value in frozen.items() if name in worst or name not in singles]
    kept = np.array(
        [[frozen[update_name(component, block)] for block in blocks] for component in COMPONENTS]
    )
    lost = (steered - kept) / (abs(steered - bare) or 1)
    title = "Share of the gain lost when one update is frozen"
    chart = plot(title, partial(_draw_map, lost, blocks), height=2.0)
    note = "Updates held at their unsteered values: the three that matter most, and each group."
    return Section("Frozen updates", note, ("frozen", unit), rows, [chart])


def _draw_map(shares: Array, blocks: range, axes: Axes) -> None:
    """`shares` is [component, block]."""
    extent = blocks.start - 0.5, blocks.stop - 0.5, len(COMPONENTS) - 0.5, -0.5
    most = max(np.abs(shares).max(), 0.1)
    image = axes.imshow(shares, cmap="RdBu", vmin=-most, vmax=most, extent=extent, aspect="auto")
    axes.figure.colorbar(image, ax=axes)
    axes.set(xlabel="block", yticks=range(len(COMPONENTS)), yticklabels=COMPONENTS)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
