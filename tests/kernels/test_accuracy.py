"""Each kernel against float64, at sizes that fill no vector, tile or panel."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from replaycert.engine.known_answers import sample
from replaycert.engine.rows import to_bf16
from replaycert.kernels.cpu.panels import Arena, to_panels
from replaycert.kernels.elementary import FUNCTIONS
from replaycert.kernels.program import Builder, CacheSpec, Matrix
from replaycert.kernels.tape import Weights
from tests.bits import same_bits
from tests.kernels import bench

FP32, BF16 = torch.float32, torch.bfloat16
ROUNDING = {"fp32": 2**-22, "bf16": 2**-8}
MATRICES = [(1, 1), (3, 7), (33, 31), (70, 129), (257, 65), (2100, 5), (5, 2100)]
REFERENCES = {
    "abs": torch.abs,
    "cos": torch.cos,
    "erf": torch.erf,
    "exp": torch.exp,
    "floor": torch.floor,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "identity": torch.clone,
    "log": torch.log,
    "negative": torch.neg,
    "relu": torch.relu,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "sin": torch.sin,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
}
NAMES = [name for name in FUNCTIONS if not name.startswith("slope")]
OF_POSITIVES = "log", "rsqrt", "sqrt"
ATTENTIONS = [  # rows, query heads for each of the cache's, the cache, the window
    (1, 1, CacheSpec(1, 1, 1), 0),
    (37, 3, CacheSpec(2, 20, 20), 0),
    (19, 1, CacheSpec(3, 5, 9), 3),
    (301, 5, CacheSpec(1, 65, 33), 0),
    (70, 7, CacheSpec(2, 16, 48), 21),
]


def wide(numbers):
    return torch.from_numpy(numbers).double()


def held_in(precision, numbers):
    return to_bf16(numbers) if precision == "bf16" else numbers


def assert_near(ours, exact, slack, precision="fp32"):
    """Within the result's own rounding, and `slack` for what came before it."""
    assert same_bits(ours, held_in(precision, ours.copy()))
    torch.testing.assert_close(wide(ours), exact, rtol=ROUNDING[precision], atol=slack)


def function(library, name, numbers, precision="fp32"):
    return bench.operator(library, "function", numbers.shape[1], name=name)(numbers, precision)


@pytest.mark.parametrize(("precision", "stored"), [("fp32", FP32), ("fp32", BF16), ("bf16", BF16)])
@pytest.mark.parametrize(("outputs", "inputs"), MATRICES)
def test_matmul(outputs, inputs, precision, stored, library):
    weight = torch.from_numpy(sample(outputs, inputs, seed=1)).to(stored)
    linear = bench.operator(library, "linear", inputs, outputs, weight)
    for count in (1, 2, 5, 7, 13, 14, 27, 131):
        rows = held_in(precision, sample(count, inputs))
        exact = wide(rows) @ weight.double().T
        assert_near(linear(rows, precision), exact, inputs * 2e-6, precision)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize(("outputs", "inputs"), MATRICES)
def test_a_matmuls_gradient(outputs, inputs, precision, threads, library):
    weight = torch.from_numpy(sample(outputs, inputs, seed=1)).bfloat16()
    linear = bench.operator(library, "linear", inputs, outputs, weight)
    for count in (1, 5, 14, 27):
        given = sample(count, outputs)
        ours = linear.gradient(sample(count, inputs), given, precision, threads)
        assert_near(ours, wide(given) @ weight.double(), outputs * 2e-6)


@pytest.mark.parametrize("stored", [FP32, BF16])
def test_an_embedding_gives_each_row_of_the_matrix_back(stored, library):
    weight, builder = torch.from_numpy(sample(2100, 5)).to(stored), Builder()
    panels, index = to_panels(library, [weight], stored, Arena()), builder.value(1)
    builder.program.matrices.append(Matrix((), 5, 2100))
    builder.program.result = builder.add("embed", 5, index)
    every = np.arange(2100, dtype=np.float32)[:, None]
    ours = library.apply(
        builder.program, [Weights(panels.data_ptr(), stored == BF16)], (index, every)
    )
    assert same_bits(ours, weight.float().numpy())


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("name", NAMES)
def test_an_elementwise_function(name, precision, library):
    sizes = [1e-6, 0.01, 1, 5, 20, *([3e4] if name in ("cos", "sin", "log") else [])]
    numbers = held_in(precision, sample(len(sizes), 2051) * np.float32(sizes)[:, None])
    numbers = abs(numbers) if name in OF_POSITIVES else numbers
    slack = 1e-6 if name.startswith("gelu") else 1e-12  # `1 + erf(x)` cancels
    ours = function(library, name, numbers, precision)
    assert_near(ours, REFERENCES[name](wide(numbers)), slack, precision)


