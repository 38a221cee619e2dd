"""ReplayCert as an arm. It uses only the public API that both sides have."""

import tempfile
import time
from functools import cached_property
from pathlib import Path

import replaycert
from replaycert import Cohort, Runtime, load_protocol

DEFAULT = load_protocol("default")
PROTOCOLS = {"emit": DEFAULT, "select": DEFAULT.extend(name="select", utility="select")}


class Product:
    def __init__(self, source, model, folder):
        if not Path(replaycert.__file__).is_relative_to(source):
            raise RuntimeError(f"replaycert came from {replaycert.__file__}, not from {source}")
        folder.mkdir()
        self._model, self._folder = model, folder

    @cached_property
    def _runtime(self):
        runtime = Runtime(self._model, store=self._folder / "store")
        runtime.load()
        return runtime

    def request(self, cell, utility):
        """Seconds, and whether it was committed."""
        runtime = self._runtime
        began = time.perf_counter()
        outcome = runtime.run(cell, protocol=PROTOCOLS[utility])
        return time.perf_counter() - began, outcome.status == "committed"

    def run_cohort(self, cells):
        """Seconds for `select` cells once the model has loaded, and how many were committed."""
        times, folder = [], Path(tempfile.mkdtemp(dir=self._folder))
        cohort = Cohort(
            cells,
            folder / "out",
            model=self._model,
            protocol=PROTOCOLS["select"],
            store=folder / "store",
        )
        summary = cohort.run(on_progress=lambda *_: times.append(time.perf_counter()))
        return times[-1] - times[0], summary.committed
