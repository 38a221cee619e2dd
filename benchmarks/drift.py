"""How far a store's numbers move, and how many witnesses still pass, on the stock kernels.

    python benchmarks/drift.py STORE [STORE ...]

Portable runs replay exactly on any CPU, so what is left to measure is how far they are from
stock transformers. tiers.py makes a suitable store.
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.gates import certify
from replaycert.runtime.reproducer import Reproducer
from replaycert.verify.replays import DRIFT, drifts


def main(folders):
    stores = [Store(Path(folder)) for folder in folders]
    reproduce = Reproducer(None, "cpu", on_stock=True)
    largest, passes = defaultdict(float), defaultdict(Counter)
    for store in stores:
        for run in (StoredRun.of(store, run_id) for run_id in store.ids()):
            if run.verdict and run.verdict.action:
                trial = run.trials[-1]
                here = certify(run.terms, run.action(trial), *reproduce(run).replays[-1])
                passes[run.terms.protocol.name, run.verdict.reason or "steered"][here.failed] += 1
                for precision, name, drift in drifts(run.certificate(trial), here):
                    largest[precision, name] = max(largest[precision, name], drift)
    for (precision, name), drift in sorted(largest.items()):
        print(
            f"{precision} {name}: at most {drift:.2g}, and the bound is {DRIFT[precision][name]:g}"
        )
    for kind, failed in passes.items():
        print(f"{', '.join(kind)}: {failed[None]} of {failed.total()} pass", dict(failed))


if __name__ == "__main__":
    main(sys.argv[1:])
