"""One model's row of docs/results.md: its coverage, its agreement with stock, and its memory.

    python benchmarks/models.py FOLDER COUNTRY_CAPITAL_JSON MODEL

FOLDER keeps the store and each result, so a repeated command continues.
"""

import gc
import json
import resource
import sys
from pathlib import Path

import torch
from tiers import wrong_capitals
from transformers import AutoModelForCausalLM

from replaycert import Runtime

sys.path.append(str(Path(__file__).parents[1]))
from tests import plain

CELLS, SECONDS = 20, 60


def main(folder, pairs_file, model):
    cells = wrong_capitals(json.loads(Path(pairs_file).read_text()), CELLS, seed=0)
    results = Path(folder, model.replace("/", "--") + ".jsonl")
    with Runtime(model, store=Path(folder, "store")) as runtime:
        rows = list(map(json.loads, results.read_text().splitlines())) if results.exists() else []
        for cell in cells[len(rows) :]:
            runtime.load()  # so that no cell's minute pays for it
            outcome = runtime.run(cell, deadline=SECONDS)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            rows.append({"run_id": outcome.run_id, "status": outcome.status, "peak": peak})
            with results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
        done = [runtime.outcome(row["run_id"]) for row in rows if row["status"] == "committed"]
    peak = max(row["peak"] for row in rows)
    threads = torch.get_num_threads()
    print(
        f"{model}: {len(done)} of {CELLS} on {threads} thread(s); {peak / 1e9:.1f} GB", flush=True
    )
    gc.collect()
    if done:
        stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        print(f"FP32 scores are within {max(distance(stock, each) for each in done):.1g} of stock")


def distance(stock, outcome):
    expected = plain.scores(stock, outcome.prompt_ids, outcome.candidate_ids, outcome.action)
    return max(abs(a - b) for a, b in zip(expected, outcome.certificate.fp32.scores, strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
