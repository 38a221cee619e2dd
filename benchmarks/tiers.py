"""What each tier of `default` adds, and how small `--least-energy` makes an action.

    python benchmarks/tiers.py FOLDER COUNTRY_CAPITAL_JSON [COHORT ...]

The cohorts are `capitals`, `hard` and `least-energy`. All three run unless some are named.
FOLDER keeps the store and the reports, so a repeated command continues, and drift.py can follow.
"""

import json
import random
import sys
from pathlib import Path

from replaycert import Cohort, load_protocol, read_cells

TWO_DIGIT = Path(__file__).parents[1] / "examples/two-digit.jsonl"
DEFAULT = load_protocol("default")
SELECT = DEFAULT.extend(name="select", utility="select")
TIGHT = DEFAULT.extend(name="tight", limits={"energy": 0.008})


def wrong_capitals(pairs, count, seed, keep=lambda capital: True):
    draw, capitals = random.Random(seed), [pair["output"] for pair in pairs if keep(pair["output"])]
    return [
        {"prompt": f"The capital of {pair['input']} is", "target": draw.choice(capitals)}
        for pair in draw.sample(pairs, count)
    ]


def capital_cells(pairs):
    return wrong_capitals(pairs, 100, seed=0)


def main(folder, pairs_file, *names):
    pairs = json.loads(Path(pairs_file).read_text())
    cohorts = {
        "capitals": (capital_cells(pairs), DEFAULT),
        "hard": (wrong_capitals(pairs, 24, seed=1, keep=lambda capital: " " in capital), TIGHT),
        "least-energy": (read_cells(TWO_DIGIT), SELECT.for_least_energy()),
    }
    for name in names or cohorts:
        cells, protocol = cohorts[name]
        s = Cohort(cells, Path(folder, name), protocol=protocol, store=Path(folder, "store")).run()
        print(
            f"{name}: {s.committed} of {s.cells} committed, by tier {s.tiers}, "
            f"median energy {s.energy_median:.4f}, {s.seconds_per_cell:.1f} s a cell",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
