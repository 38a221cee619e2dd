"""Seconds for a certified two-digit `select` cell: plain hooks, nnsight and ReplayCert.

The arms take turns in one process, so a noisy machine slows them alike. This
needs the `backends` extra and about 16 GB.
"""

import json
import tempfile
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from statistics import mean

import torch
from plain_search import Context, Hooks, Nnsight

from replaycert import Cohort, Runtime, load_protocol
from replaycert.defaults import MODEL

CELLS = Path(__file__).parents[1] / "examples/two-digit.jsonl"
SELECT = load_protocol("default").extend(name="select", utility="select")
SAMPLE = (5,)
"""Which cells of each context the slow arms run."""
REPLAYS = 3, 2
"""Passes that a cell needs in FP32 (certificate, permutation, final) and in BF16."""


def timed(call, *arguments):
    began = time.perf_counter()
    return call(*arguments), time.perf_counter() - began


def floor(models):
    """The time to read every weight once for each replay, at the best rate seen."""
    weights = torch.ones(sum(p.numel() for p in models[0].parameters()))
    once = min(timed(weights.sum)[1] for _ in range(10))
    return once * (REPLAYS[0] + REPLAYS[1] / 2)


def main(folder):
    cells = [json.loads(line) for line in CELLS.read_text().splitlines()]
    plain = {"hooks": Hooks(MODEL), "nnsight": Nnsight(MODEL)}
    runtime = Runtime(store=folder / "store", protocol=SELECT)
    warm_up = cells[0] | {"prompt": "A number:"}
    runtime.run(warm_up)
    for backend in plain.values():
        Context(backend, warm_up["prompt"], warm_up["candidates"])
    per_cell, per_request = defaultdict(list), defaultdict(list)
    for number, (prompt, group) in enumerate(groupby(cells, lambda cell: cell["prompt"])):
        group = list(group)
        sample = [group[(index + 3 * number) % len(group)] for index in SAMPLE]
        for name, backend in plain.items():
            context, setup = timed(Context, backend, prompt, group[0]["candidates"])
            found, seconds = zip(*(timed(context.search, c["target"]) for c in sample), strict=True)
            per_cell[name].append(mean(seconds) + setup / len(group))
            per_request[name] += [setup + each for each in seconds]
            print(
                f"context {number}, {name}: {mean(seconds):.1f} s; energy and updates {found}",
                flush=True,
            )
        for cell in sample:
            runtime._runner.states.clear()
            outcome, seconds = timed(runtime.run, cell)
            per_request["replaycert"].append(
                seconds if outcome.status == "committed" else float("inf")
            )
        if number == 1:  # midway, and as one cohort, so that the weights are prepared once
            summary = Cohort(cells, folder / "out", protocol=SELECT, store=folder / "store").run()
            per_cell["replaycert"].append(summary.seconds_per_cell)
            print(f"{summary.committed} of {summary.cells} committed", flush=True)
    for what, arms in (("a cell of 32", per_cell), ("one request on a new context", per_request)):
        means = {name: mean(values) for name, values in arms.items()}
        ratio = min(means["hooks"], means["nnsight"]) / means["replaycert"]
        print(f"{what}: {', '.join(f'{n} {s:.2f} s' for n, s in means.items())}; {ratio:.1f} times")
    print(f"floor: {floor(plain['hooks'].models):.2f} s a cell")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
