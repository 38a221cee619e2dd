"""How often one action, fitted on half of 56 prompts, certifies on the other half.

    python benchmarks/fit.py FOLDER [TARGET ...]

FOLDER keeps the store and the reports, so a repeated command continues.
"""

import sys
from pathlib import Path

from msgspec.structs import replace

from replaycert import fit, read_cells

CELLS = Path(__file__).parents[1] / "examples/forty-two.jsonl"
TARGETS = "03", "11", "19", "27", "35", "42", "51", "59"


def main(folder, *targets):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    passed = held_out = 0
    for target in targets or TARGETS:
        cells = [replace(cell, target=target) for cell in read_cells(CELLS).cells]
        found = fit(
            cells,
            folder / f"{target}.safetensors",
            protocol="paper",
            controls=1,
            report=folder / target,
            store=folder / "store",
        ).figures
        passed += found["passed"]
        held_out += found["cells"]
        shown = {key: found[key] for key in ("fitting", "passed", "unsteered", "random")}
        print(target, shown, flush=True)
    print(f"{passed} of {held_out} held-out cells certify: {passed / held_out:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
