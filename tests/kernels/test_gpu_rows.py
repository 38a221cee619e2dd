"""Each row operator gives the CPU's bits on the emulator, on random shapes with ragged edges."""

from typing import get_args

import numpy as np
import pytest
import torch

from replaycert.kernels.elementary import FUNCTIONS
from replaycert.kernels.gpu import library as gpu_library
from replaycert.kernels.gpu.library import bucket_of
from replaycert.kernels.program import (
    ACROSS_ROWS,
    BINARY,
    Builder,
    CacheSpec,
    Matrix,
    Op,
    OpKind,
    Site,
)
from replaycert.kernels.records import SLOTS, EditKind, EditRecord
from replaycert.kernels.rows import OPERATORS
from replaycert.kernels.tape import Weights, numbers_in_block
from tests.kernels.machines import ROWS, Gpu, assert_same_on_both, numbers, run

SIZES = 1, 15, 37, 256, 1091
SPECIAL = [0, -0.0, 1e-45, -1e-39, 2**-126, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan, 1 + 2**-8]


def ending_in(builder, values):
    sizes = [builder.program.sizes[value] for value in values]
    offsets = np.concatenate([np.arange(size) for size in sizes])
    builder.program.result = builder.gather(np.repeat(values, sizes), offsets)
    return builder.program


def test_every_kind_of_operator_has_a_kernel():
    assert {*OPERATORS, *ACROSS_ROWS, "end"} == set(get_args(OpKind))


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("size", [len(SPECIAL) ** 2, 1091])
def test_functions_and_binary_operators(size, rounds):
    builder, given, other = Builder(), numbers(0, ROWS, size), numbers(1, size)
    first = builder.value(size)
    given[0, : len(SPECIAL) ** 2] = np.repeat(SPECIAL, len(SPECIAL))
    other[: len(SPECIAL) ** 2] = np.tile(SPECIAL, len(SPECIAL))
    found = [builder.add(k, size, first, builder.constant(other), rounds=rounds) for k in BINARY]
    found += [builder.add("function", size, first, name=name, rounds=rounds) for name in FUNCTIONS]
    program = ending_in(builder, found)
    [wanted] = assert_same_on_both(lambda machine: [run(machine, program, given)])
    assert ((wanted != 0) & (abs(wanted) < 2**-126)).any()


