"""One model's row in docs/results.md: how often it can be steered, why, and in what memory.

    python benchmarks/models.py FOLDER COUNTRY_CAPITAL_JSON MODEL

No run has a deadline, so the counts do not depend on the machine. FOLDER keeps the store and
the cohorts, so a repeated command continues.
"""

import gc
import json
import resource
import sys
from pathlib import Path

import numpy as np
import torch
from tiers import DEFAULT, wrong_capitals
from transformers import AutoModelForCausalLM

from replaycert import Cohort, Runtime
from replaycert.protocols.methods.norms import with_norms
from replaycert.wire.v1 import default_layers

sys.path.append(str(Path(__file__).parents[1]))
from tests import plain

CELLS = 20
WIDER = with_norms(DEFAULT, 1.5)
OUTLIERS = 5


def main(folder, pairs_file, model):
    cells = wrong_capitals(json.loads(Path(pairs_file).read_text()), CELLS, seed=0)
    out = Path(folder, model.replace("/", "--"))
    with Runtime(model, store=Path(folder, "store")) as runtime:
        committed = {}
        for protocol in WIDER, DEFAULT:
            committed[protocol] = commits(runtime, cells, protocol, out / protocol.name)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"peak memory: {peak / 1e9:.1f} GB")
        print_reach(runtime, cells)
    gc.collect()
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    distances = [distance(stock, each) for each in committed[DEFAULT] or committed[WIDER]]
    if distances:
        print(f"FP32 scores are within {max(distances):.1g} of stock")


def commits(runtime, cells, protocol, out):
    summary = Cohort(cells, out, model=runtime, protocol=protocol).run()
    print(f"{protocol.name}: {summary.committed} of {CELLS}, by tier {summary.tiers}", flush=True)
    rows = map(json.loads, (out / "cells.jsonl").read_text().splitlines())
    return [runtime.outcome(row["run_id"]) for row in rows if row["status"] == "committed"]


def print_reach(runtime, cells):
    """How far the target's first token is behind, and what the limits can buy, to first order."""
    gaps, gains, shares = [], [], []

    def look(probe, budget):
        slacks = (yield probe.read(np.zeros(probe.shape))).slacks
        gradient = yield probe.gradient(np.arange(len(slacks)) == 0)
        gaps.append(-slacks[0])
        gains.append(np.linalg.norm(gradient) * np.sqrt(probe.limits.prompt_energy))

    for cell in cells:
        ports = default_layers(runtime.certify(cell, finders=[look]).model.depth)
        for hidden in runtime.read(cell, blocks=ports).hidden.values():
            squares = np.sort(hidden[-1] ** 2)
            shares.append(squares[-OUTLIERS:].sum() / squares.sum())
    print(
        f"at the median: {np.median(gaps):.1f} nats behind, {np.median(gains):.1f} within reach; "
        f"{OUTLIERS} dimensions hold {np.median(shares):.0%} of the residual's squared norm",
        flush=True,
    )


def distance(stock, outcome):
    expected = plain.scores(stock, outcome.prompt_ids, outcome.candidate_ids, outcome.action)
    return max(abs(a - b) for a, b in zip(expected, outcome.certificate.fp32.scores, strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
