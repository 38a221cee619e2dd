"""One split's P3C records from any tool, as CSV."""

import csv
import math
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaycert.errors import BadInput
from replaycert.formats.cells.table import table_rows
from replaycert.formats.text_file import read_lines
from replaycert.protocols.p3c.effects import Margins
from replaycert.protocols.p3c.wire import (
    BUCKET,
    DIRECTION_INDICES,
    DIRECTIONS,
    HYPOTHESES,
    SYMBOL_INDICES,
    BucketRecord,
)

COLUMNS = (
    "candidate",
    "state",
    "direction",
    "layer",
    "control",
    "replicate",
    "margin_patched",
    "margin_clean_a",
    "margin_clean_b",
)


class _Place(NamedTuple):
    """Of a bucket, within one hypothesis."""

    symbol_index: int
    direction: int
    layer: int


class _RecordRow(NamedTuple):
    hypothesis: str
    place: _Place
    record: BucketRecord
    patched: float
    clean_a: float
    clean_b: float


_RowsByBucket = dict[_Place, dict[BucketRecord, _RecordRow]]


def read_records(path: Path, encoding: str = "utf-8") -> dict[str, Margins]:
    """Each hypothesis's margins, for the symbols that have both directions."""
    try:
        by_hypothesis = _read_buckets(path, encoding)
        if not by_hypothesis:
            raise BadInput("it holds no records")
        layer_sets = [_layers(buckets) for buckets in by_hypothesis.values()]
        low, high = min(layer_sets), max(layer_sets)
        if low != high:
            raise BadInput(f"one set of layers must serve every candidate, not {low} and {high}")
        for name, buckets in by_hypothesis.items():
            _require_complete(name, buckets)
        return {name: _margins(buckets) for name, buckets in by_hypothesis.items()}
    except (BadInput, csv.Error) as error:
        raise BadInput(f"{path}: {error}") from error


def _read_buckets(path: Path, encoding: str) -> dict[str, _RowsByBucket]:
    by_hypothesis: defaultdict[str, _RowsByBucket] = defaultdict(dict)
    for line in table_rows(read_lines(path, encoding), ",", frozenset(COLUMNS).issubset):
        number = line.number
        try:
            fields = line.parse()
            if not fields.keys() >= {*COLUMNS}:
                raise BadInput(f"the header must name each of these columns: {', '.join(COLUMNS)}")
            row = _parse({name: text.strip() for name, text in fields.items()})
        except BadInput as error:
            raise BadInput(f"row {number}: {error}") from error
        bucket = by_hypothesis[row.hypothesis].setdefault(row.place, {})
        if row.record in bucket:
            raise BadInput(f"row {number}: it repeats an earlier record")
        bucket[row.record] = row
    return by_hypothesis


def _parse(fields: dict[str, str]) -> _RecordRow:
    name, direction, control = fields["candidate"], fields["direction"], fields["control"]
    if name not in HYPOTHESES:
        raise BadInput(f"{name!r} is no candidate, such as {next(iter(HYPOTHESES))}")
    if direction not in DIRECTIONS:
        raise BadInput(f"the direction is {' or '.join(DIRECTIONS)}, not {direction!r}")
    replicate = _whole(fields, "replicate") if control == "matched_random" else 0
    record = BucketRecord(control, replicate)
    if record not in BUCKET:
        controls = ", ".join(each.control for each in BUCKET if each.replicate == 0)
        raise BadInput(f"the control is one of {controls}, with random replicates 0 to 31")
    index = _whole(fields, "state")
    if index not in SYMBOL_INDICES:
        raise BadInput(f"the state is 0 to 15, not {index}")
    return _RecordRow(
        hypothesis=name,
        place=_Place(index, DIRECTIONS.index(direction), _whole(fields, "layer")),
        record=record,
        patched=_number(fields, "margin_patched"),
        clean_a=_number(fields, "margin_clean_a"),
        clean_b=_number(fields, "margin_clean_b"),
    )


def _number(fields: dict[str, str], column: str) -> float:
    try:
        value = float(fields[column])
    except ValueError:
        value = math.nan
    if not abs(value) < 1e100:
        raise BadInput(f"{column} is {fields[column]!r}, not a finite number with a decimal point")
    return value


def _whole(fields: dict[str, str], column: str) -> int:
    value = _number(fields, column)
    if not value.is_integer():
        raise BadInput(f"{column} is {fields[column]!r}, not a whole number")
    return int(value)


def _layers(buckets: _RowsByBucket) -> list[int]:
    return sorted({place.layer for place in buckets})


def _require_complete(name: str, buckets: _RowsByBucket) -> None:
    """A symbol and direction with any record needs every record, at every layer."""
    begun = sorted({(place.symbol_index, place.direction) for place in buckets})
    for (index, direction), layer in product(begun, _layers(buckets)):
        bucket = buckets.get(_Place(index, direction, layer), {})
        missing = [record for record in BUCKET if record not in bucket]
        if missing:
            control, replicate = missing[0]
            first = f"{control} {replicate}" if control == "matched_random" else control
            raise BadInput(
                f"the bucket of {name}, state {index}, {DIRECTIONS[direction]}, layer {layer} is "
                f"incomplete: it has {len(bucket)} of {len(BUCKET)} records, and no {first}"
            )


def _margins(buckets: _RowsByBucket) -> Margins:
    layers = _layers(buckets)
    indices = [
        index
        for index in SYMBOL_INDICES
        if all(_Place(index, direction, layers[0]) in buckets for direction in DIRECTION_INDICES)
    ]
    rows = [
        buckets[_Place(index, direction, layer)][record]
        for index, direction, layer in product(indices, DIRECTION_INDICES, layers)
        for record in BUCKET
    ]
    shape = len(indices), len(DIRECTIONS), len(layers), len(BUCKET)
    return Margins(
        patched=np.reshape([row.patched for row in rows], shape),
        clean_a=np.reshape([row.clean_a for row in rows], shape),
        clean_b=np.reshape([row.clean_b for row in rows], shape),
    )
