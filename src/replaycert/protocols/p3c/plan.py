"""The P3C study from its seal to its verdict."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import TABLE_DRIFT, Drift, Procedure, StepPlan, Steps
from replaycert.protocols.p3c import wire
from replaycert.protocols.p3c.battery import Battery
from replaycert.protocols.p3c.buckets import Measured, Patch, assemble
from replaycert.protocols.p3c.effects import adjudicate, effect_of
from replaycert.protocols.p3c.exposure import Exposure
from replaycert.protocols.p3c.figures import (
    Diagnostic,
    Figures,
    OtherPrecision,
    Replication,
    SplitFigures,
    Tested,
    passing,
)
from replaycert.protocols.p3c.layers import Curves, Localisation, best_interval, localise
from replaycert.protocols.p3c.wire import (
    ALPHA,
    DIRECTION_INDICES,
    FAMILY,
    HYPOTHESES,
    SLICES,
    SPLIT_SIZE,
    SYMBOL_INDICES,
    Backend,
    Slice,
    Split,
)
from replaycert.verify.study_kind import StudyKind
from replaycert.wire import v2
from replaycert.wire.v1 import Label

Sample = dict[str, list[int]]
"""The hypotheses to measure, and the symbol indices of each."""

STAGES = "construction", "confirmation", "replication"
REASONS = {
    "no_eligible_candidate": "the clean battery left no formal candidate eligible",
    "no_layer_interval": "no interval of layers meets the layer rule",
    "no_construction_pass": "no candidate passed construction, so confirmation was never opened",
    "no_confirmed_candidate": "no candidate passed in both splits",
    "not_replicated": "the selected candidate did not pass through every back end",
}


class P3CPlan(StepPlan, frozen=True, kw_only=True, tag="p3c"):
    is_design: bool
    depth: wire.Depth
    serving: Precision
    ending: Label | None
    """The text that closes an answer, if not the tokenizer's end token."""
    shuffle: dict[str, str]
    """The wrong transfer that controls each real one."""
    answer_transfer: wire.AnswerTransfer
    replicate: wire.Replicate
    diagnostic: str | None
    """The hypothesis to measure if a gate closes before any causal test."""

    def __post_init__(self) -> None:
        wire.check_settings(self.shuffle, self.diagnostic, self.is_design, self.cells)

    @property
    def splits(self) -> tuple[Split, ...]:
        return wire.splits_of(self.is_design)

    @property
    def kind(self) -> str:
        return "p3c design" if self.is_design else "p3c"

    @property
    def needs(self) -> str:
        if self.is_design:
            return "an eligible formal candidate"
        backends = ", ".join(("hooks", *self.replicate))
        return f"Holm p <= {ALPHA} in both splits, through {backends}"

    def table_drift(self, request: MeasurementRequest, is_same_environment: bool) -> Drift:
        if isinstance(request, wire.Clean | wire.Buckets):
            return TABLE_DRIFT[request.precision]
        return TABLE_DRIFT[self.serving]

    def modules_for(self, request: MeasurementRequest) -> Precision | None:
        is_through_a_library = isinstance(request, wire.Buckets) and request.backend != "hooks"
        return self.serving if is_through_a_library else None

    @property
    def model_depth(self) -> int:
        return self.depth

    def cell_number(self, split: Split, part: Slice, symbol_index: int) -> int:
        """The cells are split after split, slice after slice, symbol after symbol."""
        split_start = self.splits.index(split) * SPLIT_SIZE
        return split_start + SLICES.index(part) * len(SYMBOL_INDICES) + symbol_index

    def fits(self, cells: Sequence[Cell]) -> bool:
        answers = [part.answer(index) for part, index in product(SLICES, SYMBOL_INDICES)]
        if [cell.target for cell in cells] != answers * len(self.splits):
            return False
        prompts = [cell.prompt_key for cell in cells]
        return set(prompts[:SPLIT_SIZE]).isdisjoint(prompts[SPLIT_SIZE:])

    def procedure(self) -> "P3CProcedure":
        return P3CProcedure(self)


