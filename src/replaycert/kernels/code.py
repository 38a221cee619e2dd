"""Functions, loops and variables in LLVM IR, for any machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from llvmlite import ir

from replaycert.kernels.values import (
    F32,
    I32,
    I64,
    Array,
    Emitter,
    Operand,
    Value,
    vector_of,
)

N = TypeVar("N", bound=int)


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


class Code(ABC):
    """The body of one function, as it is being written."""

    def __init__(self, builder: Emitter) -> None:
        self.builder = builder
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, I64(number))

    def filled(self, number: float, lanes: int | None, element: Any = F32) -> Value:
        return Value(self.builder, ir.Constant(vector_of(element, lanes), None)).like(number)

    def vector(self, numbers: list[int]) -> Value:
        return Value(self.builder, ir.Constant(vector_of(I32, len(numbers)), numbers))

    def variable(self, initial: Value) -> Variable:
        return Variable(self.builder, initial)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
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
    def when(self, condition: Value | None) -> Iterator[None]:
        """None stands for always."""
        with nullcontext() if condition is None else self.builder.if_then(condition.llvm):
            yield

    def cases(self, selector: Value, numbers: Iterable[N]) -> Iterator[N]:
        """The caller's loop writes what is done for each number."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(selector.llvm, after)
        for number in numbers:
            body = self.builder.append_basic_block()
            switch.add_case(I64(int(number)), body)
            self.builder.position_at_end(body)
            yield number
            self.builder.branch(after)
        self.builder.position_at_end(after)

    @abstractmethod
    def spans(self, start: Operand, stop: Value) -> Iterator[tuple[Value, int | None]]:
        """Covers a range with indices, each for so many lanes. The caller's loop writes each."""

    def copy(self, source: Array, destination: Array, size: Value) -> None:
        for index, lanes in self.spans(0, size):
            destination.store(index, source.load(index, lanes))

    def clear(self, array: Array, start: Operand, stop: Operand) -> None:
        for index, lanes in self.spans(start, self.integer(stop)):
            array.store(index, self.filled(0, lanes))
