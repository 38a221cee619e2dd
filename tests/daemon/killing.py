"""Chat streams from a daemon that is killed at random, and the log afterwards."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import httpx2

from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from tests import tiny
from tests.daemon.serving import in_process

CLIENTS = 10


@dataclass
class Heard:
    run_id: str | None = None
    text: str = ""
    has_finished: bool = False


def streams_through_kills(model, store, streams, kills, seed=0):
    """Each life of the daemon gets an equal share of the streams, and is killed amid them."""
    rng, heard = random.Random(seed), []
    for life in range(kills):
        share = [Heard() for _ in range(life, streams, kills)]
        fatal, has_text = rng.choice(share[len(share) // 2 :]), threading.Event()
        with in_process(model, store) as http, ThreadPoolExecutor(CLIENTS) as pool:
            asked = [
                pool.submit(_listen, http, _ask(rng), each, has_text if each is fatal else None)
                for each in share
            ]
            assert has_text.wait(600)
            time.sleep(rng.uniform(0, 0.02))
            http.process.kill()
        for each in asked:
            each.result()
        heard += share
    return heard


def not_in_the_log(store, heard):
    """The streams whose text the log did not release, or that ended with no commit of it."""

    def is_logged(each):
        run = StoredRun.of(opened, each.run_id)
        if each.has_finished:
            return run.release is not None and run.release.text == each.text
        return (run.release.text if run.release else run.partial_text or "").startswith(each.text)

    with closing(Store(store)) as opened:
        return [each for each in heard if each.text and not is_logged(each)]


def _ask(rng):
    message = {"role": "user", "content": " ".join(rng.sample(tiny.WORDS, 3))}
    return {"messages": [message], "max_tokens": rng.randint(20, 50), "stream": True}


def _listen(http, body, heard, has_text):
    with (
        suppress(httpx2.TransportError),
        http.stream("POST", "/v1/chat/completions", json=body) as response,
    ):
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                [choice], heard.run_id = chunk["choices"], chunk["id"]
                heard.text += choice["delta"].get("content") or ""
                heard.has_finished = choice["finish_reason"] in ("stop", "length")
                if has_text:
                    has_text.set()
