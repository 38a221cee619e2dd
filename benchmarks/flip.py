"""Whether the flip study's least energies depend on the seed, or on how long it searches.

    python benchmarks/flip.py FOLDER MMLU_CSV

FOLDER keeps the store and the reports, so a repeated command continues.
"""

import json
import sys
from pathlib import Path

import numpy as np

from replaycert import Runtime, read_cells, study_flip

CELLS = 20


def main(folder, file):
    folder, cells = Path(folder), read_cells(file, limit=CELLS)
    with Runtime(store=folder / "store") as runtime:

        def energies(name, **search):
            study_flip(cells, folder / name, scan=0, model=runtime, **search)
            rows = (folder / name / "cells.jsonl").read_text("utf-8").splitlines()
            return np.array([json.loads(row)["energy"] or np.inf for row in rows])

        first, second = energies("seed-0"), energies("seed-1", seed=1)
        apart = np.maximum(first, second) / np.minimum(first, second) - 1
        print(f"two seeds: {(first == second).sum()} of {CELLS} energies are the same number")
        print(f"  {(apart <= 0.05).sum()} agree within 5%; the worst differ by {apart.max():.2%}")
        longer = energies("ten-starts", starts=10)
        print(f"ten starts: the median falls by {1 - np.median(longer) / np.median(first):.2%}")
        print(f"  one cell by {(1 - longer / first).max():.2%}; {(longer > first).sum()} rose")


if __name__ == "__main__":
    main(*sys.argv[1:])
