"""Records of a run that never touched a model, for the code that judges records."""

import os
import secrets
import subprocess
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
from msgspec.structs import replace

from replaycert import Action, Cell
from replaycert.audit.commit import FinalReplay
from replaycert.certs.entries import Release, Verdict
from replaycert.certs.events import (
    Logged,
    Measurement,
    Restored,
    Stamp,
    TierClosed,
    TierOpened,
    Trial,
)
from replaycert.certs.gates import Replay
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.terms import Environment, ModelIdentity, Subject, Terms
from replaycert.wire.codec import LATEST

CELL = Cell(prompt="p", target="a", candidates=["b"])
SUBJECT = Subject(b"s" * 32, CELL, "2026-01-01", (1,), ((2,), (3,)), LATEST)
TERMS = Terms(
    ModelIdentity("model", None, b"w" * 32, b"t" * 32, depth=4, hidden=4),
    Environment("2", "5", "cpu", "some", 1, "sdpa", "stock"),
    DEFAULT,
    SUBJECT.digest,
    SUBJECT.shape,
    LATEST,
)
ACTION = Action(np.full((3, 3, 4), 0.01))
CLEAN = Measurement(b"o" * 32, hooks=0, weights=0)
BF16 = Replay((-1.0, -2.0), (-2.0, -1.0), (), 0, (1.0,), 1.0, (2, 2, 2, 0, 0, 0, 0, 0, 0))
FP32 = replace(BF16, reordered=BF16.scores)
CERTIFIED = Verdict("certified", None, 1, SUBJECT.name_of(ACTION))
COMMITTED = replace(CERTIFIED, status="committed")
RELEASE = Release(SUBJECT.salt, "a", "", ())


def stamp(tier=0, terms=TERMS):
    return Stamp(terms.binding, tier, b"r" * 32, b"r" * 32)


def restored(terms=TERMS):
    return Restored(stamp(0, terms), CLEAN.snapshot, CLEAN, CLEAN)


def opened(tier=1, terms=TERMS):
    return TierOpened(stamp(tier, terms))


def closed(tier=1, terms=TERMS):
    return TierClosed(stamp(tier, terms), CLEAN)


def trial(tier=1, source="finder", action=ACTION, terms=TERMS, fp32=FP32, **bf16):
    return Trial(
        stamp(tier, terms),
        source,
        SUBJECT.name_of(action),
        CLEAN,
        CLEAN,
        fp32,
        replace(BF16, **bf16),
    )


def final(action=ACTION, terms=TERMS, **changes):
    """It runs the serving precision alone, and reads no baseline."""
    return trial(1, "final", action, terms, Replay(), **{"unsteered": ()} | changes)


FINAL = FinalReplay(final(), RELEASE)


def certified(ledger, terms=TERMS, subject=SUBJECT, action=ACTION):
    """Log a run whose first proposal misses and whose second passes."""
    run = ledger.start(terms, subject)
    missed = trial(1, "finder", action, terms, leads=(0.1,))
    run.record([Logged(restored(terms)), Logged(opened(1, terms)), Logged(missed, action)])
    run.save_progress()
    run.record([Logged(trial(1, "finder", action, terms), action)])
    run.decide("exhausted")
    return run.id


@contextmanager
def on_another_machine():
    """Where nothing is known of what has been signed, so that a copy of a store can be forked."""
    with TemporaryDirectory() as state, mock.patch.dict(os.environ, REPLAYCERT_STATE=state):
        yield


def committed(ledger):
    run_id = certified(ledger)
    ledger.commit(run_id, FINAL)
    return run_id


def asking(ledger, prompt, cell_id=None):
    """Log a committed run that has its own prompt and salt."""
    subject = replace(
        SUBJECT, salt=secrets.token_bytes(32), cell=replace(CELL, prompt=prompt, id=cell_id)
    )
    terms = replace(TERMS, subject=subject.digest)
    passed, last = (
        replace(each, action=subject.name_of(ACTION))
        for each in (trial(terms=terms), final(terms=terms))
    )
    run = ledger.start(terms, subject)
    run.record([Logged(restored(terms)), Logged(opened(1, terms)), Logged(passed, ACTION)])
    run.decide_and_commit("exhausted", FinalReplay(last, None))
    return run.id


def bytes_in(folder):
    """Another process reads them, since closing a file here would drop SQLite's locks on it."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return subprocess.run(["cat", *files], capture_output=True, check=False).stdout
