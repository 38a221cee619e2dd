"""A kernel's IR, for the emulator: each thread is a coroutine, and each access is checked.

A thread runs until it must wait, in an order that turns about from one block to the next, so a
missing barrier shows. A copy spoils its destination at once, and arrives only when it is awaited.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from llvmlite import binding, ir

from replaycert.kernels.cpu.code import CpuCode, Module
from replaycert.kernels.cpu.target import Target
from replaycert.kernels.gpu.code import GpuCode, alignment_of
from replaycert.kernels.gpu.device import WARP, Kernel
from replaycert.kernels.tables import LoadedRecord
from replaycert.kernels.values import (
    I32,
    I64,
    POINTER,
    SIZES,
    VOID,
    Emitter,
    IrOperand,
    IrValue,
    MemoryArray,
    declared,
)

OFFSET_BITS = 32
"""An address is the number of an allocation, and then an offset in it."""
FIRST_ALLOCATION, MOST_ALLOCATIONS = 0x7D0000, 2**20
"""No address of the host's is so high."""
SHARED_START = 2**24
MOST_COPIES = 256
"""That one thread has begun and not awaited."""
FRAME_BYTES = 2**16
"""The most that a thread may keep while it waits."""
I1, I8 = ir.IntType(1), ir.IntType(8)


class Fault(IntEnum):
    OUTSIDE_GLOBAL_MEMORY = 1
    OUTSIDE_SHARED_MEMORY = 2
    MISALIGNED_ADDRESS = 3
    DIVERGENT_BARRIER = 4
    TOO_MANY_COPIES = 5
    TOO_MANY_VARIABLES = 6


class EmulatorState(NamedTuple):
    """The emulator's state. Its addresses are the host's."""

    allocations: int
    """[MOST_ALLOCATIONS, 2]: where each lies, and its size."""
    shared: int
    frames: int
    threads: int
    """A `EmulatedThread` for each."""
    copies: int
    """[threads, MOST_COPIES] of `AsyncCopy`, each a ring."""
    spare: int
    """What a faulty access reaches instead."""
    turn: int = 0
    fault: int = 0
    fault_address: int = 0


class EmulatedThread(NamedTuple):
    coroutine: int
    waits_at: int
    """The number of a block's barrier, less than 0 for a warp's, or 0 once it has ended."""
    offered: int
    """To a shuffle."""
    begun: int
    arrived: int
    groups: int


class AsyncCopy(NamedTuple):
    source: int
    destination: int
    size: int
    group: int


def emulated(kernel: Kernel, target: Target) -> Any:
    """A module that exports `launch(machine, blocks along x, along y, *arguments)`."""
    module = Module(target)
    start = _coroutine(module, kernel)
    module.function(partial(_launch, kernel, start), "launch", 3 + kernel.argument_count)
    return module.module


