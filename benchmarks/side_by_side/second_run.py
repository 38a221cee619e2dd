"""`start`: the seconds and the peak memory of the README's first command, the second time."""

import os
import re
import shlex
import subprocess
import sys
import time
from statistics import median

from side_by_side.bench import ROOT, SIDES, in_turn

REPLAYCERT = sys.executable, "-c", "from replaycert.cli.main import main; main()"
README = (ROOT / "README.md").read_text("utf-8")
RUN = shlex.split(re.search(r"^bin/replaycert (.*)", README, re.MULTILINE)[1])


def measure(bench, rounds):
    for side in SIDES:
        run_once(bench, side)  # this fills the caches and makes the store
    seconds, peaks = {side: [] for side in SIDES}, {side: [] for side in SIDES}
    for number in range(rounds):
        for side in in_turn(SIDES, number):
            taken, peak = run_once(bench, side)
            seconds[side].append(taken)
            peaks[side].append(peak)
    for side in SIDES:
        each = ", ".join(f"{taken:.1f}" for taken in seconds[side])
        print(
            f"{side}: ends after {median(seconds[side]):.1f} s (the median of {each}), "
            f"and peaks at {max(peaks[side]) / 1e9:.2f} GB"
        )
    print(f"ours takes {median(seconds['ours']) / median(seconds['release']):.2f} of the time")


def run_once(bench, side):
    """Seconds, and the peak of resident bytes."""
    command = [*REPLAYCERT, *RUN, "--model", bench.model, "--store", bench.folder / f"{side}-runs"]
    began = time.perf_counter()
    with subprocess.Popen(command, env=bench.environment(side), stdout=subprocess.DEVNULL) as run:
        _, status, usage = os.wait4(run.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        raise SystemExit(f"{side}: `run` exited with {os.waitstatus_to_exitcode(status)}")
    return seconds, usage.ru_maxrss * 1024
