"""The report of the P3C study."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from replaycert.certs.cell import Cell
from replaycert.protocols.frame.report import Presentation
from replaycert.protocols.p3c.effects import MARGIN_SHIFT, Component, Effect
from replaycert.protocols.p3c.figures import (
    Diagnostic,
    OtherPrecision,
    P3CFigures,
    Replication,
    SplitFigures,
    Tested,
    passing,
)
from replaycert.protocols.p3c.judge import REASONS, P3CProcedure
from replaycert.protocols.p3c.layers import Localisation
from replaycert.protocols.p3c.plan import P3CPlan
from replaycert.protocols.p3c.wire import (
    FAMILY,
    FEWEST_EXACT,
    FEWEST_SYMBOLS,
    OPERATIONS,
    ROUTES,
    SPLIT_SIZE,
    SYMBOLS,
    Slice,
)
from replaycert.report.plots import AMBER, BLUE, GREY, PALE, Plot, bars, plot
from replaycert.report.section import Section

TEST_HEADER = "candidate", "states", "IUT p", "Holm p", "recovery", "top-1", "passed"
LIMITS = (
    "A pass holds for one route, one pair of domains, one transfer, this model and these layers. "
    "It does not show transfer on another model, between other domains or operations, or through "
    "every back end; nor that any algebraic law is preserved. The controls rule out a random "
    "direction, a wrong operation and the patching itself, and no other mechanism. A pass in one "
    "split alone, the abstract route and a diagnostic promote nothing. A failure does not show "
    "that there is no transfer."
)


def present(plan: P3CPlan, procedure: P3CProcedure, _: Sequence[Cell]) -> Presentation:
    figures = procedure.figures
    return Presentation(REASONS, _sections(plan, figures), figures.to_dict())


def family_section(title: str, family: dict[str, Tested]) -> Section:
    """A row for each hypothesis that has any symbols."""
    rows = [_row(name, tested) for name, tested in family.items() if tested.adjusted.effect.symbols]
    return Section(title, "", TEST_HEADER, rows)


def _sections(plan: P3CPlan, figures: P3CFigures) -> Iterator[Section]:
    if figures.splits:
        yield _flow(figures)
    for split, shown in figures.splits.items():
        yield _battery(split, shown, is_brief=plan.is_design)
    if figures.localisation:
        yield _layers("Layers", figures.localisation, figures.localisation.layers)
    for split, shown in figures.splits.items():
        family = shown.family or {}
        section = family_section(f"Candidates in {split}", family)
        if section.rows:
            yield section._replace(plots=_family_plots(family))
    if figures.replications:
        yield _replication(figures.replications)
    if figures.other_precision:
        yield _other_precision(figures.other_precision)
    if figures.diagnostic:
        yield from _diagnostic(figures.diagnostic)
    if not plan.is_design:
        yield Section("Limits of the claim", LIMITS, is_brief=False)


def _row(name: str, tested: Tested) -> list[object]:
    adjusted = tested.adjusted
    effect = adjusted.effect
    top1 = tested.notes.top1.real if tested.notes else None
    return [
        name,
        effect.symbols,
        effect.p_iut,
        adjusted.p_holm,
        effect.recovery,
        top1,
        adjusted.passed,
    ]


def _flow(figures: P3CFigures) -> Section:
    counts = {"formal family": len(FAMILY)}
    for split, shown in figures.splits.items():
        counts[f"eligible in {split}"] = len([name for name in shown.eligible if name in FAMILY])
        if shown.family is not None:
            counts[f"passed {split}"] = len(shown.passed)
    both = figures.passed_both
    if both is not None:
        counts["passed both"] = len(both)
    note = f"Passed in both splits: {', '.join(both)}" if both else ""
    chart = plot(
        "Each split starts from the whole family",
        lambda axes: bars(axes, counts, [BLUE], "candidates"),
    )
    return Section("Flow of candidates", note, (), list(counts.items()), [chart])


def _battery(split: str, shown: SplitFigures, is_brief: bool) -> Section:
    rows: list[list[object]] = []
    for route, domain in product(ROUTES, SYMBOLS):
        counts = [shown.exact[Slice(route, domain, operation)] for operation in OPERATIONS]
        rows.append([route, domain, *counts])
    eligible = ", ".join(shown.eligible) or "none"
    note = (
        f"Exact answers of 16, and {sum(shown.exact.values())} of {SPLIT_SIZE} in all. A candidate "
        f"needs {FEWEST_EXACT} in each of its four, and {FEWEST_SYMBOLS} states that are right "
        f"wherever they are used. Eligible: {eligible}"
    )
    header = "route", "domain", *OPERATIONS
    return Section(f"Clean battery in {split}", note, header, rows, is_brief=is_brief)


def _layers(title: str, found: Localisation, layers: list[int]) -> Section:
    blocks = range(len(found.recovery))

    def draw_recovery(axes: Axes) -> None:
        axes.plot(blocks, found.recovery, color=BLUE, marker=".")
        axes.fill_between(blocks, found.lower, found.upper, color=PALE, alpha=0.6)
        _annotate_blocks(axes, layers, found.onset)

    def draw_transfer(axes: Axes) -> None:
        axes.plot(blocks, found.answer_transfer, color=BLUE, marker=".")
        _annotate_blocks(axes, layers, found.onset)

    onset = "never holds" if found.onset is None else f"from block {found.onset} holds"
    chosen = f"Blocks {layers[0]} to {layers[-1]}" if layers else "No interval"
    note = (
        f"{chosen}. Recovery peaks at {max(found.recovery):.2f}. Answer transfer {onset} half "
        "of its own peak for two blocks."
    )
    plots = (
        plot("Operation recovery", draw_recovery),
        plot("Answer transfer, in nats", draw_transfer),
    )
    return Section(title, note, plots=plots)


def _annotate_blocks(axes: Axes, layers: list[int], onset: int | None) -> None:
    if layers:
        axes.axvspan(layers[0] - 0.4, layers[-1] + 0.4, color=AMBER, alpha=0.25, label="layers")
    if onset is not None:
        axes.axvline(onset, color=GREY, linestyle="--", label="onset of answer transfer")
    if layers or onset is not None:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    axes.set(xlabel="block")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _replication(replications: list[Replication]) -> Section:
    # A plan may name a back end twice, and the JSON then holds its last result.
    latest = {each.label: each for each in replications}
    rows = [
        [label, *_row(each.hypothesis, each.tested), each.is_identical]
        for label, each in latest.items()
    ]
    return Section("Replication", "", ("back end", *TEST_HEADER, "same 12 components"), rows)


def _other_precision(other: OtherPrecision) -> Section:
    title = f"Confirmation in {other.precision.upper()}"
    rows = [_row(name, tested) for name, tested in other.tests.items()]
    return Section(title, "This is reported, and changes no verdict.", TEST_HEADER, rows)


def _diagnostic(found: Diagnostic) -> Iterator[Section]:
    yield _layers("Diagnostic: layers", found.localisation, found.layers)
    note = (
        f"{found.hypothesis} on {found.effect.symbols} construction states, exact or not. Its "
        "layers are those of best recovery if none meets the rule. It cannot promote. The patched "
        f"model says the answer under B in {found.notes.top1.real:.0%} of trials."
    )
    rows = [list(component) for component in found.effect.components]
    plots = _forests(found.hypothesis, found.effect)
    yield Section("Diagnostic: components", note, Component._fields, rows, plots)


def _family_plots(family: dict[str, Tested]) -> list[Plot]:
    """Of those that passed, or else of the first that has components."""
    measured = [name for name, tested in family.items() if tested.adjusted.effect.components]
    plots = []
    for name in passing(family) or measured[:1]:
        plots += _forests(name, family[name].adjusted.effect)
    return plots


def _forests(name: str, effect: Effect) -> list[Plot]:
    if not effect.components:
        return []
    recoveries = [each for each in effect.components if each.metric != MARGIN_SHIFT]
    shifts = [each for each in effect.components if each.metric == MARGIN_SHIFT]
    return [
        plot(f"{name}: recovery", partial(_draw_forest, recoveries, "recovery")),
        plot(f"{name}: margin shift", partial(_draw_forest, shifts, "nats")),
    ]


def _draw_forest(components: list[Component], unit: str, axes: Axes) -> None:
    labels = [f"{each.scope}: {each.metric}".replace("_", " ") for each in components]
    colours = [BLUE if each.lower > 0 else AMBER for each in components]
    lower = [each.lower for each in components]
    upper = [each.upper for each in components]
    axes.hlines(labels, lower, upper, colours)
    axes.scatter([each.estimate for each in components], labels, s=16, c=colours)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set(xlabel=unit, ylim=(len(components) - 0.5, -0.5))
