"""The operators that take a row at a time, for any machine. A team of threads runs each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

from replaycert.kernels import elementary
from replaycert.kernels.code import Code
from replaycert.kernels.program import BINARY, OpKind
from replaycert.kernels.records import SLOTS, EditKind, EditRecord
from replaycert.kernels.tables import LoadedRecord, LoadedRow
from replaycert.kernels.tape import KINDS
from replaycert.kernels.values import (
    F32,
    F64,
    I16,
    I64,
    Element,
    IrOperand,
    IrValue,
    MemoryArray,
    round_to_bf16,
)

STRANDS = 16
"""A row is summed in this many interleaved strands on every machine, and they are then folded."""

Term = Callable[[IrValue, int | None], IrValue]
"""Gives the terms of a sum from an index on, in so many lanes."""


class Team(ABC):
    """The threads that share a row: one of a CPU's, or a block of a GPU's.

    In `spans`, `copy` and `clear` an index always falls to the same thread, which `owns` it.
    The caller's loop over an iterator writes what is done for each thing that it yields.
    """

    code: Code
    lanes: int

    @abstractmethod
    def indices(self, start: IrOperand, stop: IrValue, step: int = 1) -> Iterator[IrValue]: ...

    @abstractmethod
    def spans(self, start: IrOperand, stop: IrValue) -> Iterator[tuple[IrValue, int | None]]: ...

    @abstractmethod
    def owns(self, index: IrOperand) -> IrValue | None: ...

    @abstractmethod
    def parts(self, count: IrValue) -> "Iterator[tuple[IrValue, Team]]":
        """So many tasks that do not overlap, each for a team that neither waits nor sums."""

    @abstractmethod
    def sums(self, count: IrValue) -> Iterator[tuple[IrValue, IrValue | None]]:
        """So many sums to take: which one, and whether this thread is to store it."""

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def fold_strands(self, whole: IrValue, term: Term) -> IrValue:
        """Strand i adds terms i, i + STRANDS and so on. Then the halves are added, down to one."""

    @abstractmethod
    def weights_of(
        self, panels: MemoryArray, inputs: IrValue, output: IrValue
    ) -> Callable[[IrValue], IrValue]:
        """Gives one output's weight for each input."""

    def move(self, source: MemoryArray, destination: MemoryArray, size: IrValue) -> None:
        """As `copy`, but any thread may take any index."""
        self.copy(source, destination, size)

    def copy(self, source: MemoryArray, destination: MemoryArray, size: IrValue) -> None:
        for index, lanes in self.spans(0, size):
            destination.store(index, source.load(index, lanes))

    def clear(self, array: MemoryArray, start: IrOperand, stop: IrValue) -> None:
        for index, lanes in self.spans(start, stop):
            array.store(index, self.code.filled(0, lanes))

    def vectors(self, size: IrValue) -> Iterator[IrValue]:
        """Every value has room for whole vectors, so nothing is left over."""
        return self.indices(0, size, self.lanes)

    def wide_sum(self, width: IrValue, term: Term) -> IrValue:
        """Each term is FP32, and their sum is FP64."""
        whole = width - width % STRANDS
        total = self.code.variable(self.fold_strands(whole, term))
        with self.code.loop(whole, width) as index:
            total.value += term(index, None).cast("fpext", F64)
        return total.value

    def sum(self, width: IrValue, term: Term) -> IrValue:
        return self.wide_sum(width, term).cast("fptrunc", F32)


