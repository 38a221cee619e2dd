"""Mixed requests to a daemon that is killed again and again, on a tiny model.

    python -m benchmarks.soak FOLDER [REQUESTS [KILLS]]

Every outcome that a client was given must be in the log as it was given, and no key may commit
twice. The first half of the requests has no kill, so that it shows whether memory stays level.
Then it is killed as often again amid chat streams, none of which may give text that the log lacks.
"""

import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx2
import psutil

from replaycert import verify_log
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from tests import tiny
from tests.daemon.killing import not_in_the_log, streams_through_kills
from tests.daemon.serving import in_process, until

CLIENTS = 8
STREAMS_A_KILL = 25
BRIEF = """
extends = "default"
[limits]
write = 0.5
reply_energy = 30
prompt_energy = 0.6
energy = 2
[[tiers]]
finder = "short-solve"
budget = 3
"""


class Soak:
    def __init__(self):
        self.http = None
        self.answers = {}
        """By key: the run, and the text that was released, if any."""
        self.statuses = Counter()

    def ask(self, number):
        rng = random.Random(number)
        prompt, word = " ".join(rng.sample(tiny.WORDS, 3)), rng.choice(tiny.WORDS)
        key = f"request-{number}"
        if number % 2:
            message = {"role": "user", "content": prompt}
            body = {"messages": [message], "max_tokens": rng.choice([3, 24]), "bad_words": [word]}
            body["metadata"] = {"id": key}
            said = self.post("chat/completions", body, key)
            self.answers[key] = said["id"], said["choices"][0]["message"]["content"]
            return
        outcome = self.post("certify", {"prompt": prompt, "target": word, "id": key}, key)
        if outcome["status"] == "certified":
            outcome = self.post("commit", {"run_id": outcome["run_id"]}, f"{key}-commit")
        self.answers[key] = outcome["run_id"], outcome["text"]

    def post(self, route, body, key):
        """As a client should: the same key until there is an answer."""
        while True:
            with suppress(httpx2.TransportError, RuntimeError):  # its client may have been closed
                response = self.http.post(
                    f"/v1/{route}", json=body, headers={"Idempotency-Key": key}
                )
                self.statuses[response.status_code] += 1
                if response.status_code not in (409, 429, 503):
                    return response.raise_for_status().json()
            time.sleep(0.2)


def main(folder, requests=5000, kills=20):
    folder, requests, kills = Path(folder), int(requests), int(kills)
    model, store, soak = tiny.save_model(folder / "model"), folder / "store", Soak()
    (folder / "brief.toml").write_text(BRIEF)

    def start(stack):
        soak.http = stack.enter_context(in_process(model, store, first=folder / "brief.toml"))

    def wait_for(answers):
        until(lambda: len(soak.answers) >= answers or has_failed.is_set(), seconds=3600)

    has_failed, half = threading.Event(), requests // 2
    with ThreadPoolExecutor(CLIENTS) as pool, ExitStack() as stack:
        start(stack)
        asked = [pool.submit(soak.ask, number) for number in range(requests)]
        for each in asked:
            each.add_done_callback(lambda done: done.exception() and has_failed.set())
        for fifth in range(1, 6):
            wait_for(fifth * half // 5)
            memory = psutil.Process(soak.http.process.pid).memory_info().rss
            print(f"after {len(soak.answers):,} requests: {memory / 1e6:.0f} MB", flush=True)
        for kill in range(kills):
            wait_for(half + kill * half // kills)
            soak.http.process.kill()
            stack.close()
            start(stack)
        for each in asked:
            each.result()
    heard = streams_through_kills(model, store, STREAMS_A_KILL * kills, kills)
    cut, lacking = (
        sum(bool(h.text) and not h.has_finished for h in heard),
        not_in_the_log(store, heard),
    )
    print(
        f"{len(lacking)} of {len(heard)} streams gave text that the log lacks; {cut} were cut off"
    )
    check(store, soak)
    if lacking:
        sys.exit(1)


def check(folder, soak):
    with closing(Store(folder)) as store:
        runs = {run_id: StoredRun.of(store, run_id) for run_id in store.ids()}
        lost = [
            key for key, (run, text) in soak.answers.items() if runs[run].outcome().text != text
        ]
        commits = Counter(run.subject.cell.id for run in runs.values() if run.commit)
    found = verify_log(folder)
    print(f"HTTP {dict(soak.statuses)}; {found.status}: {found.runs}, {found.interrupted} cut off")
    print(f"{len(lost)} of {len(soak.answers):,} answers differ from the log")
    twice = [key for key, times in commits.items() if times > 1]
    print(f"{len(twice)} keys committed twice")
    if lost or twice or found.status != "verified":
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
