"""The P3C study from its seal to its verdict."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np

from replaycert.certs.protocol import Precision
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.frame.steps import (
    Procedure,
    StepJudge,
    StudySteps,
)
from replaycert.protocols.p3c import wire
from replaycert.protocols.p3c.battery import Battery
from replaycert.protocols.p3c.buckets import Measured, Patch, assemble
from replaycert.protocols.p3c.effects import adjudicate, effect_of
from replaycert.protocols.p3c.exposure import Exposure
from replaycert.protocols.p3c.figures import (
    Diagnostic,
    OtherPrecision,
    P3CFigures,
    Replication,
    SplitFigures,
    Tested,
    passing,
)
from replaycert.protocols.p3c.layers import Curves, Localisation, best_interval, localise
from replaycert.protocols.p3c.plan import P3CPlan
from replaycert.protocols.p3c.wire import (
    DIRECTION_INDICES,
    FAMILY,
    HYPOTHESES,
    SLICES,
    PatchingLibrary,
    Slice,
    Split,
)
from replaycert.verify.study_kind import StudyKind
from replaycert.wire import v2

HypothesisSample = dict[str, list[int]]
"""The hypotheses to measure, and the symbol indices of each."""

STAGES = "construction", "confirmation", "replication"
REASONS = {
    "no_eligible_candidate": "the clean battery left no formal candidate eligible",
    "no_layer_interval": "no interval of layers meets the layer rule",
    "no_construction_pass": "no candidate passed construction, so confirmation was never opened",
    "no_confirmed_candidate": "no candidate passed in both splits",
    "not_replicated": "the selected candidate did not pass through every back end",
}


class P3CProcedure(Procedure):
    def __init__(self, plan: P3CPlan) -> None:
        self.figures = P3CFigures()
        self._plan = plan
        self._batteries: dict[tuple[Split, Precision], Battery] = {}
        self._layers: tuple[int, ...] = ()

    def run(self) -> StudySteps[StudyVerdict]:
        return self._design() if self._plan.is_design else self._study()

    def _design(self) -> StudySteps[StudyVerdict]:
        sample = yield from self._screen("design")
        return StudyVerdict("pass") if sample else _fail("no_eligible_candidate")

    def _study(self) -> StudySteps[StudyVerdict]:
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

    def _screen(self, split: Split) -> StudySteps[HypothesisSample]:
        battery = yield from self._run_battery(split, self._plan.serving, SLICES)
        self.figures.splits[split] = SplitFigures(battery.exact, battery.eligible())
        return _eligible_among(FAMILY, battery)

    def _run_battery(
        self, split: Split, precision: Precision, parts: list[Slice]
    ) -> StudySteps[Battery]:
        requests = [wire.Clean(split, precision, part) for part in parts]
        tables = yield from self.gather(f"{split}: clean battery", requests)
        battery = Battery(dict(zip(parts, tables, strict=True)))
        self._batteries[split, precision] = battery
        return battery

    def _localise(self, sample: HypothesisSample) -> StudySteps[Localisation]:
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

    def _test_split(self, split: Split, sample: HypothesisSample) -> StudySteps[list[str]]:
        """Returns those that passed, the smallest p-value first."""
        family = yield from self._test(split, self._plan.serving, "hooks", sample)
        self.figures.splits[split].family = family
        return sorted(passing(family), key=lambda name: family[name].adjusted.effect.p_iut)

    def _test(
        self, split: Split, precision: Precision, backend: PatchingLibrary, sample: HypothesisSample
    ) -> StudySteps[dict[str, Tested]]:
        """Measure the sample, and adjudicate the whole family."""
        measured = yield from self._measure(split, precision, backend, sample)
        family = adjudicate({name: each.margins for name, each in measured.items()})
        notes = {name: each.notes for name, each in measured.items()}
        return {name: Tested(adjusted, notes.get(name)) for name, adjusted in family.items()}

    def _measure(
        self, split: Split, precision: Precision, backend: PatchingLibrary, sample: HypothesisSample
    ) -> StudySteps[dict[str, Measured]]:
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

    def _replicate(self, name: str) -> StudySteps[bool]:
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

    def _repeat_in_other_precision(self, names: list[str]) -> StudySteps[None]:
        other: Precision = "fp32" if self._plan.serving == "bf16" else "bf16"
        needed = {part for name in names for part in HYPOTHESES[name].slices}
        parts = [part for part in SLICES if part in needed]
        battery = yield from self._run_battery("confirmation", other, parts)
        sample = _eligible_among(names, battery)
        family = yield from self._test("confirmation", other, "hooks", sample)
        self.figures.other_precision = OtherPrecision(other, {name: family[name] for name in names})

    def _diagnose(self) -> StudySteps[None]:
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


def _eligible_among(names: Sequence[str], battery: Battery) -> HypothesisSample:
    return {name: battery.usable(HYPOTHESES[name]) for name in battery.eligible() if name in names}


def _patches(sample: HypothesisSample) -> list[Patch]:
    """In the order that they are due."""
    return [
        Patch(name, direction, index)
        for name, indices in sample.items()
        for direction in DIRECTION_INDICES
        for index in indices
    ]


KIND = StudyKind(
    P3CPlan,
    {1: wire.P3CPlanV1, 2: v2.plan(wire.P3CPlanV1)},
    partial(StepJudge, P3CProcedure),
    log_check=Exposure,
)