@pytest.mark.parametrize(("count", "width"), [(1, 1), (1, 960), (3, 15), (17, 37), (40, 275)])
def test_sums_keep_their_strands_and_the_order_of_folding(count, width):
    builder, given = Builder(), numbers(2, ROWS, count * width)
    # Large terms that cancel leave what FP64 lost, and that depends on the order.
    pairs = given[0].reshape(count, width)[:, : width // 4 * 4].reshape(count, -1, 4)
    pairs[..., 0] *= 2.0**45
    pairs[..., 3] = -pairs[:, ::-1, 0]
    given[1] *= 2.0**-130
    first = builder.value(count * width)
    found = [builder.add("sum", count, first, index=width, rounds=r) for r in (False, True)]
    program = ending_in(builder, found)
    assert_same_on_both(lambda machine: [run(machine, program, given)])


@pytest.mark.parametrize(("runs", "longest"), [(1, 1091), (3, 300), (40, 33), (300, 2)])
def test_gathers_and_overlapping_scatters(runs, longest):
    random, builder, size = np.random.default_rng(runs), Builder(), 2 * longest
    starts, lengths = random.integers(0, longest, runs), random.integers(1, longest + 1, runs)
    steps = np.arange(runs) % 3 != 2
    picks = np.concatenate(
        [a + np.arange(n) * s for a, n, s in zip(starts, lengths, steps, strict=True)]
    )
    first = builder.value(size)
    gathered = builder.part(first, picks)
    scattered, table = builder.add("zero", size), builder.program.ops[0].inputs[1]
    builder.program.ops.append(Op("scatter", scattered, (gathered, table)))
    program = ending_in(builder, [gathered, scattered])
    assert_same_on_both(lambda machine: [run(machine, program, numbers(3, ROWS, size))])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", SIZES)
def test_tokens_and_positions_pick_their_rows(size, dtype):
    builder, weight = Builder(), torch.from_numpy(numbers(4, 45, size)).to(dtype)
    builder.program.matrices.append(Matrix((("embedding", False),), size, 45))
    token, position = builder.add("token", 1), builder.add("position", 1)
    found = [builder.add("embed", size, token, rounds=rounds) for rounds in (False, True)]
    found.append(builder.add("row_of", size, position, builder.constant(numbers(5, 7, size))))
    program = ending_in(builder, [*found, token, position])

    def trial(machine):
        weights = [Weights(machine.panels(weight), dtype == torch.bfloat16)]
        return [run(machine, program, None, weights, token=[0, 44, 99], position=[6, 1, 99])]

    [wanted] = assert_same_on_both(trial)
    assert np.array_equal(wanted[:, :size], weight[[0, 44, 44]].float())


@pytest.mark.parametrize(("kind", "rounds"), [("site", 0), ("site", 1), ("site_gradient", 0)])
@pytest.mark.parametrize("size", SIZES)
def test_edits_at_a_site_and_their_gradients(size, kind, rounds):
    builder = Builder()
    builder.program.sites += [Site(0), Site(1)]
    builder.program.result = builder.add(kind, size, builder.value(size), rounds=rounds, index=1)
    actions = [*EditKind, EditKind.ADD_RELATIVE, EditKind.ADD_RELATIVE, EditKind.ADD]

    def trial(machine):
        edits = []
        for number, action in enumerate(actions):
            places = machine.put(np.roll(np.array([1, -1, 0], np.int32), number))
            given, before, gradient = map(machine.put, numbers(number, 3, 2, size))
            fired, site = machine.put(np.zeros(2, np.int32)), int(number < len(actions) - 1)
            edits.append(EditRecord(site, action, places, given, fired, before, gradient))
        table = machine.put(np.array(edits, np.int64))
        given = numbers(9, ROWS, size)
        found = run(machine, builder.program, given, edits=table, edit_count=len(edits))
        written = [machine.get(address).astype("f4") for edit in edits for address in edit[3:]]
        return [found, *written]

    assert_same_on_both(trial)


@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize("cache", [CacheSpec(1, 1, 1), CacheSpec(3, 14, 21), CacheSpec(5, 64, 64)])
def test_keys_and_values_go_to_their_slot(cache, is_bf16):
    builder, sizes = Builder(), [cache.heads * cache.key_width, cache.heads * cache.value_width]
    builder.program.caches += [CacheSpec(1, 3, 5), cache]
    first = builder.add(
        "function", sum(sizes), builder.value(sum(sizes)), name="identity", rounds=is_bf16
    )
    builder.add("store", 0, first, builder.part(first, sizes[0] + np.arange(sizes[1])), index=1)
    builder.program.result = first
    block = np.full(
        sum(map(numbers_in_block, builder.program.caches)), 7, "u2" if is_bf16 else "u4"
    )

    def trial(machine):
        blocks, given = [machine.put(block), machine.put(block)], numbers(6, ROWS, sum(sizes))
        places = {"blocks": machine.put(blocks), "slot": [0, SLOTS - 1, SLOTS]}
        run(machine, builder.program, given, is_bf16=is_bf16, **places)
        return [machine.get(each).view("f4") for each in blocks]

    assert_same_on_both(trial)


def chain_of(length):
    builder = Builder()
    value = builder.value(5)
    for _ in range(length):
        value = builder.add("add", 5, value, builder.constant([1, 2, 3, 4, 5]))
    builder.program.result = value
    return builder.program


def test_a_row_runs_only_its_own_instructions_of_a_long_stage():
    spans = {"early": [70, 1, 33], "start": [0, 31, 64], "stop": [0, 65, 70]}
    found = run(Gpu(), chain_of(70), np.zeros((ROWS, 5), np.float32), **spans)
    assert found[:, 0].tolist() == [70, 35, 39]


def test_a_bucket_wastes_less_than_a_third():
    assert sorted(set(map(bucket_of, range(1, 33)))) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(count <= bucket_of(count) < 1.5 * count for count in range(1, 5000))


def test_a_graph_serves_its_bucket_and_the_least_used_gives_its_memory_back(monkeypatch):
    machine, recorded, freed = Gpu(), [], []
    record = machine.device.record
    monkeypatch.setattr(machine.device, "record", lambda each: recorded.append(0) or record(each))
    monkeypatch.setattr(machine.device, "free", freed.append)
    monkeypatch.setattr(gpu_library, "MOST_GRAPHS", 2)
    for count, graphs in [(6, 1), (5, 1), (1, 2), (6, 2), (2, 3), (5, 3), (1, 4)]:
        given = numbers(count, count, 5)
        assert np.array_equal(run(machine, chain_of(1), given), given + np.arange(1, 6, dtype="f4"))
        assert (len(recorded), len(freed)) == (graphs, max(graphs - 2, 0))


@pytest.mark.parametrize(
    ("early", "start", "stop", "launches"), [(0, 0, 4, 9), (0, 3, 4, 3), (1, 3, 4, 5), (0, 0, 2, 5)]
)
def test_stages_that_no_row_runs_are_not_launched(early, start, stop, launches):
    """One launch lists the members. Each matmul's stage takes two."""
    machine, builder = Gpu(), Builder()
    builder.program.matrices.append(Matrix((("mixing", False),), 5, 5))
    given = builder.value(5)
    builder.program.result = [builder.add("linear", 5, given) for _ in range(4)][stop - 1]
    weights = [Weights(machine.panels(torch.eye(5).bfloat16()), True)]
    own = {"early": early, "start": start, "stop": stop}
    found = run(machine, builder.program, numbers(7, ROWS, 5), weights, **own)
    assert np.array_equal(found, numbers(7, ROWS, 5))
    assert machine.device.launches == launches
