"""Our side's arm, which also counts its matmuls. The floor is computed from those.

It only notes each pass, and counts afterwards.
"""

import ctypes
import threading
from collections import Counter

import numpy as np

from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.records import RowRecord
from side_by_side.product import Product


class CountedProduct(Product):
    def __init__(self, source, model, folder):
        super().__init__(source, model, folder)
        self._passes, run = [], CpuLibrary.run

        def noted(library, rows, tape, *rest):
            if threading.current_thread().name == "scheduler":
                tables = {
                    address: read_table(address, tape)
                    for address in {*RowRecord(*rows.T).stage_ends}
                }
                self._passes.append((RowRecord(*rows.T.copy()), tape, tables))
            run(library, rows, tape, *rest)

        CpuLibrary.run = noted

    def take_matmuls(self, counts=True):
        """The operations, the bytes of weights and the count of each kind, since last asked."""
        matmuls = Counter()
        for rows, tape, tables in self._passes if counts else ():
            ends = np.array([tables[address] for address in rows.stage_ends]).T
            runs = (ends < rows.early) | ((rows.start <= ends) & (ends < rows.stop))
            for at, count in zip(tape.stage_ends[:-1], runs.sum(axis=1).tolist(), strict=False):
                op = tape.program.ops[at]
                if count and op.kind.startswith("linear"):
                    matrix = tape.program.matrices[op.index]
                    matmuls[count, matrix.inputs * matrix.outputs] += 1
        self._passes.clear()
        return [(2 * rows * size, 2 * size, count) for (rows, size), count in matmuls.items()]


def read_table(address, tape):
    """Each precision has its own."""
    return np.array((ctypes.c_int64 * len(tape.stage_ends)).from_address(int(address)))
