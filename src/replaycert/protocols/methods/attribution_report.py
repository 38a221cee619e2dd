"""The reports of the offset study and of `explain`."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from replaycert.certs.cell import Cell
from replaycert.protocols.lifecycle.steps import Figures
from replaycert.protocols.lifecycle.study_report import Presentation
from replaycert.protocols.methods.attribution import COMPONENTS, downstream
from replaycert.report.plots import plot
from replaycert.report.section import Section
from replaycert.verdicts import explain, offset

EXPLANATIONS = {
    "direct": "the direct path to the output",
    "output_bias": "a fixed bias on the logits",
    "random": "any direction of this norm",
    "position": "the shift in position",
}
CASES_ON_THE_PAGE = 1000


def present_offset(
    plan: offset.OffsetPlan, figures: Figures, cells: Sequence[Cell]
) -> Presentation:
    cases = cells[plan.fit : plan.fit + plan.cases]
    sections = _offset_sections(plan, figures, cases) if "frozen" in figures else ()
    return Presentation(offset.REASONS | _explained(figures), sections)


def present_explanation(
    plan: explain.ExplainPlan, figures: Figures, cells: Sequence[Cell]
) -> Presentation:
    if "least_energies" not in figures:
        return Presentation({}, ())
    targets = [cell.target.strip() for cell in cells]
    sections = _explanation_sections(plan, figures, targets)
    return Presentation(explain.REASONS | _explained(figures), sections, {"targets": targets})


def _explained(figures: Figures) -> dict[str, str]:
    if name := figures.get("explained_by"):
        return {"rejected": f"the gain is explained by {EXPLANATIONS[name]}"}
    if standing := [EXPLANATIONS.get(n, f"the {n}") for n in figures.get("standing", ())]:
        rivals = ", or ".join(standing)
        return {
            "narrowed": f"downstream computation is needed, but {rivals} gives much of the gain"
        }
    return {}


def _offset_sections(
    plan: offset.OffsetPlan, figures: Figures, cases: Sequence[Cell]
) -> Iterator[Section]:
    every = [*figures["offsets"].items(), ("(position alone)", figures["position"])]
    random = figures["random"]["mean"]
    note = (
        f"Cases of {plan.cases} whose answer ranks first, with the offset at the input of block "
        f"{plan.layer}. Random directions of the first one's norm get {random:.3g}."
    )
    rows = [[name, each["norm"], *each["correct"].values()] for name, each in every]
    yield Section("Offsets", note, ("prefix", "norm", *offset.CONDITIONS), rows)
    yield _explanations(figures)
    correct = every[0][1]["correct"]
    yield _frozen(figures, plan.layer, plan.depth, correct["bare"], correct["steered"], "correct")
    yield _prediction(figures.get("prediction"), figures["verdict"])
    if cyclic := _cyclic(figures, cases):
        yield cyclic
    direct, residual = figures["accounting"].values()
    yield Section(
        "Accounting",
        f"Freezing everything differs from the direct path by at most {direct:.2g} in "
        f"any logit. The updates' sum misses the final residual by {residual:.2g} of its norm.",
    )
    rows = [
        [c.id, c.target, *leads.values()] for c, leads in zip(cases, figures["leads"], strict=True)
    ]
    note = "The lead of the answer's first token over the rest of the vocabulary."
    yield Section(
        "Cases",
        note,
        ("input", "answer", *offset.CONDITIONS),
        rows[:CASES_ON_THE_PAGE],
        is_brief=False,
    )


def _cyclic(figures: Figures, cases: Sequence[Cell]) -> Section | None:
    """No one push on the output can rank each word first for its own input."""
    inputs = {cell.id for cell in cases}
    chained = [row for c, row in zip(cases, figures["leads"], strict=True) if c.target in inputs]
    if not chained:
        return None
    note = (
        f"The answers of {len(chained)} cases are also inputs. Favouring the output words cannot "
        "tell these apart; computing the function can."
    )
    counts = [sum(row[condition] > 0 for row in chained) for condition in offset.CONDITIONS]
    return Section("Cyclic cases", note, offset.CONDITIONS, [counts])


def _prediction(found: Figures | None, verdict: str) -> Section:
    if found is None:
        why = {
            "no_effect": "there is no gain to explain",
            "rejected": "no downstream computation is needed",
        }.get(verdict, "there are too few cases")
        return Section("Prediction", f"None was made: {why}.")
    which = "The smallest set" if found["is_smallest"] else "A small set, found greedily,"
    return Section(
        "Prediction",
        f"{which} of live updates that keeps the effect is {', '.join(found['live'])}. With all "
        f"others frozen, {found['predicted']:.3g} of {found['fresh']} held-out cases were "
        f"predicted right, and {found['correct']} were. "
        f"It {'holds' if found['holds'] else 'misses'}.",
    )


def _explanation_sections(
    plan: explain.ExplainPlan, figures: Figures, targets: list[str]
) -> Iterator[Section]:
    leads = figures["leads"]
    note = "The target's narrowest lead in FP32, over its rivals or the vocabulary."
    yield Section("Conditions", note, list(leads), [list(leads.values())])
    yield _explanations(figures)
    by_phase = enumerate(figures["write_shares"])
    rows = [[f"phase {n}", *(round(s, 3) + 0 for s in shares)] for n, shares in by_phase]
    note = "The share of the gain that is lost without each write. They need not sum to 1."
    yield Section("Writes", note, ("", *(f"block {layer}" for layer in plan.layers)), rows)
    yield _frozen(figures, plan.layers[0], plan.depth, leads["bare"], leads["steered"], "lead")
    note = (
        "The least that a short search could certify. The run's own action has "
        f"{figures['energy']:.3g}. Where another target is as cheap, the action shows that the "
        "model can be pushed, and little else."
    )
    energies = (
        "not reached" if e is None else e or "needs none" for e in figures["least_energies"]
    )
    yield Section(
        "Energy of other targets",
        note,
        ("target", "energy"),
        list(zip(targets, energies, strict=True)),
    )


def _explanations(figures: Figures) -> Section:
    rows = [
        [
            EXPLANATIONS.get(name, f"the {name}"),
            share,
            "stands" if name in figures["standing"] else "rejected",
        ]
        for name, share in figures["explanations"].items()
    ]
    note = f"The verdict on a mechanism: {figures['verdict'].replace('_', ' ')}."
    return Section(
        "Other explanations", note, ("explanation", "share of the gain", "finding"), rows
    )


def _frozen(
    figures: Figures, first: int, depth: int, bare: float, steered: float, unit: str
) -> Section:
    frozen, singles = figures["frozen"], downstream(first, depth)
    worst = sorted(singles, key=frozen.get)[:3]
    rows = [[name, value] for name, value in frozen.items() if name not in singles or name in worst]
    lost = np.reshape([steered - frozen[name] for name in singles], (-1, len(COMPONENTS))).T
    chart = plot(
        "Share of the gain lost when one update is frozen",
        partial(_map, lost / (abs(steered - bare) or 1), first),
        2.0,
    )
    note = "Updates held at their unsteered values: the three that matter most, and each group."
    return Section("Frozen updates", note, ("frozen", unit), rows, [chart])


def _map(shares: np.ndarray, first: int, axes: Axes) -> None:
    extent = first - 0.5, first + shares.shape[1] - 0.5, 1.5, -0.5
    most = max(np.abs(shares).max(), 0.1)
    image = axes.imshow(shares, cmap="RdBu", vmin=-most, vmax=most, extent=extent, aspect="auto")
    axes.figure.colorbar(image, ax=axes)
    axes.set(xlabel="block", yticks=[0, 1], yticklabels=COMPONENTS)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
