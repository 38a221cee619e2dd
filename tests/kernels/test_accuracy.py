"""Each kernel against float64, at sizes that fill no vector, tile or panel."""

import pytest
import torch
from replaycert.kernels.attention import Scoring, Visibility, attend
from replaycert.kernels.known_answers import sample
from replaycert.kernels.native.elementary import FUNCTIONS
from replaycert.kernels.native.rows import SPAN
from replaycert.kernels.operators import PortableOperators
from torch.nn import functional

from replaycert.kernels import functions, matrix
from tests.bits import same_bits, threads

FP32, BF16 = torch.float32, torch.bfloat16
ROUNDING = {FP32: 2**-22, BF16: 2**-8}
MATRICES = [(1, 1), (3, 7), (33, 31), (70, 129), (257, 65), (2100, 5), (5, 2100)]
REFERENCES = {
    "cos": torch.cos,
    "erf": torch.erf,
    "exp": torch.exp,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "log": torch.log,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "sin": torch.sin,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
}
ATTENTIONS = [  # batch, heads, key heads, rows, columns, key width, value width
    (1, 1, 1, 1, 1, 1, 1),
    (1, 6, 2, 1, 37, 20, 20),
    (2, 3, 3, 7, 19, 5, 9),
    (1, 5, 1, 35, 301, 65, 33),
]


def assert_near(ours, exact, slack):
    """Within the result's own rounding, and `slack` for what came before it."""
    torch.testing.assert_close(ours.double(), exact, rtol=ROUNDING[ours.dtype], atol=slack)


def plain_attention(queries, keys, values, scoring):
    group = queries.shape[1] // keys.shape[1]
    scores = queries @ keys.repeat_interleave(group, 1).mT * scoring.scale
    if scoring.soft_cap:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    weights = scores.masked_fill(~scoring.visibility.mask, -torch.inf).softmax(-1)
    return (weights @ values.repeat_interleave(group, 1)).transpose(1, 2)


def attention_inputs(sizes, soft_cap, dtype=FP32):
    batch, heads, key_heads, rows, columns, key_width, value_width = sizes
    queries = sample(batch, rows, heads, key_width).to(dtype).transpose(1, 2)
    keys = sample(batch, key_heads, columns, key_width, seed=1).to(dtype)
    values = sample(batch, key_heads, columns, value_width, seed=2).to(dtype)
    mask = (sample(rows, columns, seed=3) > 0) | torch.eye(rows, columns, dtype=torch.bool)
    return [queries, keys, values], Scoring(Visibility(mask), 0.5 / key_width**0.5, soft_cap)


@pytest.mark.parametrize(("dtype", "stored"), [(FP32, FP32), (FP32, BF16), (BF16, BF16)])
@pytest.mark.parametrize(("outputs", "inputs"), MATRICES)
def test_matmul(outputs, inputs, dtype, stored, library):
    weight, bias = sample(outputs, inputs, seed=1).to(stored), sample(outputs, seed=2).to(dtype)
    panels = matrix.to_panels(library, weight, stored, matrix.Arena())
    for count in (0, 1, 2, 5, 7, 13, 14, 27, 131):
        rows = sample(count, inputs).to(dtype)
        exact, slack = rows.double() @ weight.double().T, inputs * 2e-6
        assert_near(matrix.linear(library, rows, panels, outputs, None), exact, slack)
        assert_near(matrix.linear(library, rows, panels, outputs, bias), exact + bias, slack)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(("outputs", "inputs"), MATRICES)
def test_a_matmuls_gradient(outputs, inputs, dtype, count, library):
    weight = sample(outputs, inputs, seed=1).bfloat16()
    panels = matrix.to_panels(library, weight, BF16, matrix.Arena())
    for size in (1, 5, 14, 27):
        rows = torch.zeros(size, inputs, dtype=torch.float64, requires_grad=True)
        gradient = sample(size, outputs).to(dtype)
        functional.linear(rows, weight.double()).backward(gradient.double())
        with threads(count):
            ours = matrix.pull_back(library, gradient, panels, inputs)
        assert_near(ours, rows.grad, outputs * 2e-6)


