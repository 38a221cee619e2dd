"""Rows as the kernels take them: a table with each row's addresses, masks and edits."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, starmap, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaycert.certs.protocol import Precision
from replaycert.engine.head_part import HeadPart, treats_logits_alike
from replaycert.engine.kv_cache import Pool, Slots
from replaycert.engine.rows import Floats, Gradient, Integers, Result, Rows, Site, Write, to_bf16
from replaycert.kernels.cpu.library import address_of, aligned
from replaycert.kernels.gradient import backward
from replaycert.kernels.program import Program
from replaycert.kernels.records import SLOTS, Action, Edit, Row, Space
from replaycert.kernels.tape import Tape, Weights
from replaycert.model.architecture import Architecture

COLUMN = Row(*range(len(Row._fields)))
"""Each field's place in a row of the table."""
SPAN = 12
"""So many rows of a request share their attention's reads."""


class Tapes:
    """One precision's program, laid out for plain rows, differentiable ones and their gradients."""

    def __init__(
        self, program: Program, weights: Sequence[Weights], narrow: Sequence[Weights], is_bf16: bool
    ) -> None:
        self.plain = Tape(program, weights, is_bf16)
        self._weights, self._narrow, self._is_bf16 = weights, narrow, is_bf16
        ops = program.ops
        self.site_numbers = {site: number for number, site in enumerate(program.sites)}
        self.hidden = program.sizes[ops[self.plain.at_site[Site(0)]].out]
        self.vocabulary = program.sizes[program.result]
        self.head = max(at for at, op in enumerate(ops) if op.kind == "linear")
        self.may_split_head = treats_logits_alike(program, self.head)
        self.last_store = max(at for at, op in enumerate(ops) if op.kind == "store")

    @cached_property
    def with_gradient(self) -> tuple[Tape, Tape]:
        """The forward tape that saves what the backward one reads, and that one."""
        pulled = backward(self.plain.program)
        forward = Tape(self.plain.program, self._weights, self._is_bf16, saves=pulled.saved)
        saved = {value: forward.places[value] for value in pulled.saved}
        return forward, Tape(pulled.program, self._narrow, self._is_bf16, saved=saved)


def tail_owner(rows: Rows) -> object:
    """Whose block the rows may go on in. A gradient needs them to begin one of their own."""
    return rows.owner if rows.keeps and not rows.differentiable else object()


class _Edit(NamedTuple):
    site: Site
    action: Action
    places: NDArray[np.int32]
    numbers: Floats
    fired: NDArray[np.int32]
    before: Floats | None


