"""A check at start-up that this machine gives the bits that the kernels' version stands for."""

from collections.abc import Iterator
from functools import cache

import torch
from blake3 import blake3
from torch import Tensor

from replaycert.errors import BadInput
from replaycert.kernels import functions, matrix
from replaycert.kernels.attention import Scoring, Visibility, attend
from replaycert.kernels.library import ELEMENTS, Library, library
from replaycert.kernels.native.elementary import FUNCTIONS

VERSION = 1
"""Certificates name this. Any change to a bit of any kernel's result needs a new one."""

KNOWN_ANSWERS = {
    "matmul": "ea6b1fa15fff4099ba1d29b82f5fd2b2",
    "attention": "067333e8b4d26223280fc7b6a5aa5e71",
    "elementwise": "b74513fc68d4c72bd4a49dc19f2c73c1",
    "rows": "0937a8a519e88c9ec35acec115553351",
    "torch": "686517b600619ae191365f3fc897dc5f",
}


def checked_library() -> Library:
    found = library()
    _check(found)
    return found


def sample(*shape: int, seed: int = 0) -> Tensor:
    """FP32 numbers from -4 to 4 that look random, and are the same on every machine."""
    counter = torch.arange(torch.Size(shape).numel()) + 7919 * seed
    mixed = (counter * 48271 + 12345) % 2147483647
    mixed = mixed * mixed % 16777213
    return (mixed - 2**23).float().view(shape) / 2**21


def answers(kernels: Library) -> dict[str, str]:
    found = {}
    with kernels.standard_rounding():
        for name, results in _CASES.items():
            digest = blake3()
            for dtype in ELEMENTS:
                for result in results(kernels, dtype):
                    digest.update(result.float().contiguous().numpy().tobytes())
            found[name] = digest.hexdigest()[:32]
    return found


@cache
def _check(kernels: Library) -> None:
    wrong = [name for name, answer in answers(kernels).items() if answer != KNOWN_ANSWERS[name]]
    if wrong:
        raise BadInput(
            f"this machine does not give the portable kernels' known answers ({', '.join(wrong)}). "
            "Try REPLAYCERT_CPU=generic, or REPLAYCERT_MATMUL=stock for runs that replay only here"
        )


def _matmul(kernels: Library, dtype: torch.dtype) -> Iterator[Tensor]:
    arena, bias = matrix.Arena(), sample(70, seed=2).to(dtype)
    for stored in dict.fromkeys((torch.bfloat16, dtype)):
        panels = matrix.to_panels(kernels, sample(70, 45, seed=1), stored, arena)
        for rows in range(1, 15):  # so every size of tile, on every CPU
            yield matrix.linear(kernels, sample(rows, 45).to(dtype), panels, 70, bias)
        yield matrix.linear(kernels, (sample(2, 45) * 2.0**-130).to(dtype), panels, 70, None)


def _attention(kernels: Library, dtype: torch.dtype) -> Iterator[Tensor]:
    queries = sample(1, 6, 7, 20).to(dtype)
    keys, values = sample(2, 1, 2, 19, 20, seed=1).to(dtype)
    visibility = Visibility((sample(7, 19, seed=2) > -2) | torch.eye(7, 19, dtype=torch.bool))
    for soft_cap in (None, 3.0):
        yield attend(kernels, queries, keys, values, Scoring(visibility, 0.1, soft_cap))


def _elementwise(kernels: Library, dtype: torch.dtype) -> Iterator[Tensor]:
    numbers = (sample(3, 37) * torch.tensor([[0.001], [1], [20]], dtype=torch.float32)).to(dtype)
    for name in FUNCTIONS:
        needs_positive = name in ("log", "rsqrt", "sqrt")
        yield functions.elementwise(kernels, name, numbers.abs() if needs_positive else numbers)
    yield functions.power(kernels, numbers.abs(), sample(37, seed=1))


def _rows(kernels: Library, dtype: torch.dtype) -> Iterator[Tensor]:
    rows, weight = sample(3, 101).to(dtype), sample(101, seed=1).to(dtype)
    yield functions.reduce(kernels, "sum", rows)
    yield functions.reduce(kernels, "logsumexp", rows)
    yield functions.rms_norm(kernels, rows, weight, functions.NormForm(1e-5, 0.0, True))
    yield functions.rms_norm(kernels, rows, weight, functions.NormForm(1e-6, 1.0, False))


def _torch(_: Library, dtype: torch.dtype) -> Iterator[Tensor]:
    """The operators of torch's that we take for exact."""
    first, second = sample(2, 101).to(dtype)
    yield from (first + second, first - second, first * second, first / second)
    yield from (first + 0.1, first * 0.1, first / 0.1, 0.1 - first, 0.1 / first)
    yield (sample(101) * 2.0**-128).to(dtype)


_CASES = {
    "matmul": _matmul,
    "attention": _attention,
    "elementwise": _elementwise,
    "rows": _rows,
    "torch": _torch,
}