@pytest.mark.parametrize("stored", [FP32, BF16])
def test_panels_give_each_row_of_the_matrix_back(stored, library):
    weight = sample(2100, 5).to(stored)
    panels = matrix.to_panels(library, weight, stored, matrix.Arena())
    assert same_bits(matrix.gather(panels, torch.arange(2100), 5), weight)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_elementwise_function(name, dtype, library):
    sizes = [1e-6, 0.01, 1, 5, 20, *([3e4] if name in ("cos", "sin", "log") else [])]
    numbers = (sample(len(sizes), SPAN // 2 + 3) * torch.tensor(sizes)[:, None]).to(dtype)
    if name in ("log", "rsqrt", "sqrt"):
        numbers = numbers.abs()
    slack = 1e-6 if name.startswith("gelu") else 1e-12  # `1 + erf(x)` cancels
    ours = functions.elementwise(library, name, numbers)
    assert_near(ours, REFERENCES[name](numbers.double()), slack)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_function_hides_a_nan(name, library):
    assert functions.elementwise(library, name, torch.tensor([torch.nan])).isnan()


@pytest.mark.parametrize("name", ["exp", "tanh", "erf", "sigmoid", "log", "sqrt", "rsqrt"])
def test_a_function_at_the_ends_of_its_range(name, library):
    numbers = torch.tensor([0, 1e-42, 200, 3e38, torch.inf])
    numbers = torch.cat([numbers, -numbers])
    exact = REFERENCES[name](numbers.double()).float()
    ours = functions.elementwise(library, name, numbers)
    torch.testing.assert_close(ours, exact, rtol=1e-6, atol=1e-40, equal_nan=True)


def test_power(library):
    bases, exponents = torch.tensor([[0.3], [1], [1e4], [1e6]]), sample(37) / 4
    assert_near(functions.power(library, bases, exponents), bases.double() ** exponents, 0)


@pytest.mark.parametrize("width", [1, 3, 17, 63, 65, 1001, 50257])
def test_row_kernels(width, library):
    rows, weight = sample(3, width) * 30, sample(width, seed=1)
    exact = rows.double()
    assert_near(functions.reduce(library, "sum", rows), exact.sum(-1, True), width * 1e-5)
    assert_near(functions.reduce(library, "logsumexp", rows), exact.logsumexp(-1, True), 1e-5)
    for offset in (0.0, 1.0):
        ours = functions.rms_norm(library, rows, weight, functions.NormForm(0.5, offset, False))
        assert_near(ours, functional.rms_norm(exact, [width], weight.double() + offset, 0.5), 1e-5)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize("sizes", ATTENTIONS)
def test_attention(sizes, soft_cap, dtype, library):
    tensors, scoring = attention_inputs(sizes, soft_cap, dtype)
    exact = plain_attention(*(each.double() for each in tensors), scoring)
    assert_near(attend(library, *tensors, scoring), exact, 2e-5)


@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize("sizes", ATTENTIONS)
def test_attentions_gradients(sizes, soft_cap, library):
    tensors, scoring = attention_inputs(sizes, soft_cap)
    wide = [each.double().requires_grad_() for each in tensors]
    result = attend(library, *(each.requires_grad_() for each in tensors), scoring)
    gradient = sample(*result.shape, seed=4)
    result.backward(gradient)
    plain_attention(*wide, scoring).backward(gradient.double())
    for ours, exact in zip(tensors, wide, strict=True):
        assert_near(ours.grad, exact.grad, 1e-3)


OPERATORS = {
    "softmax": lambda x: x.softmax(1),
    "mean": lambda x: x.mean(0),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "logsumexp": lambda x: x.logsumexp(1),
    "norm": lambda x: x.norm(dim=-1),
    "cube": lambda x: x**3,
    "root": lambda x: x.abs() ** -0.5,
    "power": lambda x: 3.0**x,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "layer norm": lambda x: functional.layer_norm(x, [37], x[0, 0], x[0, 1], 0.1),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_replaced_operator_and_its_gradient(name, library):
    replaced = []
    mode = PortableOperators(library)
    mode.note_replaced = replaced.append
    numbers, wide = sample(3, 5, 37).requires_grad_(), sample(3, 5, 37).double().requires_grad_()
    with mode:
        ours = OPERATORS[name](numbers)
    exact = OPERATORS[name](wide)
    gradient = sample(*ours.shape, seed=1)
    ours.backward(gradient)
    exact.backward(gradient.double())
    assert replaced
    torch.testing.assert_close(ours, exact.float())
    torch.testing.assert_close(numbers.grad, wide.grad.float(), rtol=1e-5, atol=1e-5)


def test_tensors_that_do_not_fit_reach_no_kernel(library):
    panels = matrix.to_panels(library, sample(3, 7), BF16, matrix.Arena())
    with pytest.raises(ValueError, match="do not fit"):
        matrix.linear(library, sample(1, 500), panels, 3, None)
    with pytest.raises(ValueError, match="does not fit"):
        functions.rms_norm(library, sample(1, 7), sample(6), functions.NormForm(1e-5, 0.0, True))
    (queries, keys, values), scoring = attention_inputs(ATTENTIONS[1], None)
    with pytest.raises(ValueError, match="do not fit"):
        attend(library, queries, keys[:, :, 1:], values[:, :, 1:], scoring)
