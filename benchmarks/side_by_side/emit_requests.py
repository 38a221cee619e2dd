"""`emit`: seconds for a warm request on a new prompt, on the first cells of tiers.py's capitals."""

import json
from statistics import median
from typing import NamedTuple

from tiers import capital_cells

from side_by_side.bench import SIDES, in_turn
from side_by_side.floor import print_floor

WARM_UP = {"prompt": "2 + 2 =", "target": "5"}
"""It needs a search, and shares no prefix with the cells."""


class Request(NamedTuple):
    seconds: float
    is_committed: bool

    def __str__(self):
        return f"{self.seconds:.2f} s" + ("" if self.is_committed else " (not committed)")


def measure(bench, pairs_file, count):
    cells = capital_cells(json.loads(pairs_file.read_text()))[:count]
    for side in SIDES:
        bench.product(side).call("request", WARM_UP, "emit")
    bench.product("ours").call("take_matmuls", False)  # those of warming up
    requests = {side: [] for side in SIDES}
    for number, cell in enumerate(cells):
        for side in in_turn(SIDES, number):
            requests[side].append(Request(*bench.product(side).call("request", cell, "emit")))
        bench.peaks.call("sample")
        times = ", ".join(f"{side} {requests[side][-1]}" for side in SIDES)
        print(f"  {cell['prompt']} {cell['target']}: {times}", flush=True)
    for side in SIDES:
        committed = [request for request in requests[side] if request.is_committed]
        print(f"{side}: {len(committed)} of {len(cells)} committed")
    pairs = list(zip(requests["release"], requests["ours"], strict=True))
    print_times("all cells", pairs)
    # An abstention spends every tier's budget, so one can outweigh all the other cells.
    both = [
        (release, ours) for release, ours in pairs if release.is_committed and ours.is_committed
    ]
    if 0 < len(both) < len(pairs):
        print_times(f"the {len(both)} that both committed", both)
    print_floor(bench, len(cells), sum(request.seconds for request in requests["ours"]))


def print_times(which, pairs):
    for name, statistic in (("total", sum), ("median", median)):
        release = statistic([request.seconds for request, _ in pairs])
        ours = statistic([request.seconds for _, request in pairs])
        print(
            f"{which}, {name}: release {release:.2f} s, ours {ours:.2f} s; "
            f"{release / ours:.2f} times as fast"
        )
