"""The steps of `explain`, and what they show."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from replaycert.abi.abi import phases_of
from replaycert.abi.action import Action, Array
from replaycert.audit.blobs import Blobs
from replaycert.certs.entries import Decision, Entry
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.explain import wire, wire_v2, wire_v3
from replaycert.protocols.explain.plan import ExplainPlan
from replaycert.protocols.frame.steps import Procedure, StepJudge, StudySteps
from replaycert.protocols.methods.attribution import Weighing, weigh
from replaycert.protocols.methods.attribution_wire import (
    EVERYTHING,
    groups,
)
from replaycert.protocols.methods.least_wire import EnergySearch, Least, in_groups
from replaycert.protocols.methods.statistics import median
from replaycert.verify.study_kind import LogCheck, SealedCells, StudyKind, require
from replaycert.wire.encoding import Record


class Leads(Record, frozen=True, kw_only=True):
    """The target's narrowest lead under each condition."""

    bare: float
    steered: float
    direct: float
    random: float


class Ablations(Record, frozen=True, kw_only=True):
    leads: Leads
    frozen: dict[str, float]
    """The lead with each update or group frozen."""
    write_shares: list[list[float]]
    """The share of the gain that is lost without each write, by phase and port."""


class Energies(Record, frozen=True, kw_only=True):
    energy: float
    """That of the run's own action."""
    least_energies: list[float | None]
    """Each cell's, in FP32. It is None if it is censored, and 0 if the cell needs no steering."""
    certified_energies: list[float | None]
    """Of witnesses that BF16 accepts too. Format version 1 sought only these, within the limits."""
    others_median_energy: float | None
    as_cheap: int
    """How many other targets need steering, and little more of it than the run's."""


Finding = Literal["no_effect", "like_arbitrary_targets", "cheaper_than_arbitrary_targets"]


class Control(Record, frozen=True):
    """The least action that was found for an arbitrary target."""

    energy: float | None
    """As in `least_energies`."""
    direct_share: float | None
    """Of its gain, with every update frozen."""


class TargetComparison(Record, frozen=True):
    finding: Finding
    own_energy: float
    """The least that is known to reach the run's target."""
    controls: list[Control]


class ExplainFigures(Record, frozen=True):
    weighing: Weighing
    ablations: Ablations
    energies: Energies
    comparison: TargetComparison | None = None
    """From format version 3."""


