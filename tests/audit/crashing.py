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
from replaycert.audit.backup import back_up
from replaycert.audit.erasure import Eraser
from replaycert.audit.key_file import KEY_FILE, read_key
from replaycert.audit.ledger import Ledger
from replaycert.audit.schema import MARK_UNCOMPACTED
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.writer import LogWriter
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


def with_a_fault(work, point, kills):
    """Whether a child got through `work` with that fault at its write of that number."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL if kills else REFUSED), code
        return code == 0
    try:
        ctypes.CDLL(None).arm(point, kills)
        work()
    except ReplayCertError:
        os._exit(REFUSED)
    except BaseException:
        traceback.print_exc()
        os._exit(BROKE)
    os._exit(0)


def one_run_in(store):
    """Returns the log's key."""
    with closing(Ledger(store)) as ledger:
        records.committed(ledger)
        return str(ledger.store.verifier())


def during_a_rotation(folder, kills):
    """Returns the number of writes, and at how many the fault left the key rotated."""
    rotated = 0
    for point in itertools.count():
        key = one_run_in(store := folder / str(point))
        is_done = with_a_fault(lambda s=store: LogWriter(Store(s)).rotate_key(), point, kills)
        keys = verify_log(store, key=key).keys
        assert check(store, {}) == {"committed": 2}
        assert str(read_key(store / KEY_FILE).signer.verifier) == keys[-1]
        if is_done:
            assert len(keys) == 2
            break
        rotated += len(keys) - 1
    return point, rotated


def during_a_backup(folder, kills):
    """Returns the number of writes, and at how many the fault left no backup."""
    key, absent = one_run_in(store := folder / "store"), 0
    target = folder / "backups" / DATABASE
    target.parent.mkdir()
    for point in itertools.count():
        is_done = with_a_fault(lambda: back_up(Store(store), target), point, kills)
        assert verify_log(store, key=key).runs == {"committed": 1}
        if not target.exists():
            assert not is_done
            absent += 1
            continue
        assert verify_log(target.parent, key=key) == verify_log(store, key=key)
        if is_done:
            assert list(target.parent.iterdir()) == [target]
            break
        target.unlink()
    return point, absent


def during_an_erasure(folder, kills):
    """Returns the number of writes, and at how many the fault left the run as it was.

    The store is marked as an earlier release's is, so faults also meet the rewriting of its file.
    """
    untouched = 0
    for point in itertools.count():
        with closing(Ledger(store := folder / str(point))) as ledger:
            ledger.store.select("PRAGMA synchronous = OFF")
            run_id = records.asking(ledger, "zebra", "zebra")
            ledger.store.select(MARK_UNCOMPACTED)

        def erase(store=store, run_id=run_id):
            Eraser(Ledger(store)).erase_run(run_id)

        is_done = with_a_fault(erase, point, kills)
        found = verify_log(store, allow_erased=True)
        assert found.runs == {"committed": 1}
        if not found.erased:
            assert not is_done
            untouched += 1
            assert with_a_fault(erase, -1, kills)
        assert b"zebra" not in records.bytes_in(store)
        if is_done:
            break
    return point, untouched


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
    if how == "random":
        print(*at_random(folder))
    else:
        work = {
            "run": at_each_write,
            "rotation": during_a_rotation,
            "backup": during_a_backup,
            "erasure": during_an_erasure,
        }
        print(*work[sys.argv[3]](folder, how == "kill"))
