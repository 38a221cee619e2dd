"""Which rows run each stage's last operator. A kernel lists them at the start of a pass.

The stage's matmul or attention is launched for a bucket of rows, and reads the real ones here.
"""

from typing import NamedTuple


class Stage(NamedTuple):
    count: int
    """Of its members. It may be 0, and then `instruction` is not set."""
    members: int
    """A `Member` for each, in the order of the pass's rows, so a span's are side by side."""
    instruction: int
    """The first member's. All have the same matrix, but each has a cache of its own precision."""


class Member(NamedTuple):
    row: int
    """The address of its `records.Row`."""
    instruction: int
    first: int
    second: int
    out: int
    """The addresses of the instruction's operands, in this row."""
    leader: int
    """The place among the members of the row that begins its span."""