class Forward:
    def __init__(
        self,
        rows: Rows,
        tapes: Tapes,
        pool: Pool,
        architecture: Architecture,
        head_part: HeadPart | None,
    ) -> None:
        self.rows, self.tapes, self.architecture = rows, tapes, architecture
        self.precision: Precision = rows.after.precision
        self.tape = tape = tapes.with_gradient[0] if rows.differentiable else tapes.plain
        self.head_part = head_part
        self._instructions = (
            head_part.put_into(tape, tapes.head) if head_part else tape.instructions
        )
        self.columns = head_part.columns if head_part else rows.logits_of
        self.left = count = len(rows.ids)
        self._slots = (rows.after.cache or Slots()).extended(count, tail_owner(rows), pool)
        self._positions = rows.placed()
        self._masks: list[NDArray[np.uint16]] = []
        self.edits = self._list_edits()
        self._captured = np.empty((len(rows.captures), count, tapes.hidden), np.float32)
        self._edit_table = np.array([*located(self.edits, tapes), *self._captures()], np.int64)
        self._logits = aligned((count - rows.logits_from) * tape.bytes[Space.RESULT])
        self._saved = aligned(count * tape.bytes[Space.SAVED])
        self.table = self._make_table()

    def table_of(self, count: int) -> Integers:
        """The next rows."""
        first = len(self.table) - self.left
        part = self.table[first : first + count]
        if not self.rows.differentiable:
            self._masks.clear()
        self._masks.append(masks := self._masks_of(first, first + count))
        part[:, COLUMN.masks] = address_of(masks) + np.arange(count) * masks[0].nbytes
        # A span's rows run the same instructions.
        edges = sorted({0, min(max(self.rows.logits_from - first, 0), count), count})
        for start, stop in pairwise(edges):
            for leader in range(start, stop, SPAN):
                part[leader, COLUMN.span] = min(SPAN, stop - leader)
        return part

    def result(self) -> Result:
        rows, size = self.rows, self.tape.bytes[Space.RESULT] // 4
        logits = self._logits.view(np.float32).reshape(-1, size)[:, : self.tapes.vocabulary]
        counts = (edit.fired.tolist() for edit in self.write_edits)
        return Result(
            logits=logits if self.columns is None else logits[:, self.columns],
            captured=dict(
                zip(rows.captures, map(self._scaled, rows.captures, self._captured), strict=True)
            ),
            fired=[next((count for count in each if count != 1), 1) for each in counts],
            owners=rows.after.owners | {rows.owner},
            context=rows.after.then(rows, self._slots) if rows.keeps else None,
            saved=self if rows.differentiable else None,
        )

    @property
    def write_edits(self) -> list[_Edit]:
        return self.edits[1 if self.rows.midway else 0 :]

    def _make_table(self) -> Integers:
        rows, tape, numbers = self.rows, self.tape, np.arange(self.left)
        early, start = 0, 0
        if rows.midway:
            early, start = tape.at_site[Site(0)], tape.at_site[Site(rows.midway.block)]
        first = Row(
            scratch=0,
            constants=address_of(tape.constants),
            saved=address_of(self._saved),
            result=address_of(self._logits) - rows.logits_from * tape.bytes[Space.RESULT],
            instructions=address_of(self._instructions),
            stage_ends=address_of(tape.stage_ends),
            early=early,
            start=start,
            stop=len(tape.program.ops),
            edits=address_of(self._edit_table),
            edit_count=len(self._edit_table),
            blocks=address_of(self._slots.addresses),
            block_count=len(self._slots.blocks),
        )
        table = np.array([first], np.int64).repeat(self.left, axis=0)
        table[:, COLUMN.saved] += numbers * tape.bytes[Space.SAVED]
        table[:, COLUMN.result] += numbers * tape.bytes[Space.RESULT]
        table[: rows.logits_from, COLUMN.stop] = self._stop_without_logits()
        table[:, COLUMN.token] = rows.ids
        table[:, COLUMN.position] = self._positions
        table[:, COLUMN.number] = numbers
        table[:, COLUMN.slot] = self._slots.slots[-self.left :]
        return table

    def _stop_without_logits(self) -> int:
        """Later rows need only a row's keys and values, and only if any go on to the head."""
        if self.rows.differentiable:
            return self.tapes.head
        sites = *(edit.site for edit in self.edits), *self.rows.captures
        is_followed = self.rows.keeps or self.rows.logits_from < len(self.rows.ids)
        stored = 0 if self.rows.captures and not is_followed else self.tapes.last_store
        return 1 + max([stored, *map(self.tape.at_site.__getitem__, sites)])

    def _masks_of(self, first: int, stop: int) -> NDArray[np.uint16]:
        """[rows, windows, blocks]"""
        slots, before, windows = self._slots.slots, len(self.rows.after), self.tape.windows
        sees = np.zeros((stop - first, len(windows), len(self._slots.blocks) * SLOTS), bool)
        sees[:, :, slots[:before]] = True
        own, parents = int(slots[before]), self.rows.parents
        for place, row in enumerate(range(first, stop)):
            if parents is None:
                sees[place, :, own : own + row + 1] = True
            while parents is not None and row >= 0:
                sees[place, :, own + row] = True
                row = parents[row]
        for index, window in enumerate(windows):
            if window:
                positions = np.zeros(sees.shape[2], np.int64)
                positions[slots] = np.concatenate([self.rows.after.positions, self._positions])
                sees[:, index] &= positions > self._positions[first:stop, None] - window
        return np.packbits(sees, axis=2, bitorder="little").view(np.uint16)

    def _list_edits(self) -> list[_Edit]:
        rows, every_row = self.rows, range(self.left)
        writes = list(rows.writes)
        if rows.midway:
            block, hidden = rows.midway
            writes.insert(0, Write(Site(block), every_row, hidden, relative=False, replaces=True))
        return list(map(self._edit, writes))

    def _edit(self, write: Write) -> _Edit:
        action, count, values = _action_of(write), len(write.rows), write.values
        scale = np.float32(self.architecture.scale_at(write.site))
        places = np.full(self.left, -1, np.int32)
        places[list(write.rows)] = np.arange(count)
        numbers = np.empty((count, self.tapes.hidden), np.float32)
        if values is not None:
            numbers[:] = values if action == Action.ADD_RELATIVE else values / scale
        keeps_before = action == Action.ADD_RELATIVE and self.rows.differentiable
        before = np.empty_like(numbers) if keeps_before else None
        return _Edit(write.site, action, places, numbers, np.zeros(count, np.int32), before)

    def _captures(self) -> list[Edit]:
        """They take every row, and share a count that nobody reads."""
        for site in self.rows.captures:
            self.architecture.scale_at(site)  # which refuses one that the model lacks
        self._every_row = np.arange(2 * self.left, dtype=np.int32)
        places, first = address_of(self._every_row), address_of(self._captured)
        size, fired = self._captured.strides[0], places + 4 * self.left
        return [
            Edit(self.tapes.site_numbers[site], Action.CAPTURE, places, first + n * size, fired)
            for n, site in enumerate(self.rows.captures)
        ]

    def _scaled(self, site: Site, captured: Floats) -> Floats:
        """As it stands in the residual."""
        scale = self.architecture.scale_at(site)
        if scale == 1:
            return captured
        scaled = captured * np.float32(scale)
        return to_bf16(scaled) if self.precision == "bf16" else scaled


