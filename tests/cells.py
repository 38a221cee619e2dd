"""Cells for the tiny Llama, which says "grey" after this prompt, and ways to look into a store."""

from contextlib import closing

import numpy as np

from replaycert import Cell, load_protocol
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun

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
HASTY_TIERS = [
    {"finder": "short-solve", "budget": 4},
    {"finder": "stride", "budget": 3},
    {"finder": "random-stride", "budget": 3},
]
HASTY = load_protocol("default").extend(name="hasty", tiers=HASTY_TIERS)
"""Gives an unreachable target up in a moment."""


def logged(store, run_id):
    """A run's entries and events."""
    with closing(Store(store)) as opened:
        run = StoredRun.find(opened, run_id)
        return run.entries, list(run.events())


def log_size(store):
    with closing(Store(store)) as opened:
        return opened.verifier().open(opened.checkpoint()).size


def gives_up(probe, budget):
    yield probe.propose(np.zeros(probe.shape))
