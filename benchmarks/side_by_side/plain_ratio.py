"""`plain`: our cohort of two-digit cells, beside the plain search on a sample of them."""

from collections import Counter
from contextlib import ExitStack
from statistics import mean

from side_by_side.bench import in_turn
from side_by_side.cpu import has_bf16_instructions
from side_by_side.select_cells import two_digit_cells

BACKENDS = "hooks", "nnsight"


class SlowArm:
    """A plain search's worker, and its times so far."""

    def __init__(self, name, worker):
        self._name, self._worker = name, worker
        self._set_ups = {}
        self._searches = []

    def run(self, cell):
        prompt = cell["prompt"]
        if prompt not in self._set_ups:
            self._set_ups[prompt] = self._worker.call("set_up", cell)
        seconds, energy, updates = self._worker.call("search", cell)
        self._searches.append((prompt, seconds))
        found = "no witness" if energy is None else f"energy {energy:.4f}"
        print(
            f"  {cell['id']}, {self._name}: {seconds:.1f} s, {updates} updates, {found}", flush=True
        )

    def seconds_per_cell(self, sharing):
        """`sharing` is how many cells share the set-up of each prompt."""
        return mean(
            seconds + self._set_ups[prompt] / sharing[prompt] for prompt, seconds in self._searches
        )


def measure(bench, cohort_size, sample_size):
    cells, has_bf16 = two_digit_cells(cohort_size), has_bf16_instructions()
    if not has_bf16:
        print("This CPU has no BF16 instructions, so the slow arms run both precisions in FP32.")
    warm_up = cells[0] | {"prompt": "A number:"}
    ours, slow, sample = bench.product("ours"), {}, []
    with ExitStack() as workers:
        for name in BACKENDS:
            started = bench.start("side_by_side.plain_arm:PlainArm", name, bench.model, has_bf16)
            worker = workers.enter_context(started)
            worker.call("set_up", warm_up)
            slow[name] = SlowArm(name, worker)
        for number in range(sample_size):
            first = len(cells) * number // sample_size
            done = len(cells) * (number + 1) // sample_size
            sample.append(cells[(first + done) // 2])
            for name in in_turn(BACKENDS, number):
                slow[name].run(sample[-1])
            if number == sample_size // 2:
                our_seconds, committed = ours.call("run_cohort", cells)
    print(f"ours: {committed} of {len(cells)} committed")
    sharing = Counter(cell["prompt"] for cell in cells)
    print_ratio("a cell in a cohort", slow, sharing, our_seconds / len(cells))

    ours.call("request", warm_up, "select")
    one_of_each = {cell["prompt"]: cell for cell in sample}
    requests = [ours.call("request", cell, "select") for cell in one_of_each.values()]
    if not all(is_committed for _, is_committed in requests):
        print("Not every request of ours was committed.")
    our_request = mean(seconds for seconds, _ in requests)
    print_ratio("a warm request on a new context", slow, dict.fromkeys(sharing, 1), our_request)


def print_ratio(what, slow, sharing, ours):
    seconds = {name: arm.seconds_per_cell(sharing) for name, arm in slow.items()}
    times = ", ".join(f"{name} {each:.1f} s" for name, each in seconds.items())
    ratio = min(seconds.values()) / ours
    print(f"{what}: {times}, ours {ours:.3f} s; {ratio:.1f} times the faster")
