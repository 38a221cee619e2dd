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
from replaycert.audit.commit import FinalReplay
from replaycert.audit.ledger import Ledger
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import RELEASE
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

    [final] = run.blobs.events(run.commit)
    release = replace(run.release, salt=subject.salt)
    return terms, subject, list(map(moved, run.events())), moved(final).event, release


def append(ledger, run):
    """Seconds for one run through the ledger's own three durable transactions."""
    terms, subject, events, final, release = copy_of(run)
    began = time.perf_counter()
    opened = ledger.start(terms, subject)
    opened.record(events)
    opened.decide("exhausted")
    ledger.commit(opened.id, FinalReplay(final, release))
    return time.perf_counter() - began


def fill(ledger, run, count):
    """The same entries, many runs to a transaction."""
    for first in range(0, count, 500):
        with ledger._writing() as batch:  # `writing` refuses the entries of a run
            for _ in range(min(500, count - first)):
                terms, subject, events, final, release = copy_of(run)
                run_id, version = secrets.token_hex(16), terms.version
                committed = replace(run.verdict, action=final.action)
                batch.keep("subject", subject.blob)
                batch.entries += [
                    replace(run.start, run_id=run_id, terms=terms),
                    replace(
                        run.decision,
                        run_id=run_id,
                        step=1,
                        trajectory=batch.keep_events(events, version),
                        verdict=replace(committed, status="certified"),
                    ),
                    replace(
                        run.commit,
                        run_id=run_id,
                        step=2,
                        trajectory=batch.keep_events([Logged(final)], version),
                        verdict=committed,
                        release=batch.keep("release", RELEASE.write(release, version)),
                    ),
                ]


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
