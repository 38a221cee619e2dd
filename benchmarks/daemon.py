"""The daemon under load, as its own process on loopback: `python -m benchmarks.daemon`.

The model is the tests' tiny Llama, so that the daemon's own costs are not hidden by the model's.
"""

import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from replaycert import Runtime, verify_log
from replaycert.audit.store import Store
from replaycert.defaults import MODEL
from tests import tiny
from tests.cells import EASY, UNREACHABLE
from tests.daemon.serving import in_process

REQUESTS, WARM_UP, QUEUE = 5000, 500, 8


def seconds(call, *arguments, **keywords):
    began = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - began


def overhead(http, model, folder):
    """The same run over HTTP, and in this process with all time in the store taken off."""
    in_store, transaction = [], Store.transaction

    @contextmanager
    def timed(store):
        began = time.perf_counter()
        with transaction(store):
            yield
        in_store.append(time.perf_counter() - began)

    served, bare = [], []
    with (
        Runtime(model, store=folder / "bare") as runtime,
        patch.object(Store, "transaction", timed),
    ):
        for _ in range(200):
            served.append(seconds(http.post, "/v1/run", json=EASY.to_dict()))
            time.sleep(0.02)  # until the other process's threads have stopped spinning
            in_store.clear()
            bare.append(seconds(runtime.run, EASY) - sum(in_store))
            time.sleep(0.02)
    served, bare = 1000 * np.median(served), 1000 * np.median(bare)
    print(f"median run: {served:.1f} ms served, {bare:.1f} ms bare; {served - bare:.1f} ms added")


def memory(http):
    """Every request has a new prompt and its own idempotency key."""

    def ask(n):
        base = len(tiny.WORDS)
        words = " ".join(tiny.WORDS[n // base**place % base] for place in range(4))
        cell = {"prompt": f"{words} the sky is", "target": "grey", "deadline": 0.25}
        reply = http.post("/v1/run", json=cell, headers={"Idempotency-Key": str(n)})
        return reply.json()["status"]

    process = psutil.Process(http.process.pid)
    with ThreadPoolExecutor(4) as pool:
        statuses = Counter(pool.map(ask, range(WARM_UP)))
        warm = process.memory_info().rss
        statuses.update(pool.map(ask, range(WARM_UP, WARM_UP + REQUESTS)))
    growth = process.memory_info().rss / warm - 1
    print(
        f"memory: {warm / 1e6:.0f} MB warm, {growth:+.1%} after {REQUESTS:,} more", dict(statuses)
    )


def overload(http, store):
    before = sum(verify_log(store).runs.values())
    cell = UNREACHABLE.to_dict() | {"protocol": "endless", "deadline": 3}
    with ThreadPoolExecutor(10 * QUEUE) as pool:
        replies = list(pool.map(lambda _: http.post("/v1/run", json=cell), range(10 * QUEUE)))
    taken = [reply.json() for reply in replies if reply.status_code == 200]
    kept = sum(http.get(f"/v1/runs/{outcome['run_id']}").json() == outcome for outcome in taken)
    logged = sum(verify_log(store).runs.values()) - before
    codes = dict(Counter(reply.status_code for reply in replies))
    print(
        f"{10 * QUEUE} at once on a queue of {QUEUE}: {codes}; {logged} logged, {kept} found again"
    )


def health(http, name):
    cell = UNREACHABLE.to_dict() | {"protocol": "endless", "deadline": 60}
    later = {"Prefer": "respond-async"}
    places = [
        http.post("/v1/run", json=cell, headers=later).headers["Location"] for _ in range(QUEUE)
    ]
    waits = [time.sleep(0.01) or 1000 * seconds(http.get, "/healthz") for _ in range(1000)]
    running = sum(http.get(place).json()["status"] == "running" for place in places)
    print(f"/healthz beside {running} searches on {name}: P99 {np.percentile(waits, 99):.1f} ms")


def main(folder):
    model, store = tiny.save_model(folder / "model"), folder / "store"
    with in_process(model, store, "--queue", str(QUEUE)) as http:
        overhead(http, model, folder)
        memory(http)
        overload(http, store)
        health(http, "the tiny model")
    with in_process(MODEL, store) as http:
        health(http, MODEL)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