class P3CProcedure(Procedure):
    def __init__(self, plan: P3CPlan) -> None:
        self.figures = Figures()
        self._plan = plan
        self._batteries: dict[tuple[Split, Precision], Battery] = {}
        self._layers: tuple[int, ...] = ()

    def run(self) -> Steps[StudyVerdict]:
        return self._design() if self._plan.is_design else self._study()

    def _design(self) -> Steps[StudyVerdict]:
        sample = yield from self._screen("design")
        return StudyVerdict("pass") if sample else _fail("no_eligible_candidate")

    def _study(self) -> Steps[StudyVerdict]:
        self.stage = "construction"
        sample = yield from self._screen("construction")
        if not sample:
            yield from self._diagnose()
            return _fail("no_eligible_candidate")
        localisation = yield from self._localise(sample)
        self.figures.localisation = localisation
        if not localisation.layers:
            yield from self._diagnose()
            return _fail("no_layer_interval")
        self._layers = tuple(localisation.layers)
        constructed = yield from self._test_split("construction", sample)
        yield wire.Freeze(tuple(constructed), self._layers)
        if not constructed:
            return _fail("no_construction_pass")

        self.stage = "confirmation"
        yield wire.Open()
        sample = yield from self._screen("confirmation")
        confirmed = yield from self._test_split("confirmation", sample)
        passed_both = [name for name in confirmed if name in constructed]
        self.figures.passed_both = passed_both
        yield wire.SelectCandidates(tuple(passed_both))
        if not passed_both:
            return _fail("no_confirmed_candidate")

        self.stage = "replication"
        is_replicated = yield from self._replicate(passed_both[0])
        yield from self._repeat_in_other_precision(passed_both)
        return StudyVerdict("pass") if is_replicated else _fail("not_replicated")

    def _screen(self, split: Split) -> Steps[Sample]:
        battery = yield from self._run_battery(split, self._plan.serving, SLICES)
        self.figures.splits[split] = SplitFigures(battery.exact, battery.eligible())
        return _eligible_among(FAMILY, battery)

    def _run_battery(
        self, split: Split, precision: Precision, parts: list[Slice]
    ) -> Steps[Battery]:
        requests = [wire.Clean(split, precision, part) for part in parts]
        tables = yield from self.gather(f"{split}: clean battery", requests)
        battery = Battery(dict(zip(parts, tables, strict=True)))
        self._batteries[split, precision] = battery
        return battery

    def _localise(self, sample: Sample) -> Steps[Localisation]:
        battery = self._batteries["construction", self._plan.serving]
        patches = _patches(sample)
        requests = [
            wire.Sweep(patch.hypothesis, patch.direction, patch.symbol_index, self._plan.depth)
            for patch in patches
        ]
        tables: list[wire.SweepTable] = yield from self.gather("construction: localising", requests)
        by_symbol = defaultdict(list)
        for patch, table in zip(patches, tables, strict=True):
            hypothesis = HYPOTHESES[patch.hypothesis]
            clean_shift = battery.denominator(hypothesis, patch.direction, patch.symbol_index)
            curves = Curves(table.margin_shift / clean_shift, table.answer_transfer)
            by_symbol[patch.symbol_index].append(curves)
        return localise([by_symbol[index] for index in sorted(by_symbol)])

    def _test_split(self, split: Split, sample: Sample) -> Steps[list[str]]:
        """Returns those that passed, the smallest p-value first."""
        family = yield from self._test(split, self._plan.serving, "hooks", sample)
        self.figures.splits[split].family = family
        return sorted(passing(family), key=lambda name: family[name].adjusted.effect.p_iut)

    def _test(
        self, split: Split, precision: Precision, backend: Backend, sample: Sample
    ) -> Steps[dict[str, Tested]]:
        """Measure the sample, and adjudicate the whole family."""
        measured = yield from self._measure(split, precision, backend, sample)
        family = adjudicate({name: each.margins for name, each in measured.items()})
        notes = {name: each.notes for name, each in measured.items()}
        return {name: Tested(adjusted, notes.get(name)) for name, adjusted in family.items()}

    def _measure(
        self, split: Split, precision: Precision, backend: Backend, sample: Sample
    ) -> Steps[dict[str, Measured]]:
        patches = _patches(sample)
        requests = [
            wire.Buckets(
                split=split,
                precision=precision,
                backend=backend,
                candidate=patch.hypothesis,
                direction=patch.direction,
                state=patch.symbol_index,
                layers=self._layers,
            )
            for patch in patches
        ]
        label = f"{split}: controls in {precision.upper()} through {backend}"
        tables = yield from self.gather(label, requests)
        found = dict(zip(patches, tables, strict=True))
        battery = self._batteries[split, precision]
        return {name: assemble(name, indices, found, battery) for name, indices in sample.items()}

    def _replicate(self, name: str) -> Steps[bool]:
        serving = self._plan.serving
        replications: list[Replication] = []
        self.figures.replications = replications
        for backend, split in product(self._plan.replicate, self._plan.splits):
            sample = _eligible_among([name], self._batteries[split, serving])
            family = yield from self._test(split, serving, backend, sample)
            through_hooks = self.figures.splits[split].family or {}
            ours = through_hooks[name].adjusted.effect
            theirs = family[name].adjusted.effect
            is_identical = ours.components == theirs.components
            replications.append(Replication(backend, split, name, family[name], is_identical))
        return all(each.tested.adjusted.passed for each in replications)

    def _repeat_in_other_precision(self, names: list[str]) -> Steps[None]:
        other: Precision = "fp32" if self._plan.serving == "bf16" else "bf16"
        needed = {part for name in names for part in HYPOTHESES[name].slices}
        parts = [part for part in SLICES if part in needed]
        battery = yield from self._run_battery("confirmation", other, parts)
        sample = _eligible_among(names, battery)
        family = yield from self._test("confirmation", other, "hooks", sample)
        self.figures.other_precision = OtherPrecision(other, {name: family[name] for name in names})

    def _diagnose(self) -> Steps[None]:
        """A gate has closed. One hypothesis may still be measured, and can promote nothing."""
        name, serving = self._plan.diagnostic, self._plan.serving
        if name is None:
            return
        indices = self._batteries["construction", serving].measurable(HYPOTHESES[name])
        if not indices:
            return
        sample = {name: indices}
        localisation = yield from self._localise(sample)
        layers = localisation.layers
        if not layers:
            layers = best_interval(np.array(localisation.recovery), [True] * self._plan.depth)
        self._layers = tuple(layers)
        measured = yield from self._measure("construction", serving, "hooks", sample)
        self.figures.diagnostic = Diagnostic(
            hypothesis=name,
            effect=effect_of(measured[name].margins, fewest_symbols=1),
            notes=measured[name].notes,
            layers=layers,
            localisation=localisation,
        )


def _fail(reason: str) -> StudyVerdict:
    return StudyVerdict("fail", (reason,))


def _eligible_among(names: Sequence[str], battery: Battery) -> Sample:
    return {name: battery.usable(HYPOTHESES[name]) for name in battery.eligible() if name in names}


def _patches(sample: Sample) -> list[Patch]:
    """In the order that they are due."""
    return [
        Patch(name, direction, index)
        for name, indices in sample.items()
        for direction in DIRECTION_INDICES
        for index in indices
    ]


KIND = StudyKind(P3CPlan, {1: wire.P3CPlan, 2: v2.plan(wire.P3CPlan)}, log_check=Exposure)
