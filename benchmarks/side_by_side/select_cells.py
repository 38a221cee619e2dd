"""`select`: seconds for a committed two-digit cell, in one cohort on each side."""

import json
import math

from side_by_side.bench import ROOT, SIDES, in_turn
from side_by_side.floor import print_floor

CELLS_A_TURN = 8


def two_digit_cells(count):
    """Four contexts of 32, one after another."""
    lines = (ROOT / "examples/two-digit.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[:count]]


def measure(bench, count):
    cells = two_digit_cells(count)
    for side in SIDES:
        bench.product(side).begin("run_cohort", cells)
    bench.product("ours").call("take_matmuls", False)  # those of loading
    seconds = dict.fromkeys(SIDES, 0.0)
    for number, first in enumerate(range(0, len(cells), CELLS_A_TURN)):
        done = min(first + CELLS_A_TURN, len(cells))
        for side in in_turn(SIDES, number):
            seconds[side] += bench.product(side).resume(done)
        bench.peaks.call("sample")
    for side in SIDES:
        committed = bench.product(side).resume(math.inf)
        each = seconds[side] / len(cells)
        print(f"{side}: {each:.3f} s a cell, {committed} of {len(cells)} committed")
    print(f"ours takes {seconds['ours'] / seconds['release']:.2f} of the release's time")
    print_floor(bench, len(cells), seconds["ours"])