class Backward:
    """Its rows run together, since each hands a gradient to those before it."""

    def __init__(self, asked: Gradient) -> None:
        self._forward: Forward = asked.result.saved
        forward, tapes = self._forward, self._forward.tapes
        self.precision: Precision = forward.precision
        self.tape = tape = tapes.with_gradient[1]
        self.left, first = len(forward.table), forward.rows.logits_from
        size = tape.bytes[Space.RESULT]
        self._given = aligned((self.left - first) * size).view(np.float32).reshape(-1, size // 4)
        if forward.columns is None:
            self._given[:, : tapes.vocabulary] = asked.of_logits
        else:
            self._given[:] = 0
            self._given[:, forward.columns] = asked.of_logits
        self.head_part = part = forward.head_part
        self._instructions = part.put_into(tape, tape.stage_ends[0]) if part else tape.instructions
        self._found = [np.zeros_like(edit.numbers) for edit in forward.write_edits]
        self._edit_table = np.array(located(forward.write_edits, tapes, self._found), np.int64)
        lowest = [tape.at_site.get(edit.site, -1) for edit in forward.write_edits]
        table = forward.table.copy()
        self._table: Integers = table
        table[:, COLUMN.constants] = address_of(tape.constants)
        table[:, COLUMN.result] = address_of(self._given) + (np.arange(self.left) - first) * size
        table[:, COLUMN.instructions] = address_of(self._instructions)
        table[:, COLUMN.stage_ends] = address_of(tape.stage_ends)
        table[:, [COLUMN.early, COLUMN.start, COLUMN.span]] = 0
        table[:first, COLUMN.start] = tape.stage_ends[0] + 1  # after the head
        table[:, COLUMN.stop] = 1 + max(lowest, default=-1)
        table[:, COLUMN.edits] = address_of(self._edit_table)
        table[:, COLUMN.edit_count] = len(self._found)
        table[0, COLUMN.span] = self.left

    def table_of(self, count: int) -> Integers:
        return self._table

    def result(self) -> list[Floats]:
        architecture = self._forward.architecture
        return [
            found
            if edit.action == Action.ADD_RELATIVE
            else found / architecture.scale_at(edit.site)
            for edit, found in zip(self._forward.write_edits, self._found, strict=True)
        ]


def located(edits: Sequence[_Edit], tapes: Tapes, gradients: Sequence[Floats] = ()) -> list[Edit]:
    def record(edit: _Edit, gradient: Floats | None = None) -> Edit:
        arrays = edit.places, edit.numbers, edit.fired, edit.before, gradient
        addresses = (0 if each is None else address_of(each) for each in arrays)
        return Edit(tapes.site_numbers[edit.site], edit.action, *addresses)

    return list(starmap(record, zip_longest(edits, gradients)))


def _action_of(write: Write) -> Action:
    if write.values is None:
        return Action.KEEP
    if write.replaces:
        return Action.REPLACE
    return Action.ADD_RELATIVE if write.relative else Action.ADD