def _launch(
    kernel: Kernel,
    start: Any,
    code: CpuCode,
    address: IrValue,
    wide: IrValue,
    high: IrValue,
    *given: IrValue,
) -> None:
    machine, blocks = LoadedRecord(EmulatorState, address), wide * high
    with code.standard_rounding(), code.loop(0, blocks) as number:  # noqa: SIM117
        with code.when(machine.fault.equals(0)):
            block = _in_order(machine.turn, number, blocks)
            shared = MemoryArray(machine.shared, "int64")
            with code.loop(0, -(-kernel.shared_bytes // 8)) as index:
                shared.store(index, code.integer(-1))
            with code.loop(0, kernel.threads) as thread:
                code.call(start, address, thread, block % wide, block // wide, *given)
            _run_block(code, machine, kernel.threads, machine.turn + number)


def _run_block(code: CpuCode, machine: LoadedRecord, threads: int, turn: IrValue) -> None:
    """From one of the block's barriers to the next, a warp at a time."""

    def check_together(first: IrValue, stop: IrValue, step: int) -> IrValue:
        place = LoadedRecord(EmulatedThread, machine.threads, first).waits_at
        with code.loop(first, stop, step) as other:  # noqa: SIM117
            with code.when(
                LoadedRecord(EmulatedThread, machine.threads, other)
                .waits_at.equals(place)
                .equals(0)
            ):
                _fail(code, machine, Fault.DIVERGENT_BARRIER, code.integer(0))
        return machine.fault.equals(0).choose(place, 0)

    resume = declared(code.builder, "llvm.coro.resume", VOID, POINTER)
    barrier = code.variable(machine.fault.equals(0).cast("zext", I64))
    with code.while_(lambda: barrier.value > 0):
        with code.loop(0, threads // WARP) as warp:
            first = _in_order(turn, warp, code.integer(threads // WARP)) * WARP
            place = code.variable(code.integer(-1))
            with code.while_(lambda: place.value < 0):
                with code.loop(0, WARP) as lane:
                    number = first + _in_order(turn, lane, code.integer(WARP))
                    coroutine = LoadedRecord(EmulatedThread, machine.threads, number).coroutine
                    code.builder.call(resume, [coroutine.cast("inttoptr", POINTER).llvm])
                place.value = check_together(first, first + WARP, 1)
        barrier.value = check_together(code.integer(0), code.integer(threads), WARP)


def _in_order(turn: IrValue, number: IrValue, total: IrValue) -> IrValue:
    return (turn & 1).equals(0).choose(number, total - 1 - number)


def _fail(code: CpuCode | GpuCode, machine: LoadedRecord, fault: Fault, address: IrValue) -> None:
    with code.when(machine.fault.equals(0)):
        machine.set("fault", fault)
        machine.set("fault_address", address)


def _translator(module: Module, kernel: Kernel, is_shared: bool) -> Any:
    """`translate(machine, address, size, alignment)` gives the host's address."""
    signature = ir.FunctionType(I64, [I64] * 4)
    function = ir.Function(module.module, signature, module.module.get_unique_name("translate"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    code = CpuCode(function, module.target)
    state, address, size, alignment = (IrValue(code.builder, each) for each in function.args)
    machine = LoadedRecord(EmulatorState, state)

    def refuse(condition: IrValue, fault: Fault) -> None:
        with code.when(condition):
            _fail(code, machine, fault, address)
            code.builder.ret(machine.spare.llvm)

    refuse(address & (alignment - 1) > 0, Fault.MISALIGNED_ADDRESS)
    if is_shared:
        start, offset = machine.shared, address - SHARED_START
        refuse((offset < 0) | (offset + size > kernel.shared_bytes), Fault.OUTSIDE_SHARED_MEMORY)
    else:
        number, offset = (address >> OFFSET_BITS) - FIRST_ALLOCATION, address % 2**OFFSET_BITS
        refuse((number < 0) | (number > MOST_ALLOCATIONS - 1), Fault.OUTSIDE_GLOBAL_MEMORY)
        allocation = MemoryArray(machine.allocations, "int64").at(number * 2)
        refuse(offset + size > allocation.load(1), Fault.OUTSIDE_GLOBAL_MEMORY)
        start = allocation.load(0)
    code.builder.ret((start + offset).llvm)
    return function


def _copy_of(machine: LoadedRecord, thread: IrValue, number: IrValue) -> LoadedRecord:
    return LoadedRecord(AsyncCopy, machine.copies, thread * MOST_COPIES + number % MOST_COPIES)


def _begin_copy(
    code: CpuCode,
    state: IrValue,
    thread: IrValue,
    source: IrValue,
    destination: IrValue,
    size: IrValue,
) -> None:
    machine = LoadedRecord(EmulatorState, state)
    own = LoadedRecord(EmulatedThread, machine.threads, thread)
    with code.when((own.begun - own.arrived).equals(MOST_COPIES)):
        _fail(code, machine, Fault.TOO_MANY_COPIES, code.integer(0))
    copy = _copy_of(machine, thread, own.begun)
    for name, value in zip(AsyncCopy._fields, (source, destination, size, own.groups), strict=True):
        copy.set(name, value)
    own.set("begun", own.begun + 1)
    with code.loop(0, size // 4) as index:
        MemoryArray(destination, "int32").store(index, code.filled(-1, None, I32))


def _deliver_copies(code: CpuCode, state: IrValue, thread: IrValue, pending: IrValue) -> None:
    machine = LoadedRecord(EmulatorState, state)
    own = LoadedRecord(EmulatedThread, machine.threads, thread)

    def is_due() -> IrValue:
        group = _copy_of(machine, thread, own.arrived).group
        return (own.arrived < own.begun) & (group < own.groups - pending)

    with code.while_(is_due):
        copy = _copy_of(machine, thread, own.arrived)
        with code.loop(0, copy.size // 4) as index:
            MemoryArray(copy.destination, "int32").store(
                index, MemoryArray(copy.source, "int32").load(index)
            )
        own.set("arrived", own.arrived + 1)


def _coroutine(module: Module, kernel: Kernel) -> Any:
    """`start(machine, thread, x, y, *arguments)` leaves a thread ready to be resumed."""
    signature = ir.FunctionType(VOID, [I64] * (4 + kernel.argument_count))
    function = ir.Function(module.module, signature, "start")
    function.attributes.update(["presplitcoroutine", "noinline", "nounwind"])
    code = _EmulatedCode(module, function, kernel)
    kernel.body(code, *(IrValue(code.builder, each) for each in function.args[4:]))
    code.end()
    return function


class _TokenType(ir.Type):  # type: ignore[misc]
    """LLVM's type of that name, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "token"


TOKEN = _TokenType()
NO_TOKEN = ir.FormattedConstant(TOKEN, "none")


class _CheckedEmitter(Emitter):
    def __init__(self, module: Module, function: Any, kernel: Kernel) -> None:
        super().__init__(function.append_basic_block())
        self._translators = {each: _translator(module, kernel, each) for each in (False, True)}
        self._is_checking = True

    def access(self, array: MemoryArray, index: IrOperand, lanes: int | None) -> tuple[Any, int]:
        if not self._is_checking:
            return super().access(array, index, lanes)
        size = SIZES[array.element] * (lanes or 1)
        found = self.translated(array.at(index), size, alignment_of(array, lanes))
        return self.inttoptr(found, POINTER), 1

    def translated(self, array: MemoryArray, size: int, alignment: int) -> Any:
        arguments = [self.function.args[0], array.address.llvm, I64(size), I64(alignment)]
        return self.call(self._translators[array.is_shared], arguments)

    @contextmanager
    def on_host(self) -> Iterator[LoadedRecord]:
        """For the emulator's own state, which is not the device's memory."""
        self._is_checking = False
        yield LoadedRecord(EmulatorState, IrValue(self, self.function.args[0]))
        self._is_checking = True


class _EmulatedCode(GpuCode):
    builder: _CheckedEmitter

    def __init__(self, module: Module, function: Any, kernel: Kernel) -> None:
        super().__init__(_CheckedEmitter(module, function, kernel))
        self.kernel, self._shared = kernel, self.integer(SHARED_START)
        self.thread, self.x, self.y = (IrValue(self.builder, each) for each in function.args[1:4])
        self._state, self._barriers = function.args[0], count(1)
        self._begin, self._deliver = module.function(_begin_copy), module.function(_deliver_copies)
        self._leave = function.append_basic_block()
        identity = self._intrinsic("id", TOKEN, I32(64), *[POINTER(None)] * 3)
        size = IrValue(self.builder, self._intrinsic("size.i64", I64)).parts(64) * 64
        with self.builder.on_host() as machine:
            frame = machine.frames + size.at_most(FRAME_BYTES) * self.thread
            pointer = frame.cast("inttoptr", POINTER).llvm
            self._handle = self._intrinsic("begin", POINTER, identity, pointer)
            with self.when(size > FRAME_BYTES):
                _fail(self, machine, Fault.TOO_MANY_VARIABLES, self.integer(0))
            own = LoadedRecord(EmulatedThread, machine.threads, self.thread)
            own.set("coroutine", IrValue(self.builder, self._handle).cast("ptrtoint", I64))
            for name in ("begun", "arrived", "groups"):
                own.set(name, 0)
        self._wait_at(0)

    def end(self) -> None:
        self._set("waits_at", 0)
        self.builder.branch(self._leave)
        self.builder.position_at_end(self._leave)
        result = VOID if binding.llvm_version_info >= (22,) else I1
        self._intrinsic("end", result, self._handle, I1(0), NO_TOKEN)
        self.builder.ret_void()

    def barrier(self) -> None:
        self._wait_at(next(self._barriers))

    def _warp_barrier(self) -> None:
        self._wait_at(-next(self._barriers))

    def copy_async(self, source: MemoryArray, destination: MemoryArray, size: int = 16) -> None:
        ends = source._replace(is_shared=False), destination._replace(is_shared=True)
        places = (self.builder.translated(each, size, size) for each in ends)
        self.builder.call(self._begin, [self._state, self.thread.llvm, *places, I64(size)])

    def commit_copies(self) -> None:
        self._set("groups", self._get("groups", self.thread) + 1)

    def wait_for_copies(self, pending: int = 0) -> None:
        self.builder.call(self._deliver, [self._state, self.thread.llvm, I64(pending)])

    def _shuffle(self, bits: IrValue, lane: IrValue) -> IrValue:
        self._set("offered", bits.cast("zext", I64))
        self._warp_barrier()
        found = self._get("offered", (self.thread & -WARP) + lane.cast("zext", I64))
        self._warp_barrier()
        return found.cast("trunc", I32)

    def _wait_at(self, barrier: int) -> None:
        self._set("waits_at", barrier)
        resumed = self.builder.append_basic_block()
        outcome = self._intrinsic("suspend", I8, NO_TOKEN, I1(0))
        self.builder.switch(outcome, self._leave).add_case(I8(0), resumed)
        self.builder.position_at_end(resumed)

    def _get(self, name: str, thread: IrValue) -> IrValue:
        with self.builder.on_host() as machine:
            found: IrValue = getattr(LoadedRecord(EmulatedThread, machine.threads, thread), name)
        return found

    def _set(self, name: str, value: IrOperand) -> None:
        with self.builder.on_host() as machine:
            LoadedRecord(EmulatedThread, machine.threads, self.thread).set(name, value)

    def _intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        types = (each.type for each in arguments)
        function = declared(self.builder, f"llvm.coro.{name}", result, *types)
        return self.builder.call(function, arguments)
