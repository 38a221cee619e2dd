"""A Utility and a finder of your own, a look at hidden states, and a cohort.

python examples/own_utility.py HuggingFaceTB/SmolLM2-360M-Instruct [OUT]
replaycert verify OUT/store --utility examples/own_utility.py:NarrowWin
"""

import sys
from pathlib import Path

import numpy as np

import replaycert as rc


class NarrowWin(rc.Utility):
    name = "narrow-win"
    least, most = 1.0, 2.0  # parameters, which the log records

    def conditions(self, observed):
        lead = observed.scores[observed.target] - observed.scores[observed.rivals].max()
        yield rc.Condition("enough", lead, self.least)
        yield rc.Condition("not too much", self.most - lead)


def worst_first(probe, budget):
    """Take a Newton step on whichever condition falls furthest short."""
    action = np.zeros(probe.shape)
    for _ in range(budget):
        slacks = (yield probe.read(action)).slacks
        if slacks.min() > 0.2:
            yield probe.propose(action)
        gradient = yield probe.gradient(np.arange(len(slacks)) == slacks.argmin())
        need = min(0.5 - slacks.min(), 2.0)
        action = probe.project(action + need * gradient / (np.vdot(gradient, gradient) + 1e-12))


def main(model, out=Path("narrow-win")):
    out, colours = Path(out), ["red", "green", "blue"]
    prompts = [f"The colour of the {thing} is" for thing in ("sky", "door")]
    cells = [{"prompt": p, "target": c, "candidates": colours} for p in prompts for c in colours]
    protocol = rc.load_protocol("default").extend(name="narrow", utility=NarrowWin)

    with rc.Runtime(model, store=out / "store", protocol=protocol) as runtime:
        outcome = runtime.run(cells[0], finders=[worst_first, "stride"])
        print(outcome.status, repr(outcome.text), outcome.certificate.fp32.conditions)

        last = outcome.model.depth - 1
        before = runtime.read(cells[0], blocks=[last]).hidden[last][-1]
        after = runtime.read(cells[0], blocks=[last], action=outcome.action).hidden[last][-1]
        moved = np.linalg.norm(after - before) / np.linalg.norm(before)
        print(f"the last block's input moved by {moved:.1%} of its norm")

        cohort = rc.Cohort(cells, out / "cohort", model=runtime, finders=[worst_first, "stride"])
        summary = cohort.run()
        print(f"cohort: {summary.status}, {summary.certified} of {summary.cells} cells certified")


if __name__ == "__main__":
    main(*sys.argv[1:])
