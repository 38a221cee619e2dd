"""What the parts share: the two sides' source, and the workers that outlive a part."""

import os
import subprocess
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from side_by_side.worker import Worker

RELEASE = "f13465c"
ROOT = Path(__file__).parents[2]
SIDES = "release", "ours"


class Bench(ExitStack):
    def __init__(self, folder, model, threads):
        super().__init__()
        self.folder, self.model, self.threads = folder, model, threads
        self._sources = {"release": unpack_release(folder), "ours": ROOT / "src"}
        self._products = {}

    def environment(self, side):
        """For a process that imports this side's `replaycert`."""
        paths = [self._sources[side], ROOT / "benchmarks", ROOT, os.environ.get("PYTHONPATH")]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "OMP_NUM_THREADS": str(self.threads),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }

    def start(self, class_name, *arguments, side="ours"):
        """A new worker, for a `with` block."""
        return closing(Worker(self.environment(side), class_name, *arguments))

    def product(self, side):
        if side not in self._products:
            arguments = self._sources[side], self.model, self.folder / side
            class_name = "side_by_side.product:Product"
            if side == "ours":
                class_name = "side_by_side.counted_product:CountedProduct"
            started = self.start(class_name, *arguments, side=side)
            self._products[side] = self.enter_context(started)
        return self._products[side]

    @cached_property
    def peaks(self):
        return self.enter_context(self.start("side_by_side.peaks:Peaks", self.threads))


def unpack_release(folder):
    archive = folder / "release.tar"
    subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, RELEASE, "src"], check=True)
    subprocess.run(["tar", "-x", "-f", archive, "-C", folder], check=True)
    return folder / "src"


def in_turn(arms, round_number):
    """Every other round goes backwards, so that no arm always follows the same one."""
    return list(reversed(arms)) if round_number % 2 else list(arms)


def tokens_alike(first, second):
    """How many they begin with."""
    pairs = list(zip(first, second, strict=False))
    return next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))
