"""Torch's operators, traced to a program: their numbers, their gradients, and what is refused."""

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from replaycert.engine.known_answers import checked_library, sample
from replaycert.engine.rows import Site
from replaycert.model.building import DTYPES
from replaycert.model.constants import PortableConstants, _is_exact
from replaycert.model.proxy_tensors import Untraceable
from replaycert.model.tracing import _Tracer
from tests.bits import same_bits
from tests.kernels.bench import Bench

SHAPE = 3, 5, 22
OPERATORS = {
    "mean": lambda x: x.mean(0),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "norm": lambda x: x.norm(dim=-1),
    "cube": lambda x: x**3,
    "root": lambda x: x.abs() ** -0.5,
    "quotient": lambda x: x[0] / (x[1].abs() + 1),
    "clamp": lambda x: x.clamp(-1, 2),
    "larger": lambda x: torch.maximum(x[0], x[1]),
    "gelu": functional.gelu,
    "layer norm": lambda x: functional.layer_norm(x, [22], x[0, 0], x[0, 1], 0.1),
    "rms norm": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt(),
    "moves": lambda x: torch.cat([x.flip(2), x.roll(1, 0)], 1).transpose(0, 2)[1::2],
    "broadcast": lambda x: x * x[:, :1, :1],
    "in place": lambda x: x.clone().mul_(3).add_(x),
}
INEXACT = {
    "atan": torch.atan,
    "scales what it adds": lambda x: x.add(x, alpha=0.3),
    "pow with 1.5": lambda x: x**1.5,
    "float16": lambda x: x.half() * x.half(),
    "other than its weights": lambda x: x[0] @ x[1].T,
    "not whole": lambda x: x == 1,
    "several dimensions": lambda x: x.sum((0, 1)),
}


def traced(function, shape=SHAPE):
    library = checked_library()

    def program_of(precision):
        tracer = _Tracer(library, DTYPES[precision], positions=1)
        given = tracer.lowering.site(Site(0), torch.zeros(shape, dtype=DTYPES[precision]))
        with tracer:
            result = function(given)
        tracer.lowering.finish(result)
        return tracer.lowering.program

    return Bench(library, program_of)


def as_row(tensor):
    return tensor.detach().float().reshape(1, -1).numpy()


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_and_its_gradient(name):
    numbers, ours = (
        torch.from_numpy(sample(*SHAPE)).double().requires_grad_(),
        traced(OPERATORS[name]),
    )
    exact = OPERATORS[name](numbers)
    given = torch.from_numpy(sample(*exact.shape, seed=1)).double()
    exact.backward(given)
    torch.testing.assert_close(ours(as_row(numbers)), as_row(exact))
    gradient = ours.gradient(as_row(numbers), as_row(given))
    torch.testing.assert_close(gradient, as_row(numbers.grad), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("width", [2, 22, 64])
def test_rotary_positions_have_the_stock_bits(width, precision):
    queries = torch.from_numpy(sample(1, 3, 5, width)).to(DTYPES[precision])
    angles = torch.from_numpy(sample(2, 1, 5, width, seed=1))
    tables = {dtype: angles.to(dtype) for dtype in DTYPES.values()}

    def rotated(x):
        return apply_rotary_pos_emb(x, x, *tables[x.dtype])[0]

    ours = traced(rotated, queries.shape)(as_row(queries), precision)
    assert same_bits(ours, as_row(rotated(queries)))


@pytest.mark.parametrize("cause", INEXACT)
def test_what_may_vary_by_cpu_is_not_traced(cause):
    with pytest.raises(Untraceable, match=cause):
        traced(INEXACT[cause])


def test_a_constant_comes_from_our_kernels_or_is_refused():
    exponents = torch.from_numpy(sample(37))
    with PortableConstants(checked_library()):
        ours = 3.0**exponents
        with pytest.raises(Untraceable, match="atan"):
            exponents.atan()
    assert torch.equal(ours, (3.0 ** exponents.double()).float())


def test_a_scaled_or_accumulating_operator_is_not_exact():
    x = torch.ones(2)
    assert _is_exact("rsub", (x, 1.0), {}, x)
    assert not _is_exact("rsub", (x, 1.0, 0.3), {}, x)
    assert not _is_exact("add", (x, x), {"alpha": 0.3}, x)
    assert not _is_exact("index_put_", (x, [x.long()], x, True), {}, x)
