"""The smallest cohort and check that can be cut off half way."""

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Cohort, Vector, check
from tests.cells import EASY, GIVEN, GRID
from tests.tiny import HIDDEN

COHORT = [GIVEN, GRID[0]]
CELLS = [replace(EASY, prompt=f"the {word} sky is") for word in ("old", "red")]
VECTOR = Vector({1: np.random.default_rng(0).normal(0, 0.1, HIDDEN)})


def run_cohort(out, on_progress=lambda *_: None, device=None, **options):
    return Cohort(COHORT, out, **options).run(device=device, on_progress=on_progress)


def run_check(out, **options):
    return check(VECTOR, CELLS, controls=1, report=out, **options)


def begin(study, out, **options):
    def interrupt(done, *_):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study(out, on_progress=interrupt, **options)


EITHER_STUDY = pytest.mark.parametrize("study", [run_cohort, run_check])
