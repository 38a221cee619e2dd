"""How far a store's numbers move, and how many witnesses still pass, on a lesser CPU.

    python benchmarks/drift.py STORE [STORE ...]

Runs that were made with AVX-512 are replayed with AVX2. Those made with AVX2 are replayed with
torch's unvectorised kernels and its stock matmul.
"""

import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.gates import certify
from replaycert.verify.replays import DRIFT, drifts

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
PLAIN = {"ATEN_CPU_CAPABILITY": "default", "REPLAYCERT_MATMUL": "stock"}


def main(folders):
    stores = [Store(Path(folder)) for folder in folders]
    made_on = StoredRun.of(stores[0], stores[0].ids()[0]).terms.environment.cpu
    os.environ.update(AVX2 if "AVX512" in made_on else PLAIN)  # before torch is imported
    from replaycert.runtime.reproducer import Reproducer

    reproduce, largest, passes = Reproducer(None, "cpu"), defaultdict(float), defaultdict(Counter)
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
