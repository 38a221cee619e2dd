"""The report of `explain`."""

from collections.abc import Iterator, Sequence

from msgspec import to_builtins
from msgspec.structs import asdict

from replaycert.abi.abi import phases_of
from replaycert.certs.cell import Cell
from replaycert.protocols.explain.judge import (
    Ablations,
    Energies,
    ExplainFigures,
    ExplainProcedure,
    Leads,
    TargetComparison,
)
from replaycert.protocols.explain.plan import ExplainPlan
from replaycert.protocols.explain.wire import AS_CHEAP
from replaycert.protocols.frame.report import Presentation
from replaycert.protocols.methods.attribution_report import (
    EXPLANATIONS,
    explanations_section,
    frozen_section,
    specific_reasons,
)
from replaycert.protocols.methods.least_wire import CEILING
from replaycert.report.section import Section

REASONS = {
    "no_effect": "the action does not improve the target's lead, so there is nothing to explain",
    "rejected": "the gain needs no new computation downstream",
    "narrowed": "downstream computation is needed, but much of the gain comes without it",
    "supported": "the gain needs new computation downstream",
    "like_arbitrary_targets": "an arbitrary target is about as cheap to reach, so the action shows "
    "only that the model can be pushed",
    "cheaper_than_arbitrary_targets": "the target needs clearly less energy than every arbitrary "
    "target that was tried",
    "as_cheap": "another target is as cheap, so the certificate says little about mechanism",
}
PATHS = {
    "no_effect": None,
    "rejected": "direct",
    "narrowed": "partly_direct",
    "supported": "downstream",
}
"""By what way the gain comes. An action for any target may need the updates downstream."""


def present(plan: ExplainPlan, procedure: ExplainProcedure, cells: Sequence[Cell]) -> Presentation:
    figures = procedure.figures
    if figures is None:
        return Presentation(REASONS)
    targets = [cell.stripped_target for cell in cells]
    document = {
        **to_builtins(figures.weighing),
        "run_id": plan.run_id,
        **to_builtins(figures.ablations),
        **to_builtins(figures.energies),
        "targets": targets[: plan.named],
    }
    if figures.comparison:
        pairs = zip(targets[plan.named :], figures.comparison.controls, strict=True)
        document |= {
            "verdict": figures.comparison.finding,
            "path": PATHS[figures.weighing.mechanism],
            "arbitrary": [{"target": target} | asdict(control) for target, control in pairs],
        }
    reasons = REASONS | specific_reasons(figures.weighing, EXPLANATIONS)
    return Presentation(reasons, _sections(plan, figures, targets), document)


def _sections(plan: ExplainPlan, figures: ExplainFigures, targets: list[str]) -> Iterator[Section]:
    leads = figures.ablations.leads
    explanations = explanations_section(figures.weighing, EXPLANATIONS)
    if figures.comparison:
        direct_share = figures.weighing.shares.get("direct")
        yield _controls(figures.comparison, direct_share, targets[0], targets[plan.named :])
        note = "To reject these shows no mechanism: an action for an arbitrary target may too."
        explanations = explanations._replace(note=note)
    yield _conditions(leads)
    yield explanations
    yield _writes(plan, figures.ablations)
    yield frozen_section(
        figures.ablations.frozen,
        range(plan.layers[0], plan.depth),
        bare=leads.bare,
        steered=leads.steered,
        unit="lead",
    )
    yield _energies(plan, figures.energies, targets[: plan.named])


def _controls(
    comparison: TargetComparison, direct_share: float | None, target: str, arbitrary: list[str]
) -> Section:
    note = (
        "An action was optimised for each arbitrary word, as for the run's target. The target "
        f"stands out only if every one needs more than {AS_CHEAP:g} times its energy."
    )
    own = comparison.own_energy
    rows: list[list[object]] = [[f"{target} (the run's)", own, 1.0, direct_share]]
    for word, control in zip(arbitrary, comparison.controls, strict=True):
        ratio = control.energy / own if control.energy and own else None
        rows.append([word, _shown(control.energy), ratio, control.direct_share])
    header = "target", "least energy", "times the run's", "share by the direct path"
    return Section("Arbitrary targets", note, header, rows)


def _conditions(leads: Leads) -> Section:
    note = "The target's narrowest lead in FP32, over its rivals or the vocabulary."
    by_name = asdict(leads)
    header = list(by_name)
    return Section("Conditions", note, header, [[by_name[name] for name in header]])


def _writes(plan: ExplainPlan, ablations: Ablations) -> Section:
    note = "The share of the gain that is lost without each write. They need not sum to 1."
    blocks = [f"block {layer}" for layer in plan.layers]
    rows = []
    phases = enumerate(phases_of(plan.protocol.positions))
    for (phase, (position, _)), shares in zip(phases, ablations.write_shares, strict=True):
        rounded = [round(share, 3) + 0.0 for share in shares]  # the sum turns -0.0 into 0.0
        rows.append([f"phase {phase} ({position})", *rounded])
    return Section("Writes", note, ("", *blocks), rows)


def _energies(plan: ExplainPlan, energies: Energies, targets: list[str]) -> Section:
    found = f"The least found in FP32, with norms up to {CEILING:g} times the limits."
    if plan.version == 1:
        found = "The least that a short search could certify within the limits, which cap it."
    note = (
        f"{found} The run's own action has "
        f"{energies.energy:.3g}. Where another target is as cheap, the action shows that the "
        "model can be pushed, and little else."
    )
    columns = (map(_shown, each) for each in (energies.least_energies, energies.certified_energies))
    rows = list(zip(targets, *columns, strict=True))
    return Section("Energy of other targets", note, ("target", "energy", "certified"), rows)


def _shown(energy: float | None) -> float | str:
    if energy is None:
        return "not reached"
    return "needs none" if energy == 0 else energy
