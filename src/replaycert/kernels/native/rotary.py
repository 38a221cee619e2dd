"""Rotary positions, `x * cos + rotate_half(x) * sin`, rounded at each step as stock code rounds."""

from replaycert.kernels.native.program import Code, Program
from replaycert.kernels.native.values import Array, Element, Value, round_to_bf16


def define(program: Program) -> None:
    for element in ("fp32", "bf16"):
        _define(program, element, "rotary", is_gradient=False)
        _define(program, element, "rotary_gradient", is_gradient=True)


def _define(program: Program, element: Element, name: str, is_gradient: bool) -> None:
    def rounded(number: Value) -> Value:
        return round_to_bf16(number) if element == "bf16" else number

    def task(
        code: Code,
        head: Value,
        _: Value,
        x: Value,
        head_stride: Value,
        row_stride: Value,
        rows: Value,
        width: Value,
        cos: Value,
        sin: Value,
        out: Value,
    ) -> None:
        """One head of one sequence. `cos` and `sin` are [rows, width], and `out` is contiguous."""
        half = width // 2
        with code.loop(0, rows) as row:
            numbers = Array(x, element).at(head * head_stride + row * row_stride)
            cosines, sines = (Array(each, element).at(row * width) for each in (cos, sin))
            result = Array(out, element).at((head * rows + row) * width)
            for index, lanes in code.spans(0, half):
                low, high = numbers.load(index, lanes), numbers.load(index + half, lanes)
                into_low, into_high = -sines.load(index, lanes), sines.load(index + half, lanes)
                if is_gradient:  # the transpose of the rotation
                    into_low, into_high = into_high, into_low
                straight = (
                    low * cosines.load(index, lanes),
                    high * cosines.load(index + half, lanes),
                )
                result.store(index, rounded(straight[0]) + rounded(high * into_low))
                result.store(index + half, rounded(straight[1]) + rounded(low * into_high))

    program.parallel(task, f"{name}_{element}")
