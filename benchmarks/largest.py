"""The largest request that each limit allows, beside a short one, under a cap on memory.

    python -m benchmarks.largest FOLDER [MODEL [GB]]

Each large request has a deadline. The short one follows it by two seconds.
"""

import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.daemon.serving import in_process

DEADLINE = 8
SHORT = {"prompt": "The capital of France is", "target": "Paris"}
USER = {"role": "user", "content": "Hello"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def words(count, first=0):
    return " ".join(["cat", "dog", "sun", "sea"][(first + n) % 4] for n in range(count))


def numbers(count):
    return [f"{number:03}" for number in range(count)]


def under(rule):
    return "run", {"prompt": "Say something.", "chat": True, "rule": rule}


LARGEST = {
    "a target of 4,000 tokens": ("run", SHORT | {"target": words(4000)}),
    "a target of 512 tokens": ("run", SHORT | {"target": words(512)}),
    "1,024 candidates": ("run", SHORT | {"candidates": numbers(1023)}),
    "and a prompt of 8,000": ("run", SHORT | {"prompt": words(8000), "candidates": numbers(1023)}),
    "a million characters": ("run", SHORT | {"prompt": words(249_000)}),
    "one word of 30,000 letters": (
        "run",
        SHORT | {"prompt": "a" * 30_000, "candidates": numbers(1023)},
    ),
    "256 tokens more": ("run", SHORT | {"more": 256}),
    "a reply that fills the window": under({"regex": "(cat ){8000}", "max_tokens": 8100}),
    "1,024 choices": under({"one_of": [f"{n} {words(23, n)}" for n in range(1024)]}),
    "100,000 banned strings": under({"never": [f"{n} {words(3, n)}" for n in range(100_000)]}),
    "a regex of 10,000": under({"regex": "|".join(f"{n:04}" for n in range(2000))}),
    "1,000 messages": ("chat/completions", {"messages": [USER] * 1000}),
    "512 tools": ("chat/completions", {"messages": [USER], "tools": [TOOL] * 512}),
}


def timed(http, route, body):
    began = time.perf_counter()
    response = http.post(f"/v1/{route}", json=body)
    answer = response.json()
    answer = answer.get("replaycert", answer)
    outcome = f"{answer['status']} {answer['reason'] or ''}" if response.is_success else ""
    return f"{response.status_code} {outcome.strip()} in {time.perf_counter() - began:.1f} s"


def main(folder, model="HuggingFaceTB/SmolLM2-135M-Instruct", gigabytes=6):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with in_process(model, Path(folder) / "store") as http, ThreadPoolExecutor(1) as pool:
        cap = int(float(gigabytes) * 1e9)
        resource.prlimit(http.process.pid, resource.RLIMIT_AS, (cap, cap))
        timed(http, "run", SHORT)
        print(f"the short one alone: {timed(http, 'run', SHORT)}")
        for name, (route, body) in LARGEST.items():
            large = pool.submit(timed, http, route, body | {"deadline": DEADLINE})
            time.sleep(2)
            beside = timed(http, "run", SHORT)
            print(f"{name}: {large.result()}; the short one: {beside}", flush=True)
        metrics = http.get("/metrics").text.splitlines()
        print(*(line for line in metrics if line.startswith("replaycert_reloads_total")))


if __name__ == "__main__":
    main(*sys.argv[1:])
