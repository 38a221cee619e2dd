"""The best rates of FP32 arithmetic and of reading memory that this machine has shown."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from llvmlite import binding, ir

from replaycert.kernels.cpu.target import chosen_target

CHAINS = 12
"""Independent sums: enough to hide the latency of a multiply-add, and few enough for registers."""
STEPS = 10_000_000
BUFFER_SHAPE = 2**16, 2**12
"""A gibibyte of FP32, far past any cache. NumPy puts it on huge pages, as our weights are."""


class Peaks:
    def __init__(self, threads):
        self._threads, self._target = threads, chosen_target()
        self._engine = compile_loop(self._target)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        self._loop = signature(self._engine.get_function_address("loop"))
        self._buffer = torch.from_numpy(np.ones(BUFFER_SHAPE, np.float32))
        self._flops = self._bandwidth = 0.0

    def sample(self):
        """Measure again. Returns the best operations a second, and bytes a second, so far."""
        operations = 2 * self._target.lanes * CHAINS * STEPS * self._threads
        self._flops = max(self._flops, operations / seconds(self._multiply_and_add))
        row = self._buffer[0]
        for read in (self._buffer.sum, lambda: self._buffer @ row):
            self._bandwidth = max(self._bandwidth, self._buffer.nbytes / seconds(read))
        time.sleep(0.05)  # until torch's threads have stopped spinning
        return self._flops, self._bandwidth

    def _multiply_and_add(self):
        sums = np.full((self._threads, CHAINS * self._target.lanes), 0.25, np.float32)
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(self._loop, [row.ctypes.data for row in sums]))


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def compile_loop(target):
    """`loop(sums)` does nothing but multiply-adds on registers, so no matmul can be faster."""
    vector, integer = ir.VectorType(ir.FloatType(), target.lanes), ir.IntType(64)
    module = ir.Module()
    name = f"llvm.fmuladd.v{target.lanes}f32"
    multiply_add = ir.Function(module, ir.FunctionType(vector, [vector] * 3), name)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "loop")
    entry, body, end = (function.append_basic_block() for _ in range(3))

    builder = ir.IRBuilder(entry)
    places = [builder.gep(function.args[0], [integer(chain)]) for chain in range(CHAINS)]
    starts = [builder.load(place, align=4) for place in places]
    builder.branch(body)

    builder.position_at_end(body)
    step, sums = builder.phi(integer), [builder.phi(vector) for _ in starts]
    half = vector([0.5] * target.lanes)
    results = [builder.call(multiply_add, [each, half, half]) for each in sums]
    next_step = builder.add(step, integer(1))
    for phi, first, then in zip(
        [step, *sums], [integer(0), *starts], [next_step, *results], strict=True
    ):
        phi.add_incoming(first, entry)
        phi.add_incoming(then, body)
    builder.cbranch(builder.icmp_signed("<", next_step, integer(STEPS)), body, end)

    builder.position_at_end(end)
    for result, place in zip(results, places, strict=True):
        builder.store(result, place, align=4)
    builder.ret_void()

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    family = binding.Target.from_triple(binding.get_process_triple())
    machine = family.create_target_machine(target.cpu, target.features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine
