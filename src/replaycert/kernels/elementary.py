"""Elementary functions from exactly rounded steps, since those of libm and torch vary by CPU.

All but `exp` work in FP64, so that their FP32 results are almost always the nearest.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from replaycert.kernels.program import OpKind
from replaycert.kernels.values import F32, F64, IrValue

# Each constant is split so that its first part times a small whole number is exact.
LN2_FP32 = 0.693359375, -2.12194440e-4
LN2 = float.fromhex("0x1.62e42fee00000p-1"), float.fromhex("0x1.a39ef35793c76p-33")
HALF_PI = (
    float.fromhex("0x1.921fb54400000p+0"),
    float.fromhex("0x1.0b4611a600000p-34"),
    float.fromhex("0x1.3198a2e037073p-69"),
)
LOG2_E = 1.4426950408889634


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]
    exp_range: tuple[float, float]
    """Below this `exp` is zero, so that it is never subnormal. Above it, it is infinite."""
    exp_terms: int

    @property
    def rounder(self) -> float:
        """Adding it rounds to a whole number, which the low bits of the sum then hold."""
        return 1.5 * (1 << self.fraction_bits)


SINGLE = _Format(23, 127, LN2_FP32, (-86.0, 89.0), 8)
DOUBLE = _Format(52, 1023, LN2, (-707.0, 710.0), 14)


def exp(x: IrValue) -> IrValue:
    form = SINGLE if x.element == F32 else DOUBLE
    low, high = form.exp_range
    clamped = x.at_least(low).at_most(high)
    shifted = clamped * LOG2_E + form.rounder
    power = shifted - form.rounder
    rest = clamped - power * form.ln2[0] - power * form.ln2[1]
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(form.exp_terms)])
    half_scale = ((shifted.bits() + (form.bias - 1)) << form.fraction_bits).from_bits()
    return (x < low).choose(x.like(0), series * half_scale * 2)


def log(x: IrValue) -> IrValue:
    """Of an FP64 number that is not subnormal."""
    bits = x.bits()
    fraction = ((bits & ((1 << 52) - 1)) | (DOUBLE.bias << 52)).from_bits()
    power = ((bits >> 52) - DOUBLE.bias).cast("sitofp", F64)
    is_large = fraction > math.sqrt(2)
    fraction = is_large.choose(fraction * 0.5, fraction)
    power = is_large.choose(power + 1, power)
    ratio = (fraction - 1) / (fraction + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(11)])
    result = (x < math.inf).choose(power * LN2[0] + (series + power * LN2[1]), x)
    return (x > 0).choose(result, x.equals(0).choose(x.like(-math.inf), math.nan))


def tanh(x: IrValue) -> IrValue:
    size = abs(x)
    return (size < 1e-5).choose(x, (1 - 2 / (exp(size * 2) + 1)).with_sign_of(x))


def erf(x: IrValue) -> IrValue:
    """By the series whose terms are all positive. Past 4, it is 1 in FP32."""
    size = abs(x).at_most(4)
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(48)]
    series = size * _polynomial(size * size, terms)
    result = series * exp(-(size * size)) * (2 / math.sqrt(math.pi))
    return (abs(x) > 4).choose(x.like(1), result).with_sign_of(x)


def sin(x: IrValue, quarter_turns: int = 0) -> IrValue:
    shifted = x * (2 / math.pi) + DOUBLE.rounder
    turns = shifted - DOUBLE.rounder
    rest = x - turns * HALF_PI[0] - turns * HALF_PI[1] - turns * HALF_PI[2]
    square = rest * rest
    sine = rest * _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)])
    cosine = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(9)])
    quadrant = shifted.bits() + quarter_turns
    result = (quadrant & 1).equals(0).choose(sine, cosine)
    return (quadrant & 2).equals(0).choose(result, -result)


def power(base: IrValue, exponent: IrValue) -> IrValue:
    """Of FP32 numbers, for a base above zero."""
    return exp(log(base.cast("fpext", F64)) * exponent.cast("fpext", F64)).cast("fptrunc", F32)


def gumbel(bits: IrValue) -> IrValue:
    """From 32 uniform bits to FP32."""
    uniform = (bits.cast("uitofp", F64) + 0.5) * 2.0**-32
    return (-log(-log(uniform))).cast("fptrunc", F32)


def in_fp64(function: Callable[[IrValue], IrValue]) -> Callable[[IrValue], IrValue]:
    return lambda x: function(x.cast("fpext", F64)).cast("fptrunc", F32)


def _gelu_tanh(x: IrValue) -> IrValue:
    return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _polynomial(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _sigmoid(x: IrValue) -> IrValue:
    return 1 / (exp(-x) + 1)


def _slope_of_silu(x: IrValue) -> IrValue:
    gate = _sigmoid(x)
    return gate * (x * (1 - gate) + 1)


def _slope_of_gelu(x: IrValue) -> IrValue:
    below = (in_fp64(erf)(x * math.sqrt(0.5)) + 1) * 0.5
    return below + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _slope_of_gelu_tanh(x: IrValue) -> IrValue:
    factor = 2 * math.sqrt(2 / math.pi)
    gate = _sigmoid((x + x * x * x * 0.044715) * factor)
    return gate + x * gate * (1 - gate) * (x * x * (3 * 0.044715) + 1) * factor


def _slope_of_sigmoid(x: IrValue) -> IrValue:
    gate = _sigmoid(x)
    return gate * (1 - gate)


_cos = in_fp64(lambda x: sin(x, quarter_turns=1))

FUNCTIONS: dict[str, Callable[[IrValue], IrValue]] = {
    "abs": abs,
    "cos": _cos,
    "erf": in_fp64(erf),
    "exp": exp,
    "floor": IrValue.floor,
    "gelu": in_fp64(lambda x: x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)),
    "gelu_tanh": in_fp64(_gelu_tanh),
    "identity": lambda x: x,
    "log": in_fp64(log),
    "negative": IrValue.__neg__,
    "relu": lambda x: x.at_least(0),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (exp(-x) + 1),
    "sin": in_fp64(sin),
    "sqrt": IrValue.sqrt,
    "tanh": in_fp64(tanh),
    # A slope only points a search, so it need not be the nearest number.
    "slope of abs": lambda x: x.like(1).with_sign_of(x),
    "slope of cos": lambda x: -in_fp64(sin)(x),
    "slope of erf": lambda x: exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    "slope of exp": exp,
    "slope of floor": lambda x: x.like(0),
    "slope of gelu": _slope_of_gelu,
    "slope of gelu_tanh": _slope_of_gelu_tanh,
    "slope of log": lambda x: 1 / x,
    "slope of negative": lambda x: x.like(-1),
    "slope of relu": lambda x: (x > 0).choose(x.like(1), 0),
    "slope of rsqrt": lambda x: -0.5 / (x * x.sqrt()),
    "slope of sigmoid": _slope_of_sigmoid,
    "slope of silu": _slope_of_silu,
    "slope of sin": _cos,
    "slope of sqrt": lambda x: 0.5 / x.sqrt(),
    "slope of tanh": lambda x: _slope_of_sigmoid(x * 2) * 4,
}
"""From FP32 to FP32."""

BINARY: dict[OpKind, Callable[[IrValue, IrValue], IrValue]] = {
    "add": IrValue.__add__,
    "sub": IrValue.__sub__,
    "mul": IrValue.__mul__,
    "div": IrValue.__truediv__,
    "max": IrValue.at_least,
    "min": IrValue.at_most,
    "pow": power,
}
