"""How often one action, fitted on half of 56 prompts, certifies on the other half.

    python benchmarks/fit.py FOLDER standard|found [TARGET ...]

`standard` keeps the protocol's limits, and with `found` each fit chooses its own. FOLDER keeps the
store and the reports, so a repeated command continues.
"""

import sys
from pathlib import Path

from msgspec.structs import replace

from replaycert import Runtime, fit, read_cells

CELLS = Path(__file__).parents[1] / "examples/forty-two.jsonl"
TARGETS = "03", "11", "19", "27", "35", "42", "51", "59"
MAY_MISS = 0.15
WANTED_RATES = {"standard": None, "found": 0.9}


def main(folder, limits, *targets):
    folder = Path(folder) / limits
    folder.mkdir(parents=True, exist_ok=True)
    passed = held_out = 0
    with Runtime(protocol="paper", store=folder / "store") as runtime:
        for target in targets or TARGETS:
            found = fit(
                [replace(cell, target=target) for cell in read_cells(CELLS).cells],
                folder / f"{target}.safetensors",
                may_miss=MAY_MISS,
                find_limits=WANTED_RATES[limits],
                controls=1,
                model=runtime,
                report=folder / target,
            ).figures
            passed += found["passed"]
            held_out += found["cells"]
            names = "rungs", "given_up", "passed", "unsteered", "random"
            print(target, {name: found[name] for name in names if name in found}, flush=True)
    print(f"{passed} of {held_out} held-out cells certify: {passed / held_out:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
