"""`emit`: seconds for a warm request on a new prompt, on the first cells of tiers.py's capitals."""

import json
from statistics import median

from tiers import capital_cells

from side_by_side.bench import SIDES, in_turn
from side_by_side.floor import print_floor

WARM_UP = {"prompt": "On a clear day the sky is", "target": "green"}
"""It needs a search, and shares no prefix with the cells."""


def measure(bench, pairs_file, count):
    cells = capital_cells(json.loads(pairs_file.read_text()))[:count]
    for side in SIDES:
        bench.product(side).call("request", WARM_UP, "emit")
    bench.product("ours").call("take_matmuls")  # those of warming up
    seconds, committed = {side: [] for side in SIDES}, dict.fromkeys(SIDES, 0)
    for number, cell in enumerate(cells):
        for side in in_turn(SIDES, number):
            taken, is_committed = bench.product(side).call("request", cell, "emit")
            seconds[side].append(taken)
            if is_committed:
                committed[side] += 1
        bench.peaks.call("sample")
        times = ", ".join(f"{side} {seconds[side][-1]:.2f} s" for side in SIDES)
        print(f"  {cell['prompt']} {cell['target']}: {times}", flush=True)
    for side in SIDES:
        print(
            f"{side}: {sum(seconds[side]):.2f} s in all, median {median(seconds[side]):.3f} s, "
            f"{committed[side]} of {len(cells)} committed"
        )
    release, ours = seconds["release"], seconds["ours"]
    print(
        f"ours is {sum(release) / sum(ours):.2f} times as fast in all, "
        f"and {median(release) / median(ours):.2f} times at the median"
    )
    print_floor(bench, len(cells), sum(ours))
