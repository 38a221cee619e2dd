"""`select`: seconds for a committed two-digit cell, in one cohort on each side."""

import json

from side_by_side.bench import ROOT, SIDES, in_turn
from side_by_side.floor import print_floor

TURNS = 2


def two_digit_cells(count):
    """Four contexts of 32, one after another."""
    lines = (ROOT / "examples/two-digit.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[:count]]


def measure(bench, count):
    cells = two_digit_cells(count)
    seconds = dict.fromkeys(SIDES, 0.0)
    for number in range(TURNS):
        for side in in_turn(SIDES, number):
            taken, committed = bench.product(side).call("run_cohort", cells)
            seconds[side] += taken
            print(
                f"{side}: {taken / len(cells):.3f} s a cell, {committed} of {len(cells)} committed"
            )
        bench.peaks.call("sample")
    print(f"ours takes {seconds['ours'] / seconds['release']:.2f} of the release's time")
    print_floor(bench, TURNS * len(cells), seconds["ours"])
