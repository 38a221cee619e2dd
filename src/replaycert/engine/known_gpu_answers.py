"""A check at start-up that a GPU gives the bits that a CPU does, from each of its kernels."""

from functools import cache, partial
from itertools import product

import numpy as np

from replaycert.certs.protocol import PRECISIONS
from replaycert.engine import known_answers
from replaycert.engine.admission import run_alone
from replaycert.engine.gpu_platform import GpuPlatform
from replaycert.engine.known_answers import KNOWN_ANSWERS, TOKENS, WIDTH, digest_of, sample
from replaycert.engine.platform import Staging
from replaycert.engine.row_tables import KeptTape
from replaycert.engine.rows import Context, Floats, Gradient, Integers, Rows, Site, Write
from replaycert.errors import BadInput
from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.gpu import driver
from replaycert.kernels.gpu.device import USE_STOCK, Device, DeviceFault
from replaycert.kernels.program import Builder, Program
from replaycert.kernels.records import RowRecord, Space

ROW_COUNTS = 3, 7, 20, 130
"""They reach the kernels for each size of pass."""
GRADIENT_TOLERANCE = 1e-3
"""Of the largest number. A gradient only points a search, so its order of sums is free."""


def checked_gpu(index: int) -> Device:
    gpu = driver.open_device(index)
    _check(gpu, known_answers.checked_library())
    return gpu


@cache
def _check(gpu: Device, library: CpuLibrary) -> None:
    try:
        with library.standard_rounding():
            wrong = [name for name, is_right in _verdicts(gpu, library).items() if not is_right]
    except DeviceFault as error:
        wrong = [str(error)]
    if wrong:
        raise BadInput(
            f"the device {gpu.name} does not give the portable kernels' known answers "
            f"({', '.join(wrong)}). {USE_STOCK}"
        )


def _verdicts(gpu: Device, library: CpuLibrary) -> dict[str, bool]:
    """The CPU has given its own known answers, so it stands for those that are not recorded."""
    apply, lookup = partial(_apply, GpuPlatform(gpu)), _lookup()
    elementwise = known_answers.elementwise(library, apply)
    (found, pulled), (expected, slopes) = (_long_passes(library, each) for each in (gpu, None))
    return {
        "elementwise": digest_of(elementwise) == KNOWN_ANSWERS["elementwise"],
        "lookups": digest_of([apply(lookup)]) == digest_of([library.apply(lookup)]),
        "passes": digest_of(known_answers.passes(library, gpu)) == KNOWN_ANSWERS["passes"],
        "long passes": digest_of(found) == digest_of(expected),
        "gradients": all(map(_is_close, pulled, slopes)),
    }


def _apply(platform: GpuPlatform, program: Program) -> Floats:
    """One row of a program with no weights."""
    tape = KeptTape(program, ()).keep_on(platform)
    result = np.empty((1, tape.bytes[Space.RESULT] // 4), np.float32)

    def rows_in(staging: Staging) -> Integers:
        row = RowRecord(
            scratch=staging.scratch(tape.bytes[Space.SCRATCH], is_cleared=False),
            constants=tape.constants_at,
            saved=0,
            result=staging.to_fill(result),
            instructions=tape.instructions_at,
            stage_ends=tape.stage_ends_at,
            early=0,
            start=0,
            stop=len(program.ops),
        )
        return np.array([row], np.int64)

    platform.run(rows_in, tape, threads=1)
    return result[:, : program.sizes[program.result]]


def _lookup() -> Program:
    """As of a table of positions."""
    builder = Builder()
    number = builder.add("add", 1, builder.add("position", 1), builder.constant([2]))
    builder.program.result = builder.add("row_of", 37, number, builder.constant(sample(4, 37)))
    return builder.program


def _long_passes(library: CpuLibrary, gpu: Device | None) -> tuple[list[Floats], list[Floats]]:
    """Their logits and captures, and then their gradients."""
    found, pulled = [], []
    for backend in known_answers.small_backends(library, gpu):
        for precision, count in product(PRECISIONS, ROW_COUNTS):
            write = Write(Site(0), [0, count - 1], sample(2, WIDTH, seed=3) / np.float32(256))
            ids = (np.arange(count) % TOKENS).tolist()
            rows = Rows(
                Context(precision), ids, writes=[write], captures=[Site(0)], differentiable=True
            )
            result = run_alone(backend, rows)
            found += [result.logits, result.captured[Site(0)]]
            pulled += run_alone(backend, Gradient(result, sample(count, TOKENS, seed=4)))
    return found, pulled


def _is_close(found: Floats, expected: Floats) -> bool:
    return bool(np.abs(found - expected).max() <= GRADIENT_TOLERANCE * np.abs(expected).max())
