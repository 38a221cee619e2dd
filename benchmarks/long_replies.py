"""What a token costs as a reply grows, on a tiny model with a large window.

    python -m benchmarks.long_replies FOLDER [TOKENS ...]

Times are of the CPU, in milliseconds a token. The kernels' share, which holds attention, is apart.
"""

import resource
import sys
import time
from pathlib import Path

import torch

from replaycert import Runtime, load_protocol, verify_log
from replaycert.kernels.cpu.library import CpuLibrary
from tests import tiny
from tests.cells import PROMPT

PROTOCOL = load_protocol("default").extend(name="roomy", limits={"write": 0.5, "reply_energy": 100})
"""Random weights take a hard push."""


def rules(tokens):
    items = {"type": "array", "items": {"enum": [" red cat dog owl" * 8]}, "minItems": tokens // 36}
    return {
        "plain": {"any_text": True, "max_tokens": tokens},
        "bans": {"never_words": ["owl"], "max_push": 50, "max_tokens": tokens},
        "json": {"json_schema": items | {"maxItems": tokens}, "max_tokens": tokens},
    }


class Kernels:
    """The time spent in them."""

    def __init__(self):
        self.seconds, run = 0.0, CpuLibrary.run

        def timed(*arguments):
            began = time.process_time()
            run(*arguments)
            self.seconds += time.process_time() - began

        CpuLibrary.run = timed

    def apart(self, work, *arguments, **options):
        """The result, the seconds outside them, and those inside."""
        began, before = time.process_time(), self.seconds
        result = work(*arguments, **options)
        inside = self.seconds - before
        return result, time.process_time() - began - inside, inside


def measure(model, store, rule, kernels):
    with Runtime(model, store=store, protocol=PROTOCOL) as runtime:
        runtime.run({"prompt": PROMPT, "rule": {"any_text": True, "max_tokens": 2}})
        outcome, outside, inside = kernels.apart(runtime.run, {"prompt": PROMPT, "rule": rule})
    tokens = outcome.certificate.tokens if outcome.certificate else rule["max_tokens"]
    steered = len(outcome.action.steps) if outcome.action else 0
    _, verifying, _ = kernels.apart(verify_log, store)
    size = sum(each.stat().st_size for each in store.rglob("*") if each.is_file())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{outcome.status} {outcome.reason or ''}, {tokens:,} tokens, {steered:,} steered: "
        f"{1000 * outside / tokens:.2f} and {1000 * inside / tokens:.2f} in kernels, "
        f"verify {1000 * verifying / tokens:.3f}; {size / 1e6:.1f} MB stored, peak {peak:.0f} MiB"
    )


def main(folder, *sizes):
    torch.set_num_threads(1)
    folder, kernels = Path(folder), Kernels()
    model = str(tiny.save_model(folder / "model", max_position_embeddings=2**15))
    for tokens in map(int, sizes or (1000, 16000)):
        for name, rule in rules(tokens).items():
            found = measure(model, folder / f"{name}-{tokens}", rule, kernels)
            print(f"{name}: {found}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
