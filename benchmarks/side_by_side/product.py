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

    def run_cohort(self, pause, cells):
        """Run `select` cells in turns, and return how many were committed.

        It pauses once the model has loaded. Resumed with a number, it works until so many cells in
        all are done, and pauses with the seconds that took. A cohort for each turn would load the
        weights each time.
        """
        goal, began = 0, time.perf_counter()

        def on_progress(done, _total):
            nonlocal goal, began
            while done >= goal:
                goal = pause(time.perf_counter() - began)
                began = time.perf_counter()

        folder = Path(tempfile.mkdtemp(dir=self._folder))
        cohort = Cohort(
            cells,
            folder / "out",
            model=self._model,
            protocol=PROTOCOLS["select"],
            store=folder / "store",
        )
        return cohort.run(on_progress=on_progress).committed
