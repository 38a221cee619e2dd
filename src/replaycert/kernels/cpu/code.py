"""Functions for a CPU: its vectors, its rounding mode, and sharing tasks among its threads."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from replaycert.kernels.code import Code
from replaycert.kernels.cpu.target import STANDARD_FLAGS, Target
from replaycert.kernels.values import (
    I32,
    I64,
    POINTER,
    STORED_AS,
    VOID,
    Element,
    Emitter,
    IrOperand,
    IrValue,
    MemoryArray,
    declared,
)

SPINS = 4096
"""A thread that has waited so long offers its core to another."""


class CpuCode(Code):
    def __init__(self, function: Any, target: Target) -> None:
        super().__init__(Emitter(function.append_basic_block()))
        self.target = target

    def stack(self, element: Element, size: int) -> MemoryArray:
        with self.builder.goto_block(self.builder.function.entry_basic_block):
            slot = self.builder.alloca(STORED_AS[element], size)
            slot.align = 64
        return MemoryArray(IrValue(self.builder, self.builder.ptrtoint(slot, I64)), element)

    def spans(self, start: IrOperand, stop: IrValue) -> Iterator[tuple[IrValue, int | None]]:
        """Whole vectors, and then what is left, one by one. The caller's loop writes both."""
        lanes = self.target.lanes
        whole = stop - (stop - start) % lanes
        with self.loop(start, whole, lanes) as index:
            yield index, lanes
        with self.loop(whole, stop) as index:
            yield index, None

    def call(self, function: Any, *arguments: IrOperand) -> None:
        self.builder.call(function, [self.integer(each).llvm for each in arguments])

    def take_next(self, counter: MemoryArray) -> IrValue:
        """Each thread that asks gets another number."""
        pointer = self.builder.inttoptr(counter.address.llvm, POINTER)
        return IrValue(self.builder, self.builder.atomic_rmw("add", pointer, I64(1), "acq_rel"))

    @contextmanager
    def shared_loop(self, counters: MemoryArray, tasks: IrValue) -> Iterator[IrValue]:
        """Threads share the tasks out, and none goes on until all are done. `counters` are zero."""
        done = counters.at(8)  # in a cache line of its own
        number = self.variable(self.take_next(counters))
        with self.while_(lambda: number.value < tasks):
            yield number.value
            self.take_next(done)
            number.value = self.take_next(counters)
        pointer, waited = (
            self.builder.inttoptr(done.address.llvm, POINTER),
            self.variable(tasks * 0),
        )

        def finished() -> IrValue:
            return IrValue(self.builder, self.builder.load_atomic(pointer, "acquire", 8, typ=I64))

        with self.while_(lambda: finished() < tasks):
            waited.value += 1
            if self.target.architecture == "x86":
                self.builder.call(declared(self.builder, "llvm.x86.sse2.pause", VOID), [])
            with self.when(waited.value > SPINS):
                self.builder.call(declared(self.builder, "sched_yield", I32), [])

    @contextmanager
    def standard_rounding(self) -> Iterator[None]:
        """Undo `torch.set_flush_denormal` and its like on this thread, for a while."""
        flags = self.swap_flags(self.integer(STANDARD_FLAGS[self.target.architecture]))
        yield
        self.swap_flags(flags)

    def swap_flags(self, new: IrValue) -> IrValue:
        """Set this thread's floating-point control register, and return what it was."""
        builder = self.builder
        if self.target.architecture == "arm":
            old = builder.call(declared(builder, "llvm.aarch64.get.fpcr", I64), [])
            builder.call(declared(builder, "llvm.aarch64.set.fpcr", VOID, I64), [new.llvm])
            return IrValue(builder, old)
        slot = self.stack("int32", 1)
        pointer = builder.inttoptr(slot.address.llvm, POINTER)
        builder.call(declared(builder, "llvm.x86.sse.stmxcsr", VOID, POINTER), [pointer])
        before = slot.load().cast("zext", I64)
        slot.store(0, new.cast("trunc", I32))
        builder.call(declared(builder, "llvm.x86.sse.ldmxcsr", VOID, POINTER), [pointer])
        return before

    def on_threads(self, function: Any, shared: IrValue, threads: IrValue) -> None:
        """Call a function on so many threads of torch's OpenMP pool, this one among them."""
        with self.when(threads > 1):
            start = declared(self.builder, "GOMP_parallel", VOID, I64, I64, I32, I32)
            address = self.builder.ptrtoint(function, I64)
            self.builder.call(
                start, [address, shared.llvm, threads.cast("trunc", I32).llvm, I32(0)]
            )
        with self.when(threads < 2):
            self.call(function, shared)


Body = Callable[..., None]
"""Takes a `CpuCode` and then the function's arguments, each a 64-bit integer or an address."""


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.module = ir.Module()

    def function(self, body: Body, export: str | None = None, arguments: int | None = None) -> Any:
        if arguments is None:
            arguments = _count_arguments(body)
        name = export or self.module.get_unique_name("internal")
        function = ir.Function(self.module, ir.FunctionType(VOID, [I64] * arguments), name)
        function.attributes.add("nounwind")
        function.attributes.add("noinline")
        if export is None:
            function.linkage = "internal"
        code = CpuCode(function, self.target)
        body(code, *(IrValue(code.builder, each) for each in function.args))
        code.builder.ret_void()
        return function


def _count_arguments(body: Body) -> int:
    return len(inspect.signature(body).parameters) - 1
