"""`serve`: certified and logged replies over HTTP, beside llama.cpp's uncertified ones."""

import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from huggingface_hub import snapshot_download
from rule_cases.texts import MESSAGES

from side_by_side.bench import tokens_alike
from side_by_side.serving_texts import MISSPELT, SUBJECTS
from tests.daemon.serving import chat_client, in_process

TICKET = json.loads((Path(__file__).parents[2] / "examples/ticket.json").read_text())
AS_TICKET = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": TICKET}}
COMMON_WORDS = ["the", "and", "that", "with", "this", "very", "also"]
SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
MADE_UP_WORDS = ["".join(each) + "x" for each in itertools.product(SYLLABLES, repeat=3)][::34]
ATTEMPTS = 10
"""For each round. A request that abstains has no reply to time, and is counted."""


class Work(NamedTuple):
    clients: int = 1
    tokens: int = 64
    copies: bool = False
    background: int = 0
    """About so many tokens come before the request."""
    rule: dict | None = None
    """More fields of the request. llama.cpp keeps none of them, and only says as many tokens."""


WORKS = {
    "plain": Work(),
    "eight": Work(clients=8),
    "copy": Work(tokens=128, copies=True),
    "json": Work(tokens=128, rule={"response_format": AS_TICKET}),
    "seven-bans": Work(rule={"bad_words": COMMON_WORDS}),
    "many-bans": Work(rule={"bad_words": [*COMMON_WORDS, *MADE_UP_WORDS][:10_000]}),
    "long-prompt": Work(background=450),
    "long-reply": Work(tokens=640),
    "eighty": Work(clients=80),
}


class Round(NamedTuple):
    ours: float
    theirs: float
    asked: float
    said: float
    alike: float
    steered: float


def measure(bench, names, rounds):
    checkpoint = checkpoint_of(bench.model)
    arguments = checkpoint, bench.folder / "model.gguf", bench.threads
    os.environ["OMP_NUM_THREADS"] = str(bench.threads)
    flags = "--queue=128", "--deadline=3000"
    with bench.start("side_by_side.llama_arm:LlamaArm", *arguments) as llama:
        print(llama.call("build"), flush=True)
        for name in names:
            work = WORKS[name]
            llama.call("open", work.clients, 512 + work.tokens + 2 * work.background)
            with in_process(bench.model, bench.folder / name, *flags) as http:
                ask = partial(one_round, http, llama, bench.model, itertools.count())
                ask(work if work.rule else work._replace(tokens=2, background=0))
                tried = []
                while len(tried) - tried.count(None) < rounds and len(tried) < ATTEMPTS * rounds:
                    tried.append(ask(work))
                report(name, tried, peak_bytes(http.process.pid))


def report(name, tried, peak):
    found = list(filter(None, tried))
    ours, theirs, asked, said, alike, steered = map(median, zip(*found, strict=True))
    ratios = sorted(each.ours / each.theirs for each in found)
    print(
        f"{name}: {WORKS[name].clients} x ({asked:.0f} + {said:.0f} tokens, {steered:.0f} steered) "
        f"take {ours:.2f} s here and {theirs:.2f} s in llama.cpp. The ratio is "
        f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), the first {alike:.0f} tokens "
        f"are alike, {tried.count(None)} rounds abstained, and the daemon peaked at "
        f"{peak / 1e9:.2f} GB",
        flush=True,
    )


def one_round(http, llama, model, numbers, work):
    """New prompts, here and then there, where each reply is made as long as ours was."""
    client = chat_client(http).with_options(timeout=3000)
    texts = [prompt(work, next(numbers)) for _ in range(work.clients)]

    def ask(text):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(
            model=model, messages=messages, max_tokens=work.tokens, extra_body=work.rule
        )

    with ThreadPoolExecutor(work.clients) as clients:
        began = time.perf_counter()
        replies = list(clients.map(ask, texts))
        ours = time.perf_counter() - began
    runs = [http.get(f"/v1/runs/{each.replaycert['run_id']}").json() for each in replies]
    if any(run["status"] != "committed" for run in runs):
        return None
    time.sleep(0.1)  # until our threads have stopped spinning
    prompts, lengths = [run["prompt_ids"] for run in runs], [len(run["reply_ids"]) for run in runs]
    theirs, said = llama.call("greedy", prompts, lengths)
    alike = map(tokens_alike, (run["reply_ids"] for run in runs), said)
    steered = median(len(run["steered"]) for run in runs)
    return Round(ours, theirs, median(map(len, prompts)), median(lengths), median(alike), steered)


def prompt(work, number):
    """Each has its own beginning, so that neither arm has read it before."""
    if work.copies:
        text = MISSPELT[number % len(MISSPELT)]
        return (
            f"{number}. Correct the spelling, and give back the whole text and no more:\n\n{text}"
        )
    if "response_format" in (work.rule or ()):
        return f"{number}. Make a support ticket of this:\n\n{MESSAGES[number % len(MESSAGES)]}"
    notes = " ".join(itertools.islice(itertools.cycle(MISSPELT), work.background // 75))
    subject = SUBJECTS[number % len(SUBJECTS)]
    return f"{number}. {notes}\nWrite a long and detailed essay about {subject}."


def peak_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def checkpoint_of(model):
    if Path(model).is_dir():
        return Path(model)
    return Path(
        snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    )
