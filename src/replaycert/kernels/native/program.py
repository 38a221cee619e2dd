"""Functions, loops and variables in LLVM IR, and running tasks on torch's threads."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from replaycert.kernels.native.target import Target
from replaycert.kernels.native.values import (
    F32,
    I32,
    I64,
    POINTER,
    STORED_AS,
    VOID,
    Array,
    Element,
    Operand,
    Value,
    declared,
    vector_of,
)

STANDARD_FLAGS = {"x86": 0x1F80, "arm": 0}
"""Round to nearest, and keep subnormal numbers."""


class Variable:
    """LLVM keeps it in a register."""

    def __init__(self, builder: Any, initial: Value) -> None:
        self._builder = builder
        self._type = initial.llvm.type
        with builder.goto_block(builder.function.entry_basic_block):
            self._slot = builder.alloca(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.llvm, self._slot)


class Code:
    """The body of one function, as it is being written."""

    def __init__(self, function: Any, target: Target) -> None:
        self.target = target
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, I64(number))

    def filled(self, number: float, lanes: int | None, element: Any = F32) -> Value:
        return Value(self.builder, ir.Constant(vector_of(element, lanes), None)).like(number)

    def vector(self, numbers: list[int]) -> Value:
        return Value(self.builder, ir.Constant(vector_of(I32, len(numbers)), numbers))

    def variable(self, initial: Value) -> Variable:
        return Variable(self.builder, initial)

    def stack(self, element: Element, size: int) -> Array:
        with self.builder.goto_block(self.builder.function.entry_basic_block):
            slot = self.builder.alloca(STORED_AS[element], size)
            slot.align = 64
        return Array(Value(self.builder, self.builder.ptrtoint(slot, I64)), element)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        counter = self.variable(self.integer(start))
        with self.while_(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().llvm, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.llvm):
            yield

    def spans(self, start: Operand, stop: Value) -> Iterator[tuple[Value, int | None]]:
        """Whole vectors, and then what is left, one by one. The caller's loop writes both."""
        lanes = self.target.lanes
        whole = stop - (stop - start) % lanes
        with self.loop(start, whole, lanes) as index:
            yield index, lanes
        with self.loop(whole, stop) as index:
            yield index, None

    def copy(self, source: Array, destination: Array, size: Value) -> None:
        for index, lanes in self.spans(0, size):
            destination.store(index, source.load(index, lanes))

    def clear(self, array: Array, start: Operand, stop: Operand) -> None:
        for index, lanes in self.spans(start, self.integer(stop)):
            array.store(index, self.filled(0, lanes))

    def call(self, function: Any, *arguments: Operand) -> None:
        self.builder.call(function, [self.integer(each).llvm for each in arguments])

    def take_next(self, counter: Array) -> Value:
        """Each thread that asks gets another number."""
        pointer = self.builder.inttoptr(counter.address.llvm, POINTER)
        return Value(self.builder, self.builder.atomic_rmw("add", pointer, I64(1), "monotonic"))

    def swap_flags(self, new: Value) -> Value:
        """Set this thread's floating-point control register, and return what it was."""
        builder = self.builder
        if self.target.architecture == "arm":
            old = builder.call(declared(builder, "llvm.aarch64.get.fpcr", I64), [])
            builder.call(declared(builder, "llvm.aarch64.set.fpcr", VOID, I64), [new.llvm])
            return Value(builder, old)
        slot = self.stack("int32", 1)
        pointer = builder.inttoptr(slot.address.llvm, POINTER)
        builder.call(declared(builder, "llvm.x86.sse.stmxcsr", VOID, POINTER), [pointer])
        before = slot.load().cast("zext", I64)
        slot.store(0, new.cast("trunc", I32))
        builder.call(declared(builder, "llvm.x86.sse.ldmxcsr", VOID, POINTER), [pointer])
        return before

    def on_threads(self, function: Any, shared: Value, threads: Value) -> None:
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
"""Takes a `Code` and then the function's arguments, each a 64-bit integer or an address."""


class Program:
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
        code = Code(function, self.target)
        body(code, *(Value(code.builder, each) for each in function.args))
        code.builder.ret_void()
        return function

    def parallel(self, task_body: Body, export: str | None = None) -> Any:
        """From `task(number, worker, ...)`, make `run(tasks, threads, ...)`.

        A task's results never depend on which worker takes it.
        """
        task, count = self.function(task_body), _count_arguments(task_body) - 2
        next_task, next_worker, total, first_argument = range(4)

        def work(code: Code, address: Value) -> None:
            shared = Array(address, "int64")
            flags = code.swap_flags(code.integer(STANDARD_FLAGS[self.target.architecture]))
            worker = code.take_next(shared.at(next_worker))
            arguments = [shared.load(first_argument + index) for index in range(count)]
            number = code.variable(code.take_next(shared.at(next_task)))
            with code.while_(lambda: number.value < shared.load(total)):
                code.call(task, number.value, worker, *arguments)
                number.value = code.take_next(shared.at(next_task))
            code.swap_flags(flags)

        worker = self.function(work)

        def run(code: Code, tasks: Value, threads: Value, *arguments: Value) -> None:
            shared = code.stack("int64", first_argument + count)
            for index, value in enumerate((code.integer(0), code.integer(0), tasks, *arguments)):
                shared.store(index, value)
            # OpenMP ends and starts threads when a team changes size, so it is all or one.
            code.on_threads(worker, shared.address, (tasks > 1).choose(threads, 1))

        return self.function(run, export, arguments=2 + count)


def define_flags(program: Program) -> None:
    """`swap_flags(threads, slots)` trades each thread's flags with those in its own slot."""

    def swap(code: Code, slot: Array) -> None:
        slot.store(0, code.swap_flags(slot.load()))

    def swap_own(code: Code, slots: Value) -> None:
        number = code.builder.call(declared(code.builder, "omp_get_thread_num", I32), [])
        swap(code, Array(slots, "int64").at(Value(code.builder, number).cast("zext", I64)))

    on_each = program.function(swap_own)

    def swap_flags(code: Code, threads: Value, slots: Value) -> None:
        with code.when(threads > 1):
            code.on_threads(on_each, slots, threads)
        with code.when(threads < 2):
            swap(code, Array(slots, "int64"))

    program.function(swap_flags, "swap_flags")


def _count_arguments(body: Body) -> int:
    return len(inspect.signature(body).parameters) - 1
