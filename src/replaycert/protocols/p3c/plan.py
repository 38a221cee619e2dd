"""The P3C study from its seal to its verdict."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from itertools import product
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from msgspec import Meta

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.lifecycle.steps import Ask, Figures, Procedure, StepPlan, StudyState
from replaycert.protocols.p3c.battery import Battery
from replaycert.protocols.p3c.effects import ALPHA, Margins, adjudicate, judge
from replaycert.protocols.p3c.family import (
    BUCKET,
    CANDIDATES,
    FAMILY,
    RESCALED,
    SLICES,
    SPLIT_SIZE,
    STATES,
    TRANSFERS,
    Slice,
)
from replaycert.protocols.p3c.layers import best_interval, localise
from replaycert.protocols.p3c.wire import (
    Backend,
    Buckets,
    Clean,
    Freeze,
    Open,
    Select,
    Split,
    Sweep,
)
from replaycert.wire.v1 import Label

T = TypeVar("T")
Work = Generator[Ask, Any, T]
Roster = dict[str, list[int]]
"""The states to measure of each candidate."""

STAGES = "construction", "confirmation", "replication"
REASONS = {
    "no_eligible_candidate": "the clean battery left no formal candidate eligible",
    "no_layer_interval": "no interval of layers meets the layer rule",
    "no_construction_pass": "no candidate passed construction, so confirmation was never opened",
    "no_confirmed_candidate": "no candidate passed in both splits",
    "not_replicated": "the selected candidate did not pass through every back end",
}


class P3CPlan(StepPlan, frozen=True, kw_only=True, tag="p3c"):
    """Its cells are split after split, slice after slice, state after state."""

    is_design: bool
    depth: Annotated[int, Meta(ge=2, le=512)]
    serving: Precision
    ending: Label | None
    """The text that closes an answer, if not the tokenizer's end token."""
    shuffle: dict[str, str]
    answer_transfer: Literal["source_symbols", "recipient_symbols"]
    replicate: Annotated[tuple[Literal["nnsight", "pyvene"], ...], Meta(max_length=2)]
    diagnostic: str | None

    def __post_init__(self) -> None:
        is_onto = sorted(self.shuffle) == sorted(self.shuffle.values()) == sorted(TRANSFERS)
        if not is_onto or any(a == b for a, b in self.shuffle.items()):
            raise ValueError("`shuffle` must send each of the six transfers to a different other")
        if self.diagnostic is not None and self.diagnostic not in CANDIDATES:
            raise ValueError(f"`diagnostic` must name a candidate, such as {FAMILY[12]}")
        if self.cells != len(self.splits) * SPLIT_SIZE:
            raise ValueError("the cells do not fill the splits")

    @property
    def splits(self) -> tuple[Split, ...]:
        return ("design",) if self.is_design else ("construction", "confirmation")

    @property
    def kind(self) -> str:
        return "p3c design" if self.is_design else "p3c"

    @property
    def needs(self) -> str:
        if self.is_design:
            return "an eligible formal candidate"
        return f"Holm p <= {ALPHA} in both splits, through {', '.join(('hooks', *self.replicate))}"

    def fits(self, cells: Sequence[Cell]) -> bool:
        answers = [part.answer(state) for _ in self.splits for part in SLICES for state in STATES]
        prompts = [cell.prompt_key for cell in cells]
        is_apart = set(prompts[:SPLIT_SIZE]).isdisjoint(prompts[SPLIT_SIZE:])
        return is_apart and [cell.target for cell in cells] == answers

    def procedure(self, state: StudyState) -> Procedure:
        stages = _Stages(self, state)
        return stages.design() if self.is_design else stages.study()


