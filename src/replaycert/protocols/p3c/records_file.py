"""One split's P3C records from any tool, as CSV."""

import csv
import math
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from replaycert.errors import BadInput
from replaycert.formats.rows import named_rows
from replaycert.protocols.p3c.effects import Margins
from replaycert.protocols.p3c.family import BUCKET, CANDIDATES, DIRECTIONS, STATES

MARGINS = "margin_patched", "margin_clean_a", "margin_clean_b"
COLUMNS = ("candidate", "state", "direction", "layer", "control", "replicate", *MARGINS)

Place = tuple[int, int, int]
"""State, direction and layer."""
Bucket = dict[tuple[str, int], list[float]]


def read_records(path: Path, encoding: str = "utf-8") -> dict[str, Margins]:
    """Each candidate's margins, for the states that have both directions."""
    buckets: defaultdict[str, defaultdict[Place, Bucket]] = defaultdict(lambda: defaultdict(dict))
    try:
        for number, row in named_rows(path, encoding, COLUMNS):
            try:
                name, place, record, margins = _parsed(row)
                if buckets[name][place].setdefault(record, margins) is not margins:
                    raise BadInput("it repeats an earlier record")
            except BadInput as error:
                raise BadInput(f"row {number}: {error}") from error
        if not buckets:
            raise BadInput("it holds no records")
        used = {name: sorted({place[2] for place in found}) for name, found in buckets.items()}
        if (low := min(used.values())) != (high := max(used.values())):
            raise BadInput(f"one set of layers must serve every candidate, not {low} and {high}")
        return {name: _stacked(name, found) for name, found in buckets.items()}
    except (BadInput, csv.Error) as error:
        raise BadInput(f"{path}: {error}") from error


def _parsed(row: dict[str, str]) -> tuple[str, Place, tuple[str, int], list[float]]:
    if row["candidate"] not in CANDIDATES:
        raise BadInput(f"{row['candidate']!r} is no candidate, such as {next(iter(CANDIDATES))}")
    if row["direction"] not in DIRECTIONS:
        raise BadInput(f"the direction is {' or '.join(DIRECTIONS)}, not {row['direction']!r}")
    is_random = row["control"] == "matched_random"
    record = row["control"], _whole(row, "replicate") if is_random else 0
    if record not in BUCKET:
        controls = ", ".join(dict(BUCKET))
        raise BadInput(f"the control is one of {controls}, with random replicates 0 to 31")
    if (state := _whole(row, "state")) not in STATES:
        raise BadInput(f"the state is 0 to 15, not {state}")
    place = state, DIRECTIONS.index(row["direction"]), _whole(row, "layer")
    return row["candidate"], place, record, [_number(row, column) for column in MARGINS]


def _number(row: dict[str, str], column: str) -> float:
    try:
        value = float(row[column])
    except ValueError:
        value = math.nan
    if not abs(value) < 1e100:
        raise BadInput(f"{column} is {row[column]!r}, not a finite number with a decimal point")
    return value


def _whole(row: dict[str, str], column: str) -> int:
    if not (value := _number(row, column)).is_integer():
        raise BadInput(f"{column} is {row[column]!r}, not a whole number")
    return int(value)


def _stacked(name: str, buckets: dict[Place, Bucket]) -> Margins:
    layers, measured = sorted({place[2] for place in buckets}), {place[:2] for place in buckets}
    for (state, direction), layer in product(sorted(measured), layers):
        bucket = buckets.get((state, direction, layer), {})
        if missing := [record for record in BUCKET if record not in bucket]:
            raise BadInput(
                f"the bucket of {name}, state {state}, {DIRECTIONS[direction]}, layer {layer} is "
                f"incomplete: it has {len(bucket)} of {len(BUCKET)} records, and no {missing[0][0]}"
                + (f" {missing[0][1]}" if missing[0][0] == "matched_random" else "")
            )
    states = [state for state in STATES if {(state, 0), (state, 1)} <= measured]
    rows = [
        buckets[place][record] for place in product(states, (0, 1), layers) for record in BUCKET
    ]
    return np.reshape(rows, (len(states), 2, len(layers), len(BUCKET), 3))
