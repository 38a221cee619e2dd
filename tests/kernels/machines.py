"""One program, run by the CPU's kernels and by the GPU's on the emulator."""

import numpy as np
import torch

from replaycert.kernels.cpu.library import Workspace, address_of, library
from replaycert.kernels.cpu.panels import Arena, to_panels
from replaycert.kernels.gpu.emulator import Emulator
from replaycert.kernels.gpu.library import GpuLibrary
from replaycert.kernels.gpu.panels import in_parts
from replaycert.kernels.records import RowRecord, Space
from replaycert.kernels.tape import Tape

ROWS = 3


class Cpu:
    def __init__(self):
        self.arrays = {}

    def put(self, array):
        kept = np.array(array)
        self.arrays[address_of(kept)] = kept
        return address_of(kept)

    def get(self, address):
        return self.arrays[address]

    def panels(self, weight):
        packed = to_panels(library(), [weight], weight.dtype, Arena())
        return self.put(packed.view(torch.uint8).numpy())

    def run(self, rows, tape):
        library().run(rows, tape, 1, Workspace())


class Gpu(Cpu):
    def __init__(self):
        super().__init__()
        self.device = Emulator()
        self.run = GpuLibrary(self.device).run

    def put(self, array):
        kept = np.array(array)
        address = self.device.allocate(max(kept.nbytes, 1))
        self.device.upload(address, kept)
        self.arrays[address] = kept
        return address

    def get(self, address):
        self.device.download(address, self.arrays[address])
        return self.arrays[address]

    def panels(self, weight):
        return self.put(torch.cat(list(in_parts([weight], weight.dtype))).numpy())


def numbers(seed, *shape):
    """Of many sizes, so that another order of sums gives other bits."""
    random = np.random.default_rng(seed)
    return (random.normal(size=shape) * 2.0 ** random.integers(-12, 6, shape)).astype(np.float32)


def run(machine, program, given=None, weights=(), is_bf16=False, **fields):
    """Each row is `given` the program's first value. -> [rows, its result]"""
    tape = Tape(program, weights, is_bf16, saves=frozenset([] if given is None else [0]))
    count = ROWS if given is None else len(given)
    memory = {space: np.full((count, tape.bytes[space] // 4), np.nan, "f4") for space in Space}
    if given is not None:
        memory[Space.SAVED][:, : given.shape[1]] = given
    starts = {space: machine.put(each) for space, each in memory.items()}
    tables = list(map(machine.put, (tape.instructions, tape.stage_ends)))
    constants, rows = machine.put(tape.constants), []
    for number in range(count):
        places = (starts[space] + number * tape.bytes[space] for space in Space)
        own = {name: each[number] if np.ndim(each) else each for name, each in fields.items()}
        row = RowRecord(*places, *tables, 0, 0, len(program.ops), number=number)
        rows.append(row._replace(constants=constants, **own))
    machine.run(np.array(rows, np.int64), tape)
    return machine.get(starts[Space.RESULT])[:, : program.sizes[program.result]]


def assert_same_on_both(trial):
    """IEEE 754 leaves a NaN's sign and payload open, and even CPUs differ there."""
    wanted = trial(Cpu())
    for found, each in zip(trial(Gpu()), wanted, strict=True):
        bits = (np.where(np.isnan(x), np.float32("nan"), x).view("u4") for x in (found, each))
        np.testing.assert_array_equal(*bits)
    return wanted
