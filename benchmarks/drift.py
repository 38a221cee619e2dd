"""How far a store's numbers move, and how many witnesses still pass, with the CPU held to AVX2.

    python benchmarks/drift.py STORE [STORE ...]

Make the stores on a CPU with AVX-512, or nothing will differ.
"""

import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main(folders):
    from replaycert.audit.run import Run
    from replaycert.audit.store import Store
    from replaycert.certs.gates import certify
    from replaycert.runtime.reproducer import Reproducer
    from replaycert.verify.replays import DRIFT, drifts

    reproduce, largest, passes = Reproducer(None, "cpu"), defaultdict(float), defaultdict(Counter)
    for store in map(Store, map(Path, folders)):
        for run in (Run.of(store, run_id) for run_id in store.ids()):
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
    os.environ.update(AVX2)  # before torch is imported
    main(sys.argv[1:])
