"""`serve`: certified and logged replies over HTTP, beside llama.cpp's uncertified ones."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from side_by_side.bench import tokens_alike
from side_by_side.serving_texts import MISSPELT, SUBJECTS
from tests.daemon.serving import chat_client, in_process


class Work(NamedTuple):
    clients: int = 1
    tokens: int = 64
    copies: bool = False
    background: int = 0
    """About so many tokens come before the request."""


WORKS = {
    "plain": Work(),
    "eight": Work(clients=8),
    "copy": Work(tokens=128, copies=True),
    "long-prompt": Work(background=450),
    "long-reply": Work(tokens=640),
    "eighty": Work(clients=80),
}


def measure(bench, names, rounds):
    checkpoint = checkpoint_of(bench.model)
    tokenizer, numbers = AutoTokenizer.from_pretrained(checkpoint), itertools.count()
    arguments = checkpoint, bench.folder / "model.gguf", bench.threads
    os.environ["OMP_NUM_THREADS"] = str(bench.threads)
    with (
        bench.start("side_by_side.llama_arm:LlamaArm", *arguments) as llama,
        in_process(bench.model, bench.folder / "served", "--queue=128", "--deadline=3000") as http,
    ):
        print(llama.call("build"), flush=True)
        client = chat_client(http).with_options(timeout=3000)
        for name in names:
            work = WORKS[name]
            llama.call("open", work.clients, 256 + work.tokens + 2 * work.background)
            warm_up = work._replace(tokens=2, background=0)
            _, *found = (
                one_round(client, llama, tokenizer, bench.model, each, numbers)
                for each in (warm_up, *[work] * rounds)
            )
            ours, theirs, asked, said, alike = map(median, zip(*found, strict=True))
            ratios = sorted(each[0] / each[1] for each in found)
            print(
                f"{name}: {work.clients} x ({asked:.0f} + {said:.0f} tokens) take {ours:.2f} s "
                f"here and {theirs:.2f} s in llama.cpp. The ratio is {median(ratios):.2f} "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f}), the first {alike:.0f} tokens are alike, "
                f"and the daemon has peaked at {peak_bytes(http.process.pid) / 1e9:.2f} GB",
                flush=True,
            )


def one_round(client, llama, tokenizer, model, work, numbers):
    """New prompts, here and then there, where each reply is made as long as ours was."""
    chats = [
        [{"role": "user", "content": prompt(work, next(numbers))}] for _ in range(work.clients)
    ]

    def ask(messages):
        return client.chat.completions.create(
            model=model, messages=messages, max_tokens=work.tokens
        )

    with ThreadPoolExecutor(work.clients) as clients:
        began = time.perf_counter()
        replies = list(clients.map(ask, chats))
        ours = time.perf_counter() - began
    time.sleep(0.1)  # until our threads have stopped spinning
    prompts = [
        tokenizer.apply_chat_template(c, add_generation_prompt=True, enable_thinking=False)[
            "input_ids"
        ]
        for c in chats
    ]
    if [len(each) for each in prompts] != [each.usage.prompt_tokens for each in replies]:
        raise SystemExit("the two arms were not given the same prompts")
    lengths = [reply.usage.completion_tokens for reply in replies]
    theirs, said = llama.call("greedy", prompts, lengths)
    texts = (reply.choices[0].message.content for reply in replies)
    own = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    alike = map(tokens_alike, own, said)
    return ours, theirs, median(map(len, prompts)), median(lengths), median(alike)


def prompt(work, number):
    """Each has its own beginning, so that neither arm has read it before."""
    if work.copies:
        text = MISSPELT[number % len(MISSPELT)]
        return (
            f"{number}. Correct the spelling, and give back the whole text and no more:\n\n{text}"
        )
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
