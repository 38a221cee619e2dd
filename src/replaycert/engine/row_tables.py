"""Rows as the kernels take them: a table with each row's addresses, masks and edits."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from replaycert.certs.protocol import Precision
from replaycert.engine.head_part import HeadPart, treats_logits_alike
from replaycert.engine.kv_cache import Pool, Slots
from replaycert.engine.platform import Memory, Platform, Staging
from replaycert.engine.rows import Floats, Gradient, Integers, Result, Rows, Site, Write, to_bf16
from replaycert.kernels.cpu.library import aligned
from replaycert.kernels.gradient import backward
from replaycert.kernels.program import Program
from replaycert.kernels.records import COLUMN, SLOTS, EditKind, EditRecord, RowRecord, Space
from replaycert.kernels.tape import Tape, Weights
from replaycert.model.architecture import Architecture

SPAN = 12
"""So many rows of a request share their attention's reads."""


class KeptTape(Tape):
    """A tape whose tables lie where a platform's kernels can read them."""

    def keep_on(self, platform: Platform) -> Self:
        tables = self.constants, self.instructions, self.stage_ends
        self.kept = [platform.keep(table) for table in tables]
        self.constants_at, self.instructions_at, self.stage_ends_at = map(
            platform.address, self.kept
        )
        return self


class Tapes:
    """One precision's program, laid out for plain rows, differentiable ones and their gradients."""

    def __init__(
        self,
        program: Program,
        weights: Sequence[Weights],
        narrow: Sequence[Weights],
        is_bf16: bool,
        platform: Platform,
    ) -> None:
        self.platform = platform
        self.plain = KeptTape(program, weights, is_bf16).keep_on(platform)
        self._weights, self._narrow, self._is_bf16 = weights, narrow, is_bf16
        ops = program.ops
        self.site_numbers = {site: number for number, site in enumerate(program.sites)}
        self.hidden = program.sizes[ops[self.plain.at_site[Site(0)]].out]
        self.vocabulary = program.sizes[program.result]
        self.head = max(at for at, op in enumerate(ops) if op.kind == "linear")
        self.may_split_head = treats_logits_alike(program, self.head)
        self.last_store = max(at for at, op in enumerate(ops) if op.kind == "store")

    @cached_property
    def with_gradient(self) -> tuple[KeptTape, KeptTape]:
        """The forward tape that saves what the backward one reads, and that one."""
        pulled = backward(self.plain.program)
        forward = KeptTape(self.plain.program, self._weights, self._is_bf16, saves=pulled.saved)
        saved = {value: forward.places[value] for value in pulled.saved}
        back = KeptTape(pulled.program, self._narrow, self._is_bf16, saved=saved)
        return forward.keep_on(self.platform), back.keep_on(self.platform)


def tail_owner(rows: Rows) -> object:
    """Whose block the rows may go on in. A gradient needs them to begin one of their own."""
    return rows.owner if rows.keeps and not rows.differentiable else object()


class _PlacedEdit(NamedTuple):
    site: Site
    action: EditKind
    places: NDArray[np.int32]
    numbers: Floats
    fired: NDArray[np.int32]
    before: Memory | None


