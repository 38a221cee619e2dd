"""A few operators as a whole program, whose rows are given their numbers as a write."""

import numpy as np
import torch

from replaycert.certs.protocol import PRECISIONS
from replaycert.engine.portable import PortableBackend
from replaycert.engine.rows import Context, Gradient, Rows, Site, Write
from replaycert.kernels.program import Attention, Builder, CacheSpec, Matrix
from replaycert.model.architecture import Architecture
from replaycert.model.packed_weights import pack


class Bench:
    def __init__(self, library, program_of, weight=None):
        """`program_of` a precision has one site, and may multiply by the matrix "weight"."""
        programs = {precision: _completed(program_of(precision)) for precision in PRECISIONS}
        tensors = {"weight": weight, "spare": torch.zeros(1, 1, dtype=torch.bfloat16)}
        panels = pack(programs["fp32"].matrices, tensors, library, gives_up=False)
        self.backend = PortableBackend(programs, panels, Architecture("", "", (None,)), library)

    def __call__(self, numbers, precision="fp32", threads=1, **asked):
        return self.run(self.rows(numbers, precision, **asked), threads=threads)[0].logits

    def rows(self, numbers, precision="fp32", **asked):
        given = Write(Site(0), range(len(numbers)), numbers, relative=False, replaces=True)
        return Rows(Context(precision), [0] * len(numbers), writes=[given], **asked)

    def gradient(self, numbers, of_result, precision="fp32", threads=1, **asked):
        [result] = self.run(self.rows(numbers, precision, differentiable=True, **asked))
        [[found]] = self.run(Gradient(result, of_result), threads=threads)
        return found

    def run(self, *asked, threads=1):
        """In one pass."""
        works = [self.backend.begin(each) for each in asked]
        self.backend.run([(work, work.left) for work in works], threads)
        return [work.result() for work in works]


def operator(library, kind, width, outputs=None, weight=None, **named):
    """One operator, from `width` numbers to `outputs`."""

    def program_of(precision):
        builder, given = _begun(width, precision)
        if weight is not None:
            builder.program.matrices.append(Matrix((("weight", False),), width, outputs))
        found = builder.add(kind, outputs or width, given, **named)
        builder.program.result = builder.add(
            "function", outputs or width, found, name="identity", rounds=precision == "bf16"
        )
        return builder.program

    return Bench(library, program_of, weight)


def attention(library, group, cache, scale, soft_cap=0.0, window=0):
    """A row holds its queries, then its keys, and then its values."""

    def program_of(precision):
        sizes = parts_of_a_row(group, cache)
        builder, given = _begun(sum(sizes), precision)
        program, parts = builder.program, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        queries, keys, values = (builder.part(given, each) for each in parts)
        program.caches.append(cache)
        program.attentions.append(Attention(0, group, scale, soft_cap, window))
        builder.add("store", 0, keys, values)
        program.result = builder.add(
            "attention", group * sizes[2], queries, keys, values, rounds=precision == "bf16"
        )
        return program

    return Bench(library, program_of)


def parts_of_a_row(group, cache):
    widths = group * cache.key_width, cache.key_width, cache.value_width
    return [cache.heads * width for width in widths]


def _begun(width, precision):
    builder = Builder()
    builder.program.sites.append(Site(0))
    return builder, builder.add(
        "site", width, builder.add("zero", width), rounds=precision == "bf16"
    )


def _completed(program):
    """A back end expects a head and a KV cache, so it gets ones that nothing reads."""
    builder = Builder(program)
    nothing = builder.add("zero", 1)
    program.matrices.append(Matrix((("spare", False),), 1, 1))
    program.caches.append(CacheSpec(1, 1, 1))
    builder.add("store", 0, nothing, nothing, index=len(program.caches) - 1)
    builder.add("linear", 1, nothing, index=len(program.matrices) - 1)
    return program
