"""The README's first command: from start to end, and in a process that has the model loaded."""

import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from side_by_side.cpu import cpu_name

from replaycert import Runtime

ROUNDS = 3
README = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
ARGUMENTS = shlex.split(re.search(r"^bin/replaycert (.*)", README, re.MULTILINE)[1])


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def whole_command(store):
    main = "from replaycert.cli.main import main; main()"
    command = sys.executable, "-c", main, *ARGUMENTS, "--store", store
    subprocess.run(command, check=True, capture_output=True)


def warm_request(store):
    """In a new runtime, so that nothing of the prompt has been read."""
    prompt, banned = (ARGUMENTS[ARGUMENTS.index(flag) + 1] for flag in ("--prompt", "--never"))
    cell = {"prompt": prompt, "chat": True, "rule": {"never": [banned]}}
    with Runtime(store=store) as runtime:
        runtime.run({"prompt": "One, two,", "rule": {"never": ["three"], "max_tokens": 4}})
        return seconds(lambda: runtime.run(cell))


def main():
    with tempfile.TemporaryDirectory() as store:
        whole_command(store)  # this fills the caches
        whole = median(seconds(lambda: whole_command(store)) for _ in range(ROUNDS))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        warm = median(warm_request(store) for _ in range(ROUNDS))
    print(f"{cpu_name()}: the command takes {whole:.1f} s and {peak / 1e9:.2f} GB")
    print(f"with the model loaded, the reply takes {warm:.1f} s")


if __name__ == "__main__":
    main()
