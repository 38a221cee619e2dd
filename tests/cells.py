"""Cells for the tiny Llama, which says "grey" after this prompt, and ways to look into a store."""

from contextlib import closing

import numpy as np

from replaycert import Cell
from replaycert.audit.run import Run
from replaycert.audit.store import Store

PROMPT = "the sky is"
EASY = Cell(prompt=PROMPT, target="green", candidates=["grey", "blue"])
GIVEN = Cell(prompt=PROMPT, target="grey", candidates=["green"])
UNREACHABLE = Cell(prompt=PROMPT, target="~|^~|^", candidates=["grey"])
GRID = [
    Cell(prompt=prompt, target=target, candidates=["green", "grey", "red"])
    for prompt in (PROMPT, "the old sky is")
    for target in ("green", "grey", "red")
]
EASY_FLAGS = "--prompt", PROMPT, "--target", "green", "--candidate", "grey"


def logged(store, run_id):
    """A run's entries and events."""
    with closing(Store(store)) as opened:
        run = Run.find(opened, run_id)
        return run.entries, list(run.events())


def log_size(store):
    with closing(Store(store)) as opened:
        return opened.verifier().open(opened.checkpoint()).size


def gives_up(probe, budget):
    yield probe.propose(np.zeros(probe.shape))