def round_result(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    """It follows every operator, since only some round as they go."""
    code, rounds_itself = team.code, sum(1 << KINDS[kind] for kind in ("function", "site", *BINARY))
    with code.when((op.rounds > 0) & (code.integer(rounds_itself) >> op.kind & 1).equals(0)):
        out = row.locate(op.out)
        team.barrier()
        for index in team.vectors(op.size):
            out.store(index, round_to_bf16(out.load(index, team.lanes)))


def _rounding_of(op: LoadedRecord) -> Callable[[IrValue], IrValue]:
    rounds = op.rounds > 0
    return lambda numbers: rounds.choose(round_to_bf16(numbers), numbers)


def _number(field: str, team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    with team.code.when(team.owns(0)):
        row.locate(op.out).store(0, getattr(row, field).cast("sitofp", F32))


def _embed(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    """One output's weights, from the panels that a tied head multiplies by."""
    out, output = row.locate(op.out), _whole(row.locate(op.first).load(), op.outputs)
    element: Element
    for element in ("fp32", "bf16"):
        with team.code.when(op.is_bf16.equals(int(element == "bf16"))):
            weight = team.weights_of(MemoryArray(op.panels, element), op.inputs, output)
            for index in team.indices(0, op.size):
                out.store(index, weight(index))


def _row_of(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    start = _whole(row.locate(op.first).load(), op.which) * op.size
    team.move(row.locate(op.second).at(start), row.locate(op.out), op.size)


def _whole(number: IrValue, limit: IrValue) -> IrValue:
    """The caller keeps an index in range. This only keeps a fault from reading other memory."""
    return number.cast("fptosi", I64).at_least(0).at_most(limit - 1)


def _zero(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    team.clear(row.locate(op.out), 0, op.size)


def _gather(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    numbers, out, runs = row.locate(op.first), row.locate(op.out), row.locate(op.second)
    for number, part in team.parts(op.which):
        source, target, length, step = _run(runs, number)
        with team.code.when(step > 0):
            part.move(numbers.at(source), out.at(target), length)
        with team.code.when(step < 1):
            repeated = numbers.load(source)
            for index, lanes in part.spans(0, length):
                out.store(target + index, repeated.broadcast(lanes) if lanes else repeated)


def _scatter(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    """The transpose of `gather`. Runs may overlap, so each number's owner adds them in order."""
    numbers, out, runs = row.locate(op.first), row.locate(op.out), row.locate(op.second)
    code = team.code
    with code.loop(0, op.which) as number:
        source, target, length, step = _run(runs, number)
        with code.when(step > 0):
            given = numbers.at(target - source)
            for index, lanes in team.spans(source, source + length):
                out.store(index, out.load(index, lanes) + given.load(index, lanes))
        with code.when(step < 1):
            total = team.sum(length, numbers.at(target).load)
            with code.when(team.owns(source)):
                out.store(source, out.load(source) + total)


def _run(runs: MemoryArray, number: IrValue) -> list[IrValue]:
    return [MemoryArray(runs.address, "int32").whole(number * 4 + field) for field in range(4)]


def _function(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    numbers, out, rounded = row.locate(op.first), row.locate(op.out), _rounding_of(op)
    functions = list(elementary.FUNCTIONS.values())
    for number in team.code.cases(op.which, range(len(functions))):
        for index in team.vectors(op.size):
            out.store(index, rounded(functions[number](numbers.load(index, team.lanes))))


def _binary(
    join: Callable[[IrValue, IrValue], IrValue], team: Team, row: LoadedRow, op: LoadedRecord
) -> None:
    first, second, out = row.locate(op.first), row.locate(op.second), row.locate(op.out)
    rounded, lanes = _rounding_of(op), team.lanes
    for index in team.vectors(op.size):
        out.store(index, rounded(join(first.load(index, lanes), second.load(index, lanes))))


def _sum(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    numbers, out, width = row.locate(op.first), row.locate(op.out), op.which
    for index, stores in team.sums(op.size):
        total = team.sum(width, numbers.at(index * width).load)
        with team.code.when(stores):
            out.store(index, total)


def _site(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    code = team.code
    hidden, size = _in_place(team, row, op), op.size

    rounded = _rounding_of(op)
    with code.loop(0, row.edit_count) as number:
        edit = LoadedRecord(EditRecord, row.edits, number)
        place = MemoryArray(edit.places, "int32").whole(row.number)
        with code.when(edit.site.equals(op.which) & (place > -1)):
            given, fired = (
                MemoryArray(edit.numbers, "fp32").at(place * size),
                MemoryArray(edit.fired, "int32"),
            )
            with code.when(team.owns(0)):
                fired.store(place, fired.load(place) + 1)
            for action in code.cases(edit.action, EditKind):
                if action == EditKind.CAPTURE:
                    team.copy(hidden, given, size)
                elif action != EditKind.KEEP:
                    scale = code.filled(1, None)
                    if action == EditKind.ADD_RELATIVE:
                        with code.when(edit.before > 0):
                            team.copy(
                                hidden, MemoryArray(edit.before, "fp32").at(place * size), size
                            )
                        scale = _dot(team, hidden, hidden, size).sqrt()
                    for index, lanes in team.spans(0, size):
                        new = rounded(given.load(index, lanes) * scale)
                        if action != EditKind.REPLACE:
                            new = rounded(hidden.load(index, lanes) + new)
                        hidden.store(index, new)


def _site_gradient(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    code = team.code
    gradient, size = _in_place(team, row, op), op.size
    with code.loop(0, row.edit_count) as number:
        edit = LoadedRecord(EditRecord, row.edits, row.edit_count - 1 - number)
        place = MemoryArray(edit.places, "int32").whole(row.number)
        with code.when(edit.site.equals(op.which) & (place > -1) & (edit.gradient > 0)):
            written, before, found = (
                MemoryArray(start, "fp32").at(place * size)
                for start in (edit.numbers, edit.before, edit.gradient)
            )
            team.copy(gradient, found, size)
            with code.when(edit.action.equals(EditKind.REPLACE)):
                team.clear(gradient, 0, size)
            with code.when(edit.action.equals(EditKind.ADD_RELATIVE)):
                norm = _dot(team, before, before, size).sqrt()
                along = _dot(team, found, written, size) / norm.at_least(1e-30)
                for index, lanes in team.spans(0, size):
                    given = found.load(index, lanes)
                    found.store(index, given * norm)
                    gradient.store(index, given + before.load(index, lanes) * along)


def _in_place(team: Team, row: LoadedRow, op: LoadedRecord) -> MemoryArray:
    with team.code.when(op.first.equals(op.out).equals(0)):
        team.copy(row.locate(op.first), row.locate(op.out), op.size)
    return row.locate(op.out)


def _dot(team: Team, first: MemoryArray, second: MemoryArray, size: IrValue) -> IrValue:
    """Each thread reads what others have written, and are about to overwrite."""
    team.barrier()
    total = team.sum(size, lambda *at: first.load(*at) * second.load(*at))
    team.barrier()
    return total


def _store(team: Team, row: LoadedRow, op: LoadedRecord) -> None:
    """The row's keys and values, into its slot."""
    keys, values, width = row.locate(op.first), row.locate(op.second), op.value_width
    block, slot = MemoryArray(row.blocks, "int64").load(row.slot // SLOTS), row.slot % SLOTS
    room = width.parts(SLOTS) * SLOTS
    element: Element
    for element in ("fp32", "bf16"):
        with team.code.when(op.is_bf16.equals(int(element == "bf16"))):
            # They are rounded already, so a BF16 key is the upper half of its bits.
            column = MemoryArray(block, "int16" if element == "bf16" else element).at(
                op.keys_at + slot
            )
            for index in team.indices(0, op.heads * op.key_width):
                key = keys.load(index)
                half = (key.bits() >> 16).cast("trunc", I16)
                column.store(index * SLOTS, half if element == "bf16" else key)
            for head, part in team.parts(op.heads):
                kept = MemoryArray(block, element).at(op.values_at + (head * SLOTS + slot) * room)
                part.copy(values.at(head * width), kept, width)
                part.clear(kept, width, room)


Operator = Callable[[Team, LoadedRow, LoadedRecord], None]
OPERATORS: dict[OpKind, Operator] = {
    "token": partial(_number, "token"),
    "position": partial(_number, "position"),
    "embed": _embed,
    "row_of": _row_of,
    "zero": _zero,
    "gather": _gather,
    "scatter": _scatter,
    "function": _function,
    **{kind: partial(_binary, join) for kind, join in elementary.BINARY.items()},
    "sum": _sum,
    "site": _site,
    "site_gradient": _site_gradient,
    "store": _store,
}
