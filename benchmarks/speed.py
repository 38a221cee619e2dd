"""This checkout's speed and memory, beside the last release's, the plain search's and llama.cpp's.

    python benchmarks/speed.py [PART ...]

Each arm is a process of its own, and the arms take turns, so a noisy machine slows them alike.
`plain` needs the `backends` extra, and `serve` needs llama-cpp-python, built for this CPU:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from side_by_side import emit_requests, plain_ratio, prompt_rate, second_run, select_cells, serving
from side_by_side.bench import RELEASE, Bench
from side_by_side.cpu import cpu_name

from replaycert.defaults import MODEL

PARTS = "serve", "prompt", "select", "emit", "plain", "start"


def count(text):
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    add("--model", default=MODEL, help="`select` needs a token for each digit")
    add("--threads", type=count, default=len(os.sched_getaffinity(0)), help="for every arm")
    add("--capitals", type=Path, help="Function Vectors' country-capital.json, for `emit`")
    add("--select-cells", type=count, default=128, help="the cohort of `select` and `plain`")
    add("--emit-cells", type=count, default=16)
    add("--plain-cells", type=count, default=8, help="for each slow arm")
    add("--works", nargs="+", choices=serving.WORKS, default=serving.WORKS, help="for `serve`")
    add("--prompt-tokens", nargs="+", type=count, default=[512, 5120], help="for `prompt`")
    add("--rounds", type=count, default=5, help="of `serve`, `prompt` and `start`")
    options = parser.parse_args()
    options.parts = options.parts or PARTS
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"the parts are {', '.join(PARTS)}, not {part!r}")
    if "emit" in options.parts and not options.capitals:
        parser.error("`emit` needs --capitals")
    if options.plain_cells > options.select_cells and "plain" in options.parts:
        parser.error("--plain-cells are drawn from --select-cells, so there cannot be more")
    return options


def run_part(part, bench, options):
    match part:
        case "select":
            select_cells.measure(bench, options.select_cells)
        case "emit":
            emit_requests.measure(bench, options.capitals, options.emit_cells)
        case "plain":
            plain_ratio.measure(bench, options.select_cells, options.plain_cells)
        case "serve":
            serving.measure(bench, options.works, options.rounds)
        case "prompt":
            prompt_rate.measure(bench, options.prompt_tokens, options.rounds)
        case "start":
            second_run.measure(bench, options.rounds)


def main():
    options = parse_options()
    setting = f"{options.model}, {options.threads} thread(s) of {cpu_name()}, release {RELEASE}"
    with (
        tempfile.TemporaryDirectory() as folder,
        Bench(Path(folder), options.model, options.threads) as bench,
    ):
        for part in options.parts:
            print(f"\n{part}: {setting}", flush=True)
            run_part(part, bench, options)


if __name__ == "__main__":
    main()