class ExplainProcedure(Procedure):
    def __init__(self, plan: ExplainPlan) -> None:
        self.figures: ExplainFigures | None = None
        """Set by the last step."""
        self._plan = plan

    def run(self) -> StudySteps[StudyVerdict]:
        ablations = yield from self._ablate()
        leads = ablations.leads
        weighing = weigh(
            leads.bare,
            leads.steered,
            {"direct": leads.direct, "random": leads.random},
            self._plan.rule,
            without_computation=wire.WITHOUT_COMPUTATION,
        )
        energies = yield from self._compare_energies()
        as_cheap = ("as_cheap",) if energies.as_cheap else ()
        if self._plan.version < 3:
            self.figures = ExplainFigures(weighing, ablations, energies)
            return StudyVerdict("pass", (weighing.mechanism, *as_cheap))
        controls = yield from self._controls()
        own = _own_energy(energies.least_energies[0], energies.energy)
        comparison = TargetComparison(finding_of(weighing, own, controls), own, controls)
        self.figures = ExplainFigures(weighing, ablations, energies, comparison)
        return StudyVerdict("measured", (comparison.finding, *as_cheap))

    def _controls(self) -> StudySteps[list[Control]]:
        plan, label = self._plan, "Arbitrary targets"
        cells = range(plan.named, plan.cells)
        searches = dict(zip(cells, (yield from self._search(label, cells)), strict=True))
        energies = {cell: Least.of(each, plan.search).energy for cell, each in searches.items()}
        steered = tuple(cell for cell in cells if energies[cell])
        shares = {}
        if steered:
            actions = tuple(searches[cell][0].action for cell in steered)
            paths = yield wire_v3.FreezeAll(steered, actions)
            shares = dict(zip(steered, map(_direct_share, paths), strict=True))
        return [Control(energies[cell], shares.get(cell)) for cell in cells]

    def _search(self, label: str, cells: range) -> StudySteps[list[EnergySearch]]:
        groups = yield from self.gather(label, list(map(wire_v2.Cost, in_groups(cells))))
        return [search for group in groups for search in group]

    def _ablate(self) -> StudySteps[Ablations]:
        plan, sets = self._plan, groups(self._plan.updates)
        vary = wire.Vary(plan.controls)
        if plan.version >= 3:
            phases = len(phases_of(plan.protocol.positions))
            vary = wire_v3.VaryWrites(plan.controls, phases, len(plan.layers))
        requests = [vary, wire.FreezeUpdates(tuple(sets.values()))]
        varied, frozen_leads = yield from self.gather("Ablating and freezing", requests)
        frozen = dict(zip(sets, frozen_leads, strict=True))
        leads = Leads(
            bare=varied.bare,
            steered=varied.steered,
            direct=frozen[EVERYTHING],
            random=float(varied.random.mean()),
        )
        return Ablations(leads=leads, frozen=frozen, write_shares=_shares_lost(varied).tolist())

    def _compare_energies(self) -> StudySteps[Energies]:
        energy = Action.from_blob(self._plan.action).energy
        found = yield from self._least_energies()
        least_energies = [least.energy for least in found]
        # A target that was not reached, or that needs no steering, has no cost to compare.
        own = _own_energy(least_energies[0], energy)
        others = [each for each in least_energies[1:] if each]
        return Energies(
            energy=energy,
            least_energies=least_energies,
            certified_energies=[least.certified_energy for least in found],
            others_median_energy=median(others),
            as_cheap=len([each for each in others if each <= wire.AS_CHEAP * own]),
        )

    def _least_energies(self) -> StudySteps[list[Least]]:
        plan, label = self._plan, "Other targets"
        if plan.version == 1:
            found = yield from self.gather(label, [wire.Reach(n) for n in range(plan.cells)])
            return [self._within_limits(reached) for reached in found]
        searches = yield from self._search(label, range(plan.named))
        return [Least.of(search, plan.search) for search in searches]

    def _within_limits(self, reached: wire.Reached) -> Least:
        action = Action.from_blob(reached.action)
        steering = None if action.is_zero else action
        certificate = reached.trial.certificate(self._plan.search, steering)
        energy = action.energy if certificate.passed else None
        return Least(energy, energy, missed=())


def finding_of(weighing: Weighing, own_energy: float, controls: list[Control]) -> Finding:
    """The target stands out only if every control costs clearly more, or is out of reach."""
    if weighing.mechanism == "no_effect":
        return "no_effect"
    energies = [control.energy for control in controls if control.energy is not None]
    if any(energy <= wire.AS_CHEAP * own_energy for energy in energies):
        return "like_arbitrary_targets"
    return "cheaper_than_arbitrary_targets"


def _own_energy(least: float | None, of_the_run: float) -> float:
    return min((each for each in (least, of_the_run) if each), default=0.0)


def _direct_share(paths: wire_v3.Paths) -> float | None:
    gain = paths.steered - paths.bare
    return (paths.direct - paths.bare) / gain if gain > 0 else None


def _shares_lost(varied: wire.Varied) -> Array:
    gain = varied.steered - varied.bare
    if gain <= 0:
        return np.zeros_like(varied.ablated)
    return (varied.steered - varied.ablated) / gain


class WitnessCheck(LogCheck):
    """An explained action is one that its run certified, earlier in the log."""

    def __init__(self) -> None:
        self._witnesses: dict[str, Callable[[], Action]] = {}

    def see_entry(self, entry: Entry, blobs: Blobs) -> None:
        if isinstance(entry, Decision) and entry.verdict.action:
            self._witnesses[entry.id] = partial(blobs.action, entry.verdict.action, entry.version)

    def see_seal(self, study_id: str, plan: ExplainPlan, cells: SealedCells | None) -> None:
        read = self._witnesses.get(plan.run_id)
        is_witness = read is not None and read().blob == plan.action
        require(is_witness, "it explains an action that its run did not certify")


KIND = StudyKind(
    ExplainPlan,
    {1: wire.ExplainPlanV1, 2: wire_v2.ExplainPlanV2, 3: wire_v3.ExplainPlanV3},
    partial(StepJudge, ExplainProcedure),
    WitnessCheck,
)
