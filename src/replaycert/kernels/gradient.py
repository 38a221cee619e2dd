"""A program's backward pass: from the gradient of its result to that at each site."""

import copy
from typing import NamedTuple

import numpy as np

from replaycert.kernels.program import Builder, Op, Program


class BackwardProgram(NamedTuple):
    program: Program
    """Its `result` is what it is given: the gradient of the forward program's result."""
    saved: frozenset[int]
    """The forward program's values that it reads."""


def backward(forward: Program) -> BackwardProgram:
    program = copy.copy(forward)
    program.ops, program.sizes, program.constants = [], [*forward.sizes], {**forward.constants}
    pulled = _Pulled(Builder(program), _steerable(forward))
    program.result = pulled.builder.value(forward.sizes[forward.result])
    pulled.gradients[forward.result] = program.result
    for op in reversed(forward.ops):
        if op.out in pulled.gradients:
            pulled.through(op, pulled.gradients[op.out], forward.sizes[op.out])
    read = {value for op in program.ops for value in op.inputs if value < len(forward.sizes)}
    return BackwardProgram(program, frozenset(read - forward.constants.keys()))


def _steerable(program: Program) -> set[int]:
    """The values that a write at some site can change."""
    values: set[int] = set()
    for op in program.ops:
        if op.kind == "site" or values.intersection(op.inputs):
            values.add(op.out)
    return values


class _Pulled:
    def __init__(self, builder: Builder, steerable: set[int]) -> None:
        self.builder = builder
        self.gradients: dict[int, int] = {}
        self._steerable = steerable
        self._sizes = builder.program.sizes

    def through(self, op: Op, given: int, size: int) -> None:
        """`given` is the gradient of the operator's value, which has this size."""
        add = self.builder.add
        match op.kind:
            case "site":
                self._give(op.inputs[0], add("site_gradient", size, given, index=op.index), size)
            case "gather":
                self._scatter(op.inputs[0], given, op.inputs[1])
            case "function" if op.name == "identity":
                self._give(op.inputs[0], given, size)
            case "function":
                slope = add("function", size, op.inputs[0], name=f"slope of {op.name}")
                self._give(op.inputs[0], add("mul", size, slope, given), size)
            case "sum":
                spread = self.builder.part(given, np.arange(size).repeat(op.index))
                self._give(op.inputs[0], spread, size * op.index)
            case "linear":
                width = self.builder.program.matrices[op.index].inputs
                found = add("linear_gradient", width, given, index=op.index)
                self._give(op.inputs[0], found, width)
            case "attention":
                self._through_attention(op, given)
            case _:
                for side, value in enumerate(op.inputs):
                    if value in self._steerable:
                        self._give(value, self._through_binary(op, side, given, size), size)

    def _through_binary(self, op: Op, side: int, given: int, size: int) -> int:
        add, own, other = self.builder.add, op.inputs[side], op.inputs[1 - side]
        match op.kind, side:
            case ("add", _) | ("sub", 0):
                return given
            case "sub", _:
                return add("function", size, given, name="negative")
            case "mul", _:
                return add("mul", size, given, other)
            case "div", 0:
                return add("div", size, given, other)
            case "div", _:
                slope = add("div", size, add("div", size, other, own), own)
                return add("function", size, add("mul", size, slope, given), name="negative")
            case (("max" | "min"), _):
                lead = add("sub", size, *((own, other) if op.kind == "max" else (other, own)))
                return add("mul", size, add("function", size, lead, name="slope of relu"), given)
        raise ValueError(f"the operator {op.kind} has no gradient")

    def _through_attention(self, op: Op, given: int) -> None:
        """One value takes the gradients of the queries, the keys and the values, in that order."""
        program = self.builder.program
        attention = program.attentions[op.index]
        cache = program.caches[attention.cache]
        widths = attention.group * cache.key_width, cache.key_width, cache.value_width
        sizes = [cache.heads * width for width in widths]
        found = self.builder.add("zero", sum(sizes))
        program.ops.append(Op("attention_gradient", found, (op.inputs[0], given), index=op.index))
        start = 0
        for value, size in zip(op.inputs, sizes, strict=True):
            self._give(value, self.builder.part(found, np.arange(start, start + size)), size)
            start += size

    def _give(self, value: int, gradient: int, size: int) -> None:
        """Add to the gradient of the first `size` numbers of a value."""
        if value not in self._steerable:
            return
        if size < self._sizes[value]:
            self._scatter(value, gradient, self.builder.constant([0, 0, size, 1], np.int32))
        elif value in self.gradients:
            self.gradients[value] = self.builder.add("add", size, self.gradients[value], gradient)
        else:
            self.gradients[value] = gradient

    def _scatter(self, value: int, gradient: int, runs: int) -> None:
        if value in self._steerable:
            whole = self.builder.add("zero", self._sizes[value])
            self.builder.program.ops.append(Op("scatter", whole, (gradient, runs)))
            self._give(value, whole, self._sizes[value])
