"""Our calls of the driver, through the real `cuda-bindings`."""

import gc
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from replaycert import BadInput
from replaycert.engine.known_gpu_answers import checked_gpu
from replaycert.kernels.gpu import driver
from replaycert.kernels.gpu.buffer import Buffer
from tests.kernels.stand_in_driver import StandInDriver

REFUSALS = {
    1: r"An old card has compute capability 7\.5.*REPLAYCERT_MATMUL=stock",
    2: "A virtual card has no memory pools",
    3: r"cuda:3 is not available: there are 3 GPU\(s\)",
}


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(BadInput, match=r"needs the package cuda-bindings.*replaycert\[cuda\]"):
        driver.open_device(98)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a libcuda")
def test_on_a_stand_in_for_the_drivers_library(tmp_path, request):
    command = sys.executable, "-m", "tests.kernels.test_gpu_driver", tmp_path
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def use_the_driver(library):
    for index, said in REFUSALS.items():
        with pytest.raises(BadInput, match=said):
            driver.open_device(index)
    gpu = driver.open_device(0)
    assert (gpu.name, gpu.total_bytes()) == ("A new card", library.gpu.total_bytes())
    with ThreadPoolExecutor(1) as scheduler:  # which did not open it
        assert scheduler.submit(checked_gpu, 0).result() is gpu
    driver.SPARE_BYTES = -1  # so that each free trims the pool
    memory, found = Buffer(gpu, 8), np.zeros(8, np.uint8)
    gpu.upload(memory.address, np.arange(8, dtype=np.uint8))
    gpu.clear(memory.address + 2, 4)
    gpu.download(memory.address, found)
    assert found.tolist() == [0, 1, 0, 0, 0, 0, 6, 7]
    with pytest.raises(MemoryError):
        gpu.allocate(gpu.total_bytes())
    del memory
    gc.collect()
    assert (gpu.free_bytes(), library.graphs, library.depth) == (gpu.total_bytes(), {}, 0)
    assert not library.errors


if __name__ == "__main__":
    stand_in = StandInDriver(Path(sys.argv[1]))
    try:
        use_the_driver(stand_in)
    finally:
        print(stand_in.errors)
