"""Reading, sealing and adjudicating large cohorts. No model runs, so the results are drawn."""

import json
import random
import resource
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from replaycert import Cohort, read_cells
from replaycert.audit.store import Store
from replaycert.certs.entries import Verdict
from replaycert.protocols.cohort.adjudication import adjudicate
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.protocols.frame.sealed_study import SealedStudy

SIZES = 10_000, 100_000


def measure(folder, size):
    with (folder / "cells.jsonl").open("w") as file:
        for n in range(size):
            prompt = (
                f"Question {n}: which of these is the right one?\nA. a\nB. b\nC. c\nD. d\nAnswer:"
            )
            print(
                json.dumps({"prompt": prompt, "target": "B", "candidates": list("ABCD")}), file=file
            )
    draw, verdict = random.Random(0), Verdict("committed", None, 1, bytes(32))
    runs = {
        n: RunFacts(
            f"{n:032x}", verdict, passes=draw.randrange(6, 40), energy=draw.uniform(0, 0.018)
        )
        for n in range(size)
    }
    times = [time.perf_counter()]
    cells = read_cells(folder / "cells.jsonl")
    times.append(time.perf_counter())
    sealed = Cohort(cells, folder / "out", store=folder / "store").seal()
    times.append(time.perf_counter())
    plan = SealedStudy(Store(folder / "store"), sealed.study_id).plan
    adjudication = adjudicate(plan, runs, [])
    times.append(time.perf_counter())
    reading, sealing, judging = (after - before for before, after in pairwise(times))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"{size:,} cells: read {reading:.1f} s, sealed and tables written {sealing:.1f} s, "
        f"adjudicated ({adjudication.status}) {judging:.1f} s; {peak:.0f} MB"
    )


if __name__ == "__main__":
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), size)