@pytest.mark.parametrize("name", NAMES)
def test_a_functions_gradient(name, library):
    numbers, given = sample(3, 37) * np.float32([[0.1], [1], [20]]), sample(3, 37, seed=1)
    numbers = abs(numbers) if name in OF_POSITIVES else numbers
    exact = wide(numbers).requires_grad_()
    REFERENCES[name](exact).backward(wide(given))
    ours = bench.operator(library, "function", 37, name=name).gradient(numbers, given)
    torch.testing.assert_close(wide(ours), exact.grad, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("name", NAMES)
def test_no_function_hides_a_nan(name, precision, library):
    assert np.isnan(function(library, name, np.float32([[np.nan]]), precision)).all()


@pytest.mark.parametrize("name", ["exp", "tanh", "erf", "sigmoid", "log", "sqrt", "rsqrt"])
def test_a_function_at_the_ends_of_its_range(name, library):
    numbers = np.float32([0, 1e-42, 200, 3e38, np.inf]) * np.float32([[1], [-1]])
    exact = REFERENCES[name](wide(numbers)).float()
    ours = torch.from_numpy(function(library, name, numbers))
    torch.testing.assert_close(ours, exact, rtol=1e-6, atol=1e-40, equal_nan=True)


@pytest.mark.parametrize("base", [0.3, 1, 1e4, 1e6])
def test_power(base, library):
    bases, exponents, builder = np.full(37, base, np.float32), sample(37) / 4, Builder()
    builder.program.result = builder.add("pow", 37, *map(builder.constant, (bases, exponents)))
    assert_near(library.apply(builder.program)[0], wide(bases) ** wide(exponents), 0)


@pytest.mark.parametrize("width", [1, 3, 17, 63, 65, 1001, 50257])
def test_sums_of_a_row(width, library):
    rows = sample(3, width) * 30
    sums = bench.operator(library, "sum", width, 1, index=width)(rows)
    assert_near(sums, wide(rows).sum(-1, True), width * 1e-5)
    assert_near(library.logsumexp(rows), wide(rows).logsumexp(-1), 1e-5)


def plain_attention(rows, parents, group, cache, scale, soft_cap, window):
    parts = rows.split(bench.parts_of_a_row(group, cache), dim=1)
    widths = cache.key_width, cache.key_width, cache.value_width
    queries, keys, values = (
        part.view(len(rows), -1, width).transpose(0, 1)
        for part, width in zip(parts, widths, strict=True)
    )
    scores = queries @ keys.repeat_interleave(group, 0).mT * scale
    if soft_cap:
        scores = (scores / soft_cap).tanh() * soft_cap
    paths, sees = {-1: []}, torch.zeros(len(rows), len(rows), dtype=torch.bool)
    for row, parent in enumerate(parents or range(-1, len(rows) - 1)):
        paths[row] = [*paths[parent], row]
        sees[row, paths[row][-window:]] = True
    weights = scores.masked_fill(~sees, -torch.inf).softmax(-1)
    return (weights @ values.repeat_interleave(group, 0)).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("is_tree", [False, True], ids=["sequence", "tree"])
@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("soft_cap", [0.0, 2.0])
@pytest.mark.parametrize(("count", "group", "cache", "window"), ATTENTIONS)
def test_attention_and_its_gradient(
    count, group, cache, window, soft_cap, precision, is_tree, library
):
    rows = held_in(precision, sample(count, sum(bench.parts_of_a_row(group, cache))))
    parents = [max(row - 1 - row * row % 4, -1) for row in range(count)] if is_tree else None
    settings = group, cache, 0.5 / cache.key_width**0.5, soft_cap, window
    attend, given = bench.attention(library, *settings), wide(rows).requires_grad_()
    exact = plain_attention(given, parents, *settings)
    assert_near(attend(rows, precision, parents=parents), exact.detach(), 2e-5, precision)
    of_result = sample(*exact.shape, seed=4)
    exact.backward(wide(of_result))
    assert_near(attend.gradient(rows, of_result, precision, parents=parents), given.grad, 1e-3)
