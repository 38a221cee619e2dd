"""A check at start-up that this machine gives the bits that the kernels' version stands for."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np
import torch
from blake3 import blake3

from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.engine.admission import run_alone
from replaycert.engine.portable import PortableBackend
from replaycert.engine.rows import Context, Floats, Rows, Site, Write
from replaycert.errors import BadInput
from replaycert.kernels.cpu.library import CpuLibrary, library
from replaycert.kernels.elementary import FUNCTIONS
from replaycert.kernels.gpu.device import Device
from replaycert.kernels.program import BINARY, Attention, Builder, CacheSpec, Matrix, Program
from replaycert.model.architecture import Architecture
from replaycert.model.packed_weights import pack

KNOWN_ANSWERS = {
    "elementwise": "c2bcc2ee2a0951623d292facbd885d77",
    "passes": "5a9f2298a2a86397fff9a0e2482f47ab",
    "sampling": "7af93b841e9bd497b4c24e341c7549e2",
    "torch": "686517b600619ae191365f3fc897dc5f",
}
WIDTH, TOKENS = 84, 45
CACHE = CacheSpec(heads=2, key_width=14, value_width=14)


def checked_library() -> CpuLibrary:
    found = library()
    _check(found)
    return found


def sample(*shape: int, seed: int = 0) -> Floats:
    """From -4 to 4. They look random, and are the same on every machine."""
    counter = np.arange(np.prod(shape), dtype=np.int64) + 7919 * seed
    mixed = (counter * 48271 + 12345) % 2147483647
    return np.asarray((mixed * mixed % 16777213 - 2**23) / 2**21, np.float32).reshape(shape)


def answers(kernels: CpuLibrary) -> dict[str, str]:
    with kernels.standard_rounding():
        found = elementwise(kernels, kernels.apply), passes(kernels), _sampling(kernels), _torch()
    return dict(zip(KNOWN_ANSWERS, map(digest_of, found), strict=True))


def digest_of(found: Iterable[Floats]) -> str:
    return blake3(b"".join(map(np.ndarray.tobytes, found))).hexdigest()[:32]


@cache
def _check(kernels: CpuLibrary) -> None:
    wrong = [name for name, answer in answers(kernels).items() if answer != KNOWN_ANSWERS[name]]
    if wrong:
        raise BadInput(
            f"this machine does not give the portable kernels' known answers ({', '.join(wrong)}). "
            "Try REPLAYCERT_CPU=generic, or REPLAYCERT_MATMUL=stock for runs that replay only here"
        )


def elementwise(kernels: CpuLibrary, apply: Callable[[Program], Floats]) -> list[Floats]:
    numbers = sample(4, 37) * np.array([[2.0**-128], [0.001], [1], [20]], np.float32)
    builder, size = Builder(), numbers.size
    given, positive, other = map(builder.constant, (numbers, abs(numbers) + 2**-20, sample(size)))
    found = [builder.add(kind, size, positive, other) for kind in BINARY]
    for name in (name for name in FUNCTIONS if not name.startswith("slope")):
        operand = positive if name in ("log", "rsqrt", "sqrt") else given
        found += [
            builder.add("function", size, operand, name=name, rounds=r) for r in (False, True)
        ]
    found.append(builder.part(builder.add("sum", 4, given, index=37), np.arange(size) % 4))
    places = np.repeat(found, size), np.tile(np.arange(size), len(found))
    builder.program.result = builder.gather(*places)
    return [apply(builder.program), kernels.logsumexp(numbers)]


def small_backends(kernels: CpuLibrary, gpu: Device | None) -> Iterator[PortableBackend]:
    """Of a small model with BF16 weights, and of one with wider ones."""
    programs = {precision: _small_program(precision) for precision in PRECISIONS}
    for dtype in (torch.bfloat16, torch.float32):
        tensors = {
            "embedding": torch.from_numpy(sample(TOKENS, WIDTH)).to(dtype),
            "mixing": torch.from_numpy(sample(WIDTH + 56, WIDTH, seed=1) / 16).to(dtype),
        }
        panels = pack(programs["fp32"].matrices, tensors, kernels, gives_up=False, gpu=gpu)
        yield PortableBackend(programs, panels, Architecture("", "", (None,)), kernels, gpu)


def passes(kernels: CpuLibrary, gpu: Device | None = None) -> list[Floats]:
    """Every size of tile on every CPU."""
    found = []
    for backend in small_backends(kernels, gpu):
        for precision in PRECISIONS:
            context, write = (
                Context(precision),
                Write(Site(0), [0], sample(WIDTH, seed=2) / np.float32(256)),
            )
            for count in range(1, 15):
                rows = Rows(context, range(count, 2 * count), writes=[write], keeps=True)
                result = run_alone(backend, rows)
                context = result.kept
                found.append(result.logits)
    return found


def _sampling(kernels: CpuLibrary) -> list[Floats]:
    """NumPy promises that a bit generator's raw stream never changes."""
    drawn = np.random.Philox(key=[1, 2], counter=[0, 3, 0, 0]).random_raw(50).astype("<u8")
    bits = np.array([0, 2**32 - 1, *drawn.view("<u4")], np.uint32)
    return [kernels.gumbel(bits), kernels.exp(sample(37) * np.float32(20))]


def _small_program(precision: Precision) -> Program:
    builder, rounds = Builder(), precision == "bf16"
    program, kept = builder.program, CACHE.heads * CACHE.key_width
    program.matrices += [
        Matrix((("embedding", False),), WIDTH, TOKENS),
        Matrix((("mixing", False),), WIDTH, WIDTH + 2 * kept),
    ]
    program.caches.append(CACHE)
    program.attentions += [Attention(0, 3, 0.1, 0, 0), Attention(0, 3, 0.1, 3.0, 20)]
    program.sites.append(Site(0))
    hidden = builder.add("embed", WIDTH, builder.add("token", 1))
    mixed = builder.add(
        "linear", WIDTH + 2 * kept, builder.add("site", WIDTH, hidden, rounds=rounds), index=1
    )
    mixed = builder.add("function", WIDTH + 2 * kept, mixed, name="identity", rounds=rounds)
    keys, values = (builder.part(mixed, WIDTH + start + np.arange(kept)) for start in (0, kept))
    builder.add("store", 0, keys, values)
    for index in range(2):
        mixed = builder.add("attention", WIDTH, mixed, keys, values, rounds=rounds, index=index)
    program.result = builder.add("linear", TOKENS, mixed)
    return program


def _torch() -> list[Floats]:
    """The operators of torch's that a model's constants may be computed with."""
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        first, second = torch.from_numpy(sample(2, 101)).to(dtype)
        found += [first + second, first - second, first * second, first / second]
        found += [first + 0.1, first * 0.1, first / 0.1, 0.1 - first, 0.1 / first]
        found.append((torch.from_numpy(sample(101)) * 2.0**-128).to(dtype))
    return [each.float().numpy() for each in found]