class ForwardTables:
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
        self._instructions = head_part.put_into(tape, tapes.head) if head_part else None
        self.columns = head_part.columns if head_part else rows.logits_of
        self.left = count = len(rows.ids)
        self._slots = (rows.after.cache or Slots()).extended(count, tail_owner(rows), pool)
        self._positions = rows.placed()
        self.edits = self._list_edits()
        for site in rows.captures:
            architecture.scale_at(site)  # which refuses one that the model lacks
        self._captured = np.empty((len(rows.captures), count, tapes.hidden), np.float32)
        self._logits = aligned((count - rows.logits_from) * tape.bytes[Space.RESULT])
        saved = count * tape.bytes[Space.SAVED]
        self._saved = tapes.platform.allocate(saved) if saved else None
        self.table = self._make_table()

    def table_of(self, count: int, staging: Staging) -> Integers:
        """The next rows. Only their own share of each array is staged."""
        first = len(self.table) - self.left
        stop, size = first + count, self.tape.bytes[Space.RESULT]
        part = self.placed_rows(first, stop, staging)
        if self._instructions is not None:
            part[:, COLUMN.instructions] = staging.to_read(self._instructions)
        start, end = (max(row - self.rows.logits_from, 0) * size for row in (first, stop))
        part[:, COLUMN.result] += staging.to_fill(self._logits[start:end]) - start
        edits = [self.located(edit, first, stop, staging) for edit in self.edits]
        _give_edits(part, edits + self._captures(first, stop, staging), staging)
        # A span's rows run the same instructions.
        edges = sorted({0, min(max(self.rows.logits_from - first, 0), count), count})
        for start, stop in pairwise(edges):
            for leader in range(start, stop, SPAN):
                part[leader, COLUMN.span] = min(SPAN, stop - leader)
        return part

    def placed_rows(self, first: int, stop: int, staging: Staging) -> Integers:
        """Some rows of its table, with their blocks and masks."""
        part, masks = self.table[first:stop].copy(), self._masks_of(first, stop)
        part[:, COLUMN.blocks] = staging.to_read(self._slots.addresses)
        part[:, COLUMN.masks] = staging.to_read(masks) + np.arange(stop - first) * masks[0].nbytes
        return part

    def located(self, edit: _PlacedEdit, first: int, stop: int, staging: Staging) -> EditRecord:
        """For these rows. An address is where its whole array would begin."""
        places, low, high = edit.places[first:stop], 0, len(edit.fired)
        if len(places) < len(edit.places):
            high = int(places.max()) + 1
            low = int(places.min(where=places >= 0, initial=high))
        return EditRecord(
            site=self.tapes.site_numbers[edit.site],
            action=edit.action,
            places=staging.to_read(places) - 4 * first,
            numbers=staging.to_read(edit.numbers[low:high]) - 4 * self.tapes.hidden * low,
            fired=staging.to_add_to(edit.fired[low:high]) - 4 * low,
            before=0 if edit.before is None else self.tapes.platform.address(edit.before),
        )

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
    def write_edits(self) -> list[_PlacedEdit]:
        return self.edits[1 if self.rows.midway else 0 :]

    def _make_table(self) -> Integers:
        rows, tape, numbers = self.rows, self.tape, np.arange(self.left)
        early, start = 0, 0
        if rows.midway:
            early, start = tape.at_site[Site(0)], tape.at_site[Site(rows.midway.block)]
        first = RowRecord(
            scratch=0,
            constants=tape.constants_at,
            saved=0 if self._saved is None else self.tapes.platform.address(self._saved),
            result=-rows.logits_from * tape.bytes[Space.RESULT],
            instructions=tape.instructions_at,
            stage_ends=tape.stage_ends_at,
            early=early,
            start=start,
            stop=len(tape.program.ops),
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
        own, parents = int(slots[before]), self.rows.parents or ()
        branching = (row for row, parent in enumerate(parents) if parent != row - 1)
        trunk = next(branching, stop)
        for place, row in enumerate(range(first, stop)):
            while row >= trunk:
                sees[place, :, own + row] = True
                row = parents[row]
            sees[place, :, own : own + row + 1] = True
        for index, window in enumerate(windows):
            if window:
                positions = np.zeros(sees.shape[2], np.int64)
                positions[slots] = np.concatenate([self.rows.after.positions, self._positions])
                sees[:, index] &= positions > self._positions[first:stop, None] - window
        return np.packbits(sees, axis=2, bitorder="little").view(np.uint16)

    def _list_edits(self) -> list[_PlacedEdit]:
        rows, every_row = self.rows, range(self.left)
        writes = list(rows.writes)
        if rows.midway:
            block, hidden = rows.midway
            writes.insert(0, Write(Site(block), every_row, hidden, relative=False, replaces=True))
        return list(map(self._edit, writes))

    def _edit(self, write: Write) -> _PlacedEdit:
        action, count, values = _action_of(write), len(write.rows), write.values
        scale = np.float32(self.architecture.scale_at(write.site))
        places = np.full(self.left, -1, np.int32)
        places[list(write.rows)] = np.arange(count)
        numbers = np.empty((count, self.tapes.hidden), np.float32)
        if values is not None:
            numbers[:] = values if action == EditKind.ADD_RELATIVE else values / scale
        keeps_before = action == EditKind.ADD_RELATIVE and self.rows.differentiable
        before = self.tapes.platform.allocate(numbers.nbytes) if keeps_before else None
        return _PlacedEdit(write.site, action, places, numbers, np.zeros(count, np.int32), before)

    def _captures(self, first: int, stop: int, staging: Staging) -> list[EditRecord]:
        """They take every row, and share a count that nobody reads."""
        if not self.rows.captures:
            return []
        count = stop - first
        places = staging.to_read(np.arange(2 * count, dtype=np.int32))
        return [
            EditRecord(
                site=self.tapes.site_numbers[site],
                action=EditKind.CAPTURE,
                places=places - 4 * first,
                numbers=staging.to_fill(captured[first:stop]),
                fired=places + 4 * count,
            )
            for site, captured in zip(self.rows.captures, self._captured, strict=True)
        ]

    def _scaled(self, site: Site, captured: Floats) -> Floats:
        """As it stands in the residual."""
        scale = self.architecture.scale_at(site)
        if scale == 1:
            return captured
        scaled = captured * np.float32(scale)
        return to_bf16(scaled) if self.precision == "bf16" else scaled


class BackwardTables:
    """Its rows run together, since each hands a gradient to those before it."""

    def __init__(self, asked: Gradient) -> None:
        self._forward: ForwardTables = asked.result.saved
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
        self._instructions = part.put_into(tape, tape.stage_ends[0]) if part else None
        self._found = [np.zeros_like(edit.numbers) for edit in forward.write_edits]

    def table_of(self, count: int, staging: Staging) -> Integers:
        forward, tape, first = self._forward, self.tape, self._forward.rows.logits_from
        table, edits = forward.placed_rows(0, count, staging), forward.write_edits
        lowest = [tape.at_site.get(edit.site, -1) for edit in edits]
        offsets = (np.arange(count) - first) * tape.bytes[Space.RESULT]
        table[:, COLUMN.constants] = tape.constants_at
        table[:, COLUMN.result] = staging.to_read(self._given) + offsets
        table[:, COLUMN.instructions] = (
            tape.instructions_at
            if self._instructions is None
            else staging.to_read(self._instructions)
        )
        table[:, COLUMN.stage_ends] = tape.stage_ends_at
        table[:, [COLUMN.early, COLUMN.start]] = 0
        table[:first, COLUMN.start] = tape.stage_ends[0] + 1  # after the head
        table[:, COLUMN.stop] = 1 + max(lowest, default=-1)
        table[0, COLUMN.span] = count
        located = [
            forward.located(edit, 0, count, staging)._replace(gradient=staging.to_add_to(found))
            for edit, found in zip(edits, self._found, strict=True)
        ]
        _give_edits(table, located, staging)
        return table

    def result(self) -> list[Floats]:
        architecture = self._forward.architecture
        return [
            found
            if edit.action == EditKind.ADD_RELATIVE
            else found / architecture.scale_at(edit.site)
            for edit, found in zip(self._forward.write_edits, self._found, strict=True)
        ]


def _give_edits(table: Integers, edits: Sequence[EditRecord], staging: Staging) -> None:
    if edits:
        table[:, COLUMN.edits] = staging.to_read(np.array(edits, np.int64))
        table[:, COLUMN.edit_count] = len(edits)


def _action_of(write: Write) -> EditKind:
    if write.values is None:
        return EditKind.KEEP
    if write.replaces:
        return EditKind.REPLACE
    return EditKind.ADD_RELATIVE if write.relative else EditKind.ADD
