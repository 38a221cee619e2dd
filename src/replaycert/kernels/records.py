"""The tables that a pass is handed as. Each field is a 64-bit integer or an address."""

from enum import IntEnum
from typing import NamedTuple

SLOTS = 16
"""The tokens in one block of the KV cache."""
MOST_QUERIES = 6
"""Attention takes so many at once, at most."""


class Space(IntEnum):
    """Where a value lies. An operand is its offset in bytes, plus this."""

    SCRATCH = 0
    CONSTANTS = 1
    SAVED = 2
    """It outlives the pass, for a backward one to read."""
    RESULT = 3


class EditKind(IntEnum):
    """What an edit does at its site."""

    ADD_RELATIVE = 0
    ADD = 1
    REPLACE = 2
    KEEP = 3
    CAPTURE = 4


class Instruction(NamedTuple):
    """An operator, with a place for each of its values."""

    kind: int
    size: int
    rounds: int
    out: int
    first: int = 0
    second: int = 0
    which: int = 0
    """The site, the function, the width of a sum, or how many runs or rows its table has."""
    panels: int = 0
    is_bf16: int = 0
    """Of the panels, or of the KV cache."""
    inputs: int = 0
    outputs: int = 0
    keys_at: int = 0
    """In a block, where this cache's keys begin: [heads, key_width, SLOTS]."""
    values_at: int = 0
    """And its values: [heads, SLOTS, value_width padded to SLOTS]."""
    heads: int = 0
    group: int = 0
    key_width: int = 0
    value_width: int = 0
    window: int = 0
    """Which of a row's masks applies."""
    scale_bits: int = 0
    cap_bits: int = 0


class RowRecord(NamedTuple):
    scratch: int
    constants: int
    saved: int
    result: int
    instructions: int
    stage_ends: int
    """For each stage, the instruction that ends it, which takes all the rows together."""
    early: int
    """It runs the instructions before this one, and those from `start` up to `stop`."""
    start: int
    stop: int
    token: int = 0
    position: int = 0
    number: int = 0
    """Its place in its request."""
    edits: int = 0
    edit_count: int = 0
    slot: int = 0
    """For its own keys and values, counted through the slots of `blocks`."""
    blocks: int = 0
    block_count: int = 0
    masks: int = 0
    """16-bit [windows, blocks], with a bit for each slot that it sees."""
    span: int = 0
    """So many rows from this one on share their attention's reads. The later ones have 0."""


COLUMN = RowRecord(*range(len(RowRecord._fields)))
"""Each field's place in a table of rows."""


class EditRecord(NamedTuple):
    site: int
    action: int
    places: int
    """32-bit [rows]: each row's place in the arrays below, or -1 if this leaves it alone."""
    numbers: int
    """[places, hidden]: what is written, or where a capture goes."""
    fired: int
    """32-bit [places], which count."""
    before: int = 0
    """[places, hidden]: what a relative write found, if a backward pass is to follow."""
    gradient: int = 0


class PassRecord(NamedTuple):
    rows: int
    row_count: int
    stages: int
    threads: int
    counters: int
    """Zeros, `COUNTER_WORDS` for each stage and once more."""
    targets: int
    """Room for an address for each row."""
    tiles: int
    """Room for every row's input to any matrix, and for a backward pass its output too."""
    scratch: int
    scratch_bytes: int
    """For each thread."""


COUNTER_WORDS = 32
