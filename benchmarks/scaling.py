"""Start-up, peak memory, and growth with the prompt and the list. Each figure has its own process.

A run's growth is set beside that of the stock FP32 model's one pass over the same tokens.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from replaycert.defaults import MODEL

SHAPES = (200, 64), (2000, 64), (200, 640)
"""Prompt tokens and candidates."""
COMMAND = Path(sys.executable).with_name("replaycert")
BARE_LOAD = f"""
import torch
from transformers import AutoModelForCausalLM
for dtype in (torch.float32, torch.bfloat16):
    AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=dtype)
"""


def seconds(*command, until=None):
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **quiet) as process:
        if until:
            next(line for line in process.stderr if until in line)
            taken = time.perf_counter() - began
        process.communicate()
    return taken if until else time.perf_counter() - began


def start_up(store):
    run = COMMAND, "run", "-v", "--prompt", "2 + 2 =", "--target", "5", "--store", store
    seconds(*run)
    rounds = [
        (seconds(sys.executable, "-c", BARE_LOAD), seconds(*run, until="tier_opened"))
        for _ in range(3)
    ]
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    helped = statistics.median(seconds(COMMAND, "--help") for _ in range(9))
    print(f"--help {helped:.2f} s; searching after {ours:.1f} s, bare {bare:.1f} s")
    print(f"peak of a run: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.2f} GB")


def cell_of(tokens, count):
    prompt = "The tide came in and went out again. " * (tokens // 9) + "The locker's number is"
    candidates = [f"{n:03}" for n in range(count)]
    return {"prompt": prompt, "target": "037", "candidates": candidates}


def ours(store):
    from replaycert import Runtime, load_protocol

    select = load_protocol("default").extend(name="select", utility="select")
    return Runtime(store=store, protocol=select).run


def stock(_):
    """The prompt once, and then a row for each candidate."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)

    def score(cell):
        model(**tokenizer(cell["prompt"], return_tensors="pt"), logits_to_keep=1)
        model(**tokenizer(cell["candidates"], return_tensors="pt"))

    return score


def measure(arm, store, tokens, count):
    run = {"ours": ours, "stock": stock}[arm](store)
    run(cell_of(0, 40))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    warm, began = psutil.Process().memory_info().rss, time.perf_counter()
    outcome = run(cell_of(int(tokens), int(count)))
    taken = time.perf_counter() - began
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    found = {"seconds": round(taken, 1), "peak_mb": peak // 10**6}
    found |= {"added_mb": (peak - warm) // 10**6, "status": outcome and outcome.status}
    print(f"{arm}, {tokens} tokens, {count} candidates:", json.dumps(found))


if __name__ == "__main__" and sys.argv[1:]:
    measure(*sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start_up(scratch)
        for shape in SHAPES:
            for arm in ("ours", "stock"):
                subprocess.run([sys.executable, __file__, arm, scratch, *map(str, shape)])
