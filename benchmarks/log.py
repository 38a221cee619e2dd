"""How appending and verifying scale from 10,000 to 100,000 runs.

One real run on the default model is the pattern. Each copy has its own id, salt and action.
"""

import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from replaycert import Action, Runtime
from replaycert.audit.ledger import Ledger, now
from replaycert.audit.stored_run import StoredRun
from replaycert.wire.encoding import encode
from replaycert.certs.entries import Start
from replaycert.certs.events import Logged, Trial

SIZES = 10_000, 100_000
TIMED_APPENDS = 300
VERIFY = """
import os, sys, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from replaycert import verify_log
began = time.perf_counter()
runs = verify_log(sys.argv[1]).runs["committed"]
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0].split()[1]
print(f"verified {runs / (time.perf_counter() - began):,.0f} runs/s in {int(peak) / 1000:.0f} MB")
"""


def copy_of(run):
    subject = replace(run.subject, salt=secrets.token_bytes(32))
    terms = replace(run.terms, subject=subject.digest)
    action = Action(run.last_action.values * np.random.uniform(0.9, 1))

    def moved(event):
        event = replace(event, stamp=replace(event.stamp, binding=terms.binding))
        if isinstance(event, Trial):
            return Logged(replace(event, action=action.digest), action)
        return Logged(event)

    [final] = run.blobs.events(run.commit.trajectory)
    release = replace(run.release, salt=subject.salt)
    return terms, subject, list(map(moved, run.events())), moved(final).event, release


def append(ledger, run):
    """Seconds for one run through the ledger's own three durable transactions."""
    terms, subject, events, final, release = copy_of(run)
    began = time.perf_counter()
    opened = ledger.start(terms, subject)
    for logged in events:
        opened.record(logged, goes_on=logged is not events[-1])
    verdict = opened.decide("exhausted")
    ledger.commit(opened.id, final, replace(verdict, status="committed"), release)
    return time.perf_counter() - began


def fill(ledger, run, count):
    """The same entries, many runs to a transaction."""
    for first in range(0, count, 500):
        with ledger.writing() as batch:
            for _ in range(min(500, count - first)):
                terms, subject, events, final, release = copy_of(run)
                run_id, verdict = secrets.token_hex(16), replace(run.verdict, action=final.action)
                batch.keep("subject", encode(subject))
                batch.entries.append(
                    Start(run_id=run_id, step=0, time=now(), terms=terms, attempt=None)
                )
                batch.decide(run_id, 1, events, replace(verdict, status="certified"))
                batch.commit(run_id, 2, final, verdict, release)


def main(folder):
    cell = json.loads(
        (Path(__file__).parents[1] / "examples/two-digit.jsonl").read_text().split("\n")[0]
    )
    with Runtime(store=folder / "pattern", protocol="paper") as runtime:
        run_id = runtime.run(cell).run_id
    pattern = StoredRun.find(Ledger(folder / "pattern").store, run_id)
    events = list(pattern.events())
    pattern.events = lambda: events
    ledger, held = Ledger(folder / "log"), 0
    for size in SIZES:
        fill(ledger, pattern, size - held - TIMED_APPENDS)
        os.sync()
        each = statistics.median(append(ledger, pattern) for _ in range(TIMED_APPENDS))
        print(f"{size:,} runs: appending takes {1000 * each:.1f} ms; ", end="", flush=True)
        subprocess.run([sys.executable, "-c", VERIFY, folder / "log"], check=True)
        held = size


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
