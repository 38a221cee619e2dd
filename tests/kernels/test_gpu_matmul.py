"""The matmul and its gradient give the CPU's bits on the emulator, in each of their forms."""

import numpy as np
import pytest
import torch

from replaycert.kernels.program import Builder, Matrix, padded
from replaycert.kernels.tape import Weights
from tests.kernels.machines import assert_same_on_both, numbers, run

SHAPES = [
    (1, 1, 1),
    (3, 1303, 33),
    (4, 64, 96),
    (5, 37, 1100),
    (8, 1283, 70),
    (9, 355, 31),
    (45, 130, 290),
    (129, 99, 65),
    (260, 161, 7),
]
"""Rows, inputs and outputs. In each form some chain, either way, outlasts all the buffers."""


def product(kind, given, weight, **fields):
    outputs, inputs = weight.shape
    builder = Builder()
    builder.program.matrices.append(Matrix((), inputs, outputs))
    first = builder.value(given.shape[1])
    builder.program.result = builder.add(kind, outputs if kind == "linear" else inputs, first)

    def trial(machine):
        weights = [Weights(machine.panels(weight), weight.dtype == torch.bfloat16)]
        return [run(machine, builder.program, given, weights, **fields)]

    return assert_same_on_both(trial)[0]


def matrix(outputs, inputs, dtype):
    return torch.from_numpy(numbers(1, outputs, inputs)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_matmul(rows, inputs, outputs, dtype):
    """The room after each row's inputs holds NaN."""
    given, weight = numbers(0, rows, inputs), matrix(outputs, inputs, dtype)
    found = product("linear", given, weight)
    np.testing.assert_allclose(found, given @ weight.float().numpy().T, rtol=1e-4, atol=0.05)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_gradient(rows, outputs, inputs):
    given, weight = numbers(0, rows, outputs), matrix(outputs, inputs, torch.bfloat16)
    found = product("linear_gradient", given, weight)
    np.testing.assert_allclose(found, given @ weight.float().numpy(), rtol=1e-4, atol=0.05)


@pytest.mark.parametrize("kind", ["linear", "linear_gradient"])
@pytest.mark.parametrize("rows", [3, 7, 70, 150])
def test_rows_that_have_stopped_are_left_alone(rows, kind):
    runs = np.arange(rows) % 3 == 1
    found = product(kind, numbers(0, rows, 40), matrix(40, 40, torch.bfloat16), stop=runs * 1)
    assert np.isfinite(found).all(axis=1).tolist() == runs.tolist()


@pytest.mark.parametrize("inputs", [31, 32])
def test_only_the_padding_drops_the_sign_of_a_sum_that_underflows(inputs):
    given, weight = np.full((1, inputs), 1e-30, "f4"), torch.full((1, inputs), -1e-30).bfloat16()
    [[found]] = product("linear", given, weight)
    assert (found, np.signbit(found)) == (0, inputs == padded(inputs))
