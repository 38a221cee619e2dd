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
    Emitter,
    IrOperand,
    IrValue,
    MemoryArray,
    vector_of,
)

N = TypeVar("N", bound=int)


class Variable:
    """LLVM keeps it in a register."""

    def __init__(self, builder: Any, initial: IrValue) -> None:
        self._builder = builder
        self._type = initial.llvm.type
        with builder.goto_block(builder.function.entry_basic_block):
            self._slot = builder.alloca(self._type)
        self.value = initial

    @property
    def value(self) -> IrValue:
        return IrValue(self._builder, self._builder.load(self._slot, typ=self._type))

    @value.setter
    def value(self, new: IrValue) -> None:
        self._builder.store(new.llvm, self._slot)


class Code(ABC):
    """The body of one function, as it is being written."""

    def __init__(self, builder: Emitter) -> None:
        self.builder = builder
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)

    def integer(self, number: IrOperand) -> IrValue:
        return number if isinstance(number, IrValue) else IrValue(self.builder, I64(number))

    def filled(self, number: float, lanes: int | None, element: Any = F32) -> IrValue:
        return IrValue(self.builder, ir.Constant(vector_of(element, lanes), None)).like(number)

    def vector(self, numbers: list[int]) -> IrValue:
        return IrValue(self.builder, ir.Constant(vector_of(I32, len(numbers)), numbers))

    def variable(self, initial: IrValue) -> Variable:
        return Variable(self.builder, initial)

    @contextmanager
    def loop(self, start: IrOperand, stop: IrOperand, step: IrOperand = 1) -> Iterator[IrValue]:
        counter = self.variable(self.integer(start))
        with self.while_(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def while_(self, condition: Callable[[], IrValue]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().llvm, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: IrValue | None) -> Iterator[None]:
        """None stands for always."""
        with nullcontext() if condition is None else self.builder.if_then(condition.llvm):
            yield

    def cases(self, selector: IrValue, numbers: Iterable[N]) -> Iterator[N]:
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
    def spans(self, start: IrOperand, stop: IrValue) -> Iterator[tuple[IrValue, int | None]]:
        """Covers a range with indices, each for so many lanes. The caller's loop writes each."""

    def copy(self, source: MemoryArray, destination: MemoryArray, size: IrValue) -> None:
        for index, lanes in self.spans(0, size):
            destination.store(index, source.load(index, lanes))

    def clear(self, array: MemoryArray, start: IrOperand, stop: IrOperand) -> None:
        for index, lanes in self.spans(start, self.integer(stop)):
            array.store(index, self.filled(0, lanes))
