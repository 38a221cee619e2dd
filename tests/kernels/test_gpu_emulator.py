"""The emulator runs what a card would, and shows what a card would get wrong."""

import numpy as np
import pytest

from replaycert.kernels.cpu.library import address_of
from replaycert.kernels.gpu import emulated_code
from replaycert.kernels.gpu.compiler import ptx_of
from replaycert.kernels.gpu.device import Kernel, Launch
from replaycert.kernels.gpu.emulator import DeviceFault, Emulator
from replaycert.kernels.values import MemoryArray

THREADS = 64
NUMBERS = np.arange(2 * THREADS, dtype=np.float32)
REVERSED = NUMBERS.reshape(2, THREADS)[:, ::-1].ravel()


def run(body, offset=0):
    device, found = Emulator(), np.empty_like(NUMBERS)
    address = device.allocate(NUMBERS.nbytes)
    device.upload(address, NUMBERS)
    kernel = Kernel("trial", body, THREADS, shared_bytes=4 * THREADS)
    device.record([Launch(kernel, (1, 2), (address + offset,))]).replay()
    device.download(address, found)
    return found


def reverse(code, address, skips=""):
    numbers, shared = MemoryArray(address, "fp32").at(code.y * THREADS), code.shared("fp32")
    code.copy_async(numbers.at(code.thread), shared.at(code.thread), 4)
    if skips != "commit":
        code.commit_copies()
    code.wait_for_copies(1 if skips == "wait" else 0)
    if skips != "barrier":
        code.barrier()
    other_warp = shared.load((code.thread + 32) % THREADS)
    numbers.store(code.thread, code.from_lane(other_warp, 31 - code.thread % 32))


def whole_reverse(code, address):
    reverse(code, address)


def test_threads_share_numbers_through_copies_barriers_and_shuffles():
    assert np.array_equal(run(whole_reverse), REVERSED)


def test_the_same_kernel_compiles_to_ptx():
    ptx = ptx_of(Kernel("trial", whole_reverse, THREADS, 4 * THREADS))
    for wanted in (".entry trial", ".maxntid 64", "cp.async.ca", "shfl.sync.idx", "ld.shared.b32"):
        assert wanted in ptx


@pytest.mark.parametrize("skips", ["commit", "wait", "barrier"])
def test_a_missing_step_gives_nan(skips):
    assert np.isnan(run(lambda code, address: reverse(code, address, skips))).any()


@pytest.mark.parametrize(
    ("offset", "fault"),
    [(4, "outside global memory"), (-4, "outside global memory"), (2, "misaligned address")],
)
def test_a_bad_address_is_a_fault(offset, fault):
    with pytest.raises(DeviceFault, match=fault):
        run(whole_reverse, offset)


def divergent(code, address):
    with code.when(code.thread < 32):
        code.barrier()


def past_shared(code, address):
    code.shared("fp32").store(code.thread + 1, code.filled(0, None))


def misaligned_vector(code, address):
    MemoryArray(address, "fp32").store(2, code.filled(0, 4))


def never_waits(code, address):
    with code.loop(0, 300):
        code.copy_async(MemoryArray(address, "fp32"), code.shared("fp32"))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (divergent, "divergent barrier"),
        (past_shared, "outside shared memory"),
        (misaligned_vector, "misaligned address"),
        (never_waits, "too many copies"),
    ],
)
def test_what_a_card_does_not_allow_is_a_fault(body, fault):
    with pytest.raises(DeviceFault, match=fault):
        run(body)


def test_the_hosts_addresses_and_freed_ones_are_refused():
    device, kernel = Emulator(), Kernel("trial", whole_reverse, THREADS, 4 * THREADS)
    freed = device.allocate(NUMBERS.nbytes)
    device.free(freed)
    device.allocate(NUMBERS.nbytes)
    for address in (address_of(NUMBERS), freed):
        with pytest.raises(DeviceFault, match="outside global memory"):
            device.launch(Launch(kernel, (1, 1), (address,)))
        with pytest.raises(DeviceFault, match="outside global memory"):
            device.upload(address, NUMBERS)
        with pytest.raises(DeviceFault, match="not an allocation"):
            device.free(address)


def test_a_launch_that_a_card_would_refuse_is_refused():
    device, kernel = Emulator(), Kernel("trial", whole_reverse, THREADS, 4 * THREADS)
    for launch, fault in [
        (Launch(kernel, (0, 1), (0,)), "a grid of"),
        (Launch(kernel, (1, 65536), (0,)), "a grid of"),
        (Launch(kernel, (1, 1), (0, 0)), "2 arguments for 1"),
        (Launch(kernel._replace(threads=48), (1, 1), (0,)), "a block of"),
        (Launch(kernel._replace(shared_bytes=2**17), (1, 1), (0,)), "a block of"),
    ]:
        with pytest.raises(DeviceFault, match=fault):
            device.launch(launch)


def test_memory_starts_dirty_and_runs_out():
    device, found = Emulator(capacity=1024), np.zeros(256, np.float32)
    device.download(device.allocate(1024), found)
    assert np.isnan(found).all()
    with pytest.raises(MemoryError):
        device.allocate(1)


def test_an_empty_allocation_and_a_strided_array_are_refused():
    device = Emulator()
    with pytest.raises(DeviceFault, match="0 bytes"):
        device.allocate(0)
    with pytest.raises(DeviceFault, match="not contiguous"):
        device.upload(device.allocate(NUMBERS.nbytes), NUMBERS[::2])


def test_a_thread_that_outgrows_its_frame_is_a_fault(monkeypatch):
    monkeypatch.setattr(emulated_code, "FRAME_BYTES", 16)
    with pytest.raises(DeviceFault, match="too many variables"):
        run(lambda code, address: reverse(code, address, "nothing"))
