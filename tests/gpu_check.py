"""Check a GPU against the recorded bits and against this CPU, and then measure it.

It needs no network. It exits with 1 if a bit differs or a run fails, and not for a missed target.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks import gpu as benchmark
from replaycert import BadInput, Runtime, verify_log
from replaycert.engine.known_gpu_answers import checked_gpu
from replaycert.model.source import silence_loading, usable_device
from tests import raw_bits, tiny
from tests.cells import EASY
from tests.emulated import as_the_gpu, shared_emulator
from tests.rules.asking import FLAG, ROOMY, ask

RUNS = {
    "a target's run": (EASY, "default"),
    "a steered JSON reply": (ask(json_schema=FLAG, max_tokens=16), ROOMY),
}
PARTS = "bits", "runs", "benchmark"


def save_model(folder):
    return str(tiny.save_model(folder, saved_as=torch.bfloat16))


def crossing(model, store, name, maker, other):
    """Certify on one device. Commit and replay on the other. Returns what went wrong, if any."""
    cell, protocol = RUNS[name]
    with Runtime(model, store=store, device=maker, protocol=protocol) as runtime:
        made = runtime.certify(cell)
    if made.status != "certified":
        return f"it ended as {made.status}: {made.detail}"
    if made.tier == 0:
        return "it needed no steering"
    with Runtime(model, store=store, device=other) as runtime:
        committed = runtime.commit(made.run_id)
    if committed.status != "committed":
        return f"its commit ended as {committed.status}: {committed.detail}"
    if cell.rule and list(json.loads(committed.text)) != ["a"]:
        return f"its reply is {committed.text}"
    replayed = verify_log(store, replay=True, device=other).replayed
    return None if replayed == {"exact": 1} else f"its replay was {replayed}"


def check_bits(device, lengths):
    recorded = raw_bits.recorded()
    for family in raw_bits.FAMILIES:
        found = dict(raw_bits.measure([family], lengths=lengths, device=device))
        wrong = [case for case, digest in found.items() if digest != recorded[case]]
        yield f"{family}'s {len(found)} recorded digests", "; ".join(wrong)


def check_runs(device):
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"))
        for name in RUNS:
            for maker, other in ((device, "cpu"), ("cpu", device)):
                store = Path(tempfile.mkdtemp(dir=folder), "store")
                fault = crossing(model, store, name, maker, other)
                yield f"{name}, made on {maker} and replayed exactly on {other}", fault


def report(checks):
    """Returns whether they all passed."""
    faults = []
    for what, fault in checks:
        print(f"FAILED {what}: {fault}" if fault else f"ok     {what}", flush=True)
        faults.append(fault)
    return not any(faults)


def run_parts(parts, device, is_emulated):
    began, is_sound = time.monotonic(), True
    gpu = checked_gpu(usable_device(device).index or 0)
    print(f"ok     {gpu.name} gives the known answers", flush=True)
    if "bits" in parts:
        is_sound &= report(check_bits(device, ["short"] if is_emulated else [*raw_bits.TOKENS]))
    if "runs" in parts:
        is_sound &= report(check_runs(device))
    if "benchmark" in parts:
        benchmark.measure(device, benchmark.TINY if is_emulated else benchmark.FULL)
    print(f"{time.monotonic() - began:.0f} s in all; target: under 600")
    return is_sound


def main():
    parser = argparse.ArgumentParser(prog="bin/check-gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument("--emulator", action="store_true", help="with no card, at tiny shapes")
    options = parser.parse_args()
    if not options.device.startswith("cuda"):
        parser.error("--device is cuda or cuda:N")
    silence_loading()
    try:
        with as_the_gpu(shared_emulator()) if options.emulator else nullcontext():
            is_sound = run_parts(options.parts, options.device, options.emulator)
    except BadInput as error:
        sys.exit(f"FAILED {error}")
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
