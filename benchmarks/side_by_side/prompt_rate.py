"""`prompt`: reading a prompt in both precisions, beside the same matmuls with nothing between."""

import time
from statistics import median

import numpy as np
import torch

from replaycert.engine.loading import load
from replaycert.engine.scheduler import ROWS_ALONE
from replaycert.kernels import records
from replaycert.kernels.cpu.library import Workspace, address_of, aligned, library
from replaycert.kernels.program import Builder
from replaycert.kernels.tape import Tape, Weights
from replaycert.model.source import ModelSource, silence_loading


class PromptRate:
    def __init__(self, model):
        silence_loading()
        self._engine = load(ModelSource(model))
        tapes, builder = self._engine.backend.tapes["bf16"], Builder()
        program = tapes.plain.program
        builder.program.matrices = program.matrices
        given = builder.add("zero", max(matrix.inputs for matrix in program.matrices))
        self.operations = 0
        for op in program.ops[: tapes.last_store]:  # a prompt's rows go no further
            if op.kind == "linear":
                matrix = program.matrices[op.index]
                builder.program.result = builder.add(
                    "linear", matrix.outputs, given, index=op.index
                )
                self.operations += 2 * matrix.inputs * matrix.outputs
        weights = [Weights(each.bf16.data_ptr(), True) for each in self._engine.backend.panels]
        self._tape, self._workspace = Tape(builder.program, weights), Workspace()

    def read(self, tokens, seed):
        """Seconds, with the hashing of its blocks."""
        ids = np.random.default_rng(seed).integers(1000, 9000, tokens).tolist()
        self._engine.forget()
        began = time.perf_counter()
        self._engine.prefixes.snapshots(self._engine.client(), tuple(ids))
        return time.perf_counter() - began

    def multiply(self, tokens):
        """Seconds, and operations."""
        tape, spaces = self._tape, (records.Space.SCRATCH, records.Space.RESULT)
        places = address_of(tape.instructions), address_of(tape.stage_ends)
        rows = np.array(
            [records.RowRecord(0, 0, 0, 0, *places, 0, 0, len(tape.program.ops))] * ROWS_ALONE
        )
        memory = [aligned(ROWS_ALONE * tape.bytes[space]) for space in spaces]
        for space, each in zip(spaces, memory, strict=True):
            each[:] = 0
            rows[:, space] = address_of(each) + np.arange(ROWS_ALONE) * tape.bytes[space]
        began = time.perf_counter()
        for _ in range(2 * tokens // ROWS_ALONE):
            library().run(rows, tape, torch.get_num_threads(), self._workspace)
        return time.perf_counter() - began, 2 * tokens * self.operations


def measure(bench, lengths, rounds):
    with bench.start("side_by_side.prompt_rate:PromptRate", bench.model) as ours:
        ours.call("read", 512, 0)
        for tokens in lengths:
            found = [
                (ours.call("read", tokens, n), *ours.call("multiply", tokens))
                for n in range(rounds)
            ]
            read, multiplied, operations = map(median, zip(*found, strict=True))
            share = median(each[1] / each[0] for each in found)
            print(
                f"{tokens} tokens take {read:.2f} s, and their matmuls alone {multiplied:.2f} s at "
                f"{operations / multiplied / 1e9:.0f} GFLOP/s: {share:.0%} of the kernel's rate",
                flush=True,
            )
