"""Writers that die. It runs as a program, with no torch, so that forking is quick and safe."""

import ctypes
import itertools
import os
import random
import signal
import sys
import time
import traceback
from contextlib import closing
from pathlib import Path

from replaycert import ReplayCertError, verify_log
from replaycert.audit.ledger import Ledger
from replaycert.audit.stored_run import StoredRun
from tests import records

REFUSED, BROKE = 2, 3


def fork_writer(store, runs, before=lambda: None):
    """A child that logs runs, and reports each outcome only once the ledger has returned it."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, reading
    try:
        before()
        ledger = Ledger(store)
        for _ in runs:
            run_id = records.certified(ledger)
            os.write(writing, f"{run_id} certified\n".encode())
            ledger.commit(run_id, records.FINAL)
            os.write(writing, f"{run_id} committed\n".encode())
    except ReplayCertError:
        os._exit(REFUSED)
    except BaseException:
        traceback.print_exc()
        os._exit(BROKE)
    os._exit(0)


def collect(child, pipe):
    with os.fdopen(pipe) as lines:
        acknowledged = dict(line.split() for line in lines)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), acknowledged


def check(store, acknowledged):
    with closing(Ledger(store)) as ledger:
        for run_id, status in acknowledged.items():
            assert StoredRun.find(ledger.store, run_id).verdict.status in (status, "committed")
        records.committed(ledger)
    runs = verify_log(store).runs
    assert "open" not in runs
    return runs


def at_each_write(folder, kills):
    arm, interrupted = ctypes.CDLL(None).arm, 0
    for point in itertools.count():
        store = folder / str(point)
        code, acknowledged = collect(*fork_writer(store, [1], lambda n=point: arm(n, kills)))
        assert code in (0, -signal.SIGKILL if kills else REFUSED), code
        interrupted += check(store, acknowledged).get("failed_closed", 0)
        if code == 0:
            break
    return point, interrupted


def at_random(store, kills=200):
    """Two writers share the store, and each is killed and replaced in turn."""
    rng, acknowledged = random.Random(0), {}
    writers = [fork_writer(store, itertools.count()) for _ in range(2)]
    for left in reversed(range(kills)):
        time.sleep(rng.uniform(0, 0.05))
        os.kill(writers[0][0], signal.SIGKILL)
        code, more = collect(*writers.pop(0))
        assert code == -signal.SIGKILL, code
        acknowledged |= more
        writers += [fork_writer(store, itertools.count())] if left > 1 else []
    return len(acknowledged), check(store, acknowledged).get("failed_closed", 0)


if __name__ == "__main__":
    how, folder = sys.argv[1], Path(sys.argv[2])
    print(*(at_random(folder) if how == "random" else at_each_write(folder, how == "kill")))