class _Stages:
    def __init__(self, plan: P3CPlan, state: StudyState) -> None:
        self.plan, self.state, self.figures = plan, state, state.figures
        self.batteries: defaultdict[tuple[Split, Precision], Battery] = defaultdict(Battery)
        self.layers: tuple[int, ...] = ()

    def design(self) -> Procedure:
        roster = yield from self._screen("design")
        return StudyVerdict("pass") if roster else StudyVerdict("fail", ("no_eligible_candidate",))

    def study(self) -> Procedure:
        self.state.stage = "construction"
        if not (roster := (yield from self._screen("construction"))):
            return (yield from self._close("no_eligible_candidate"))
        self.figures["localisation"] = curves = yield from self._localise(roster)
        if not curves["layers"]:
            return (yield from self._close("no_layer_interval"))
        self.layers = tuple(curves["layers"])
        constructed = yield from self._test(self.figures["construction"], "construction", roster)
        yield Freeze(tuple(constructed), self.layers)
        if not constructed:
            return StudyVerdict("fail", ("no_construction_pass",))

        self.state.stage = "confirmation"
        yield Open()
        roster = yield from self._screen("confirmation")
        confirmed = yield from self._test(self.figures["confirmation"], "confirmation", roster)
        self.figures["passed"] = both = [name for name in confirmed if name in constructed]
        yield Select(tuple(both))
        if not both:
            return StudyVerdict("fail", ("no_confirmed_candidate",))

        self.state.stage = "replication"
        holds = yield from self._replicate(both[0])
        yield from self._other_precision(both)
        return StudyVerdict("pass") if holds else StudyVerdict("fail", ("not_replicated",))

    def _screen(self, split: Split) -> Work[Roster]:
        battery = yield from self._battery(split, self.plan.serving, SLICES)
        self.figures[split] = battery.figures()
        return _roster(battery, FAMILY)

    def _battery(self, split: Split, precision: Precision, parts: list[Slice]) -> Work[Battery]:
        asks = [Clean(split, precision, part) for part in parts]
        found = yield from self.state.gather(f"{split}: clean battery", asks)
        self.batteries[split, precision].update(zip(parts, found, strict=True))
        return self.batteries[split, precision]

    def _localise(self, roster: Roster) -> Work[Figures]:
        battery = self.batteries["construction", self.plan.serving]
        asks = [Sweep(*place, self.plan.depth) for place in _places(roster)]
        found = yield from self.state.gather("construction: localising", asks)
        by_state = defaultdict(list)
        for ask, table in zip(asks, found, strict=True):
            span = battery.denominator(CANDIDATES[ask.candidate], ask.direction, ask.state)
            by_state[ask.state].append(table / [span, 1])
        return localise([np.stack(by_state[state]) for state in sorted(by_state)])

    def _test(
        self,
        figures: Figures,
        split: Split,
        roster: Roster,
        backend: Backend = "hooks",
        precision: Precision | None = None,
    ) -> Work[list[str]]:
        """Measure and adjudicate. Returns those that passed, the smallest p-value first."""
        margins, notes = yield from self._measure(split, roster, backend, precision)
        judged = {name: each | notes.get(name, {}) for name, each in adjudicate(margins).items()}
        passed = [name for name in FAMILY if judged[name]["passed"]]
        figures |= {"candidates": judged, "passed": passed}
        return sorted(passed, key=lambda name: judged[name]["p_iut"])

    def _measure(
        self, split: Split, roster: Roster, backend: Backend, precision: Precision | None
    ) -> Work[tuple[dict[str, Margins], dict[str, Figures]]]:
        precision = precision or self.plan.serving
        battery, places = self.batteries[split, precision], _places(roster)
        asks = [Buckets(split, precision, backend, *place, self.layers) for place in places]
        label = f"{split}: controls in {precision.upper()} through {backend}"
        found = dict(zip(places, (yield from self.state.gather(label, asks)), strict=True))
        margins, notes = {}, {}
        for name, states in roster.items():
            candidate, cells = CANDIDATES[name], list(product(states, (0, 1)))
            tables = np.reshape(
                [found[name, direction, state] for state, direction in cells],
                (len(states), 2, len(self.layers), len(BUCKET), 4),
            )
            patched, clean_a, top1, norms = np.moveaxis(tables, -1, 0)
            under_b = [battery.margin(candidate, candidate.oriented(d)[3], s) for s, d in cells]
            clean_b = np.broadcast_to(np.reshape(under_b, (-1, 2, 1, 1)), patched.shape)
            kept = ((norms[..., RESCALED] == norms[..., :1]) & (norms[..., :1] > 0)).all(
                axis=(1, 2, 3)
            )
            margins[name] = np.stack([patched, clean_a, clean_b], axis=-1)[kept]
            notes[name] = {
                "top1": {
                    "real": float(top1[..., 0].mean()),
                    "shuffled": float(top1[..., 1].mean()),
                    "random": float(top1[..., RESCALED][..., 1:].mean()),
                },
                "norm_rejections": int((~kept).sum()),
            }
        return margins, notes

    def _replicate(self, name: str) -> Work[bool]:
        self.figures["replication"] = reports = {}
        holds = True
        for backend, split in product(self.plan.replicate, self.plan.splits):
            roster, found = _roster(self.batteries[split, self.plan.serving], [name]), Figures()
            holds &= bool((yield from self._test(found, split, roster, backend)))
            ours, theirs = (each["candidates"][name] for each in (self.figures[split], found))
            is_same = ours["components"] == theirs["components"]
            reports[f"{backend}, {split}"] = theirs | {"candidate": name, "is_identical": is_same}
        return holds

    def _other_precision(self, names: list[str]) -> Work[None]:
        other: Precision = "fp32" if self.plan.serving == "bf16" else "bf16"
        parts = [p for p in SLICES if any(p in CANDIDATES[name].slices for name in names)]
        battery, found = (yield from self._battery("confirmation", other, parts)), Figures()
        yield from self._test(found, "confirmation", _roster(battery, names), "hooks", other)
        candidates = {name: found["candidates"][name] for name in names}
        self.figures["other_precision"] = {"precision": other, "candidates": candidates}

    def _close(self, reason: str) -> Procedure:
        """A gate has closed. One candidate may still be measured, and can promote nothing."""
        if name := self.plan.diagnostic:
            battery, candidate = self.batteries["construction", self.plan.serving], CANDIDATES[name]
            if states := battery.states(candidate, must_be_exact=False):
                curves = yield from self._localise({name: states})
                means = np.array(curves["recovery"])
                self.layers = tuple(curves["layers"] or best_interval(means, [True] * len(means)))
                margins, notes = yield from self._measure(
                    "construction", {name: states}, "hooks", None
                )
                self.figures["diagnostic"] = (
                    judge(margins[name], fewest=1)
                    | notes[name]
                    | {"candidate": name, "layers": list(self.layers), "localisation": curves}
                )
        return StudyVerdict("fail", (reason,))


def _roster(battery: Battery, names: Sequence[str]) -> Roster:
    return {name: battery.states(CANDIDATES[name]) for name in battery.eligible() if name in names}


def _places(roster: Roster) -> list[tuple[str, int, int]]:
    return [(name, d, state) for name, states in roster.items() for d in (0, 1) for state in states]
