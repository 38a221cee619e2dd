"""The report of the P3C study."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from replaycert.certs.cell import Cell
from replaycert.protocols.lifecycle.steps import Figures
from replaycert.protocols.lifecycle.study_report import Presentation
from replaycert.protocols.p3c.family import (
    FAMILY,
    FEWEST_EXACT,
    FEWEST_STATES,
    OPERATIONS,
    ROUTES,
    SYMBOLS,
)
from replaycert.protocols.p3c.plan import REASONS, P3CPlan
from replaycert.report.plots import AMBER, BLUE, GREY, PALE, Plot, bars, plot
from replaycert.report.section import Section

JUDGED = "states", "IUT p", "Holm p", "recovery", "top-1", "passed"
LIMITS = (
    "A pass holds for one route, one pair of domains, one transfer, this model and these layers. "
    "It does not show transfer on another model, between other domains or operations, or through "
    "every back end; nor that any algebraic law is preserved. The controls rule out a random "
    "direction, a wrong operation and the patching itself, and no other mechanism. A pass in one "
    "split alone, the abstract route and a diagnostic promote nothing. A failure does not show "
    "that there is no transfer."
)


def present(plan: P3CPlan, figures: Figures, _: Sequence[Cell]) -> Presentation:
    return Presentation(REASONS, _sections(plan, figures))


def candidate_rows(candidates: Figures) -> list[list[object]]:
    return [[name, *_judged(each)] for name, each in candidates.items() if each["states"]]


def _sections(plan: P3CPlan, figures: Figures) -> Iterator[Section]:
    splits: Figures = {split: figures[split] for split in plan.splits if split in figures}
    if splits:
        yield _flow(splits, figures.get("passed"))
    for split, found in splits.items():
        yield _battery(split, found, plan.is_design)
    if curves := figures.get("localisation"):
        yield _layers("Layers", curves, curves["layers"])
    for split, found in splits.items():
        if rows := candidate_rows(found.get("candidates", {})):
            measured = {n: c for n, c in found["candidates"].items() if c["components"]}
            shown = found["passed"] or [*measured][:1]
            plots = [each for name in shown for each in _forest(name, measured[name])]
            yield Section(f"Candidates in {split}", "", ("candidate", *JUDGED), rows, plots)
    rows = [
        [place, each["candidate"], *_judged(each), each["is_identical"]]
        for place, each in figures.get("replication", {}).items()
    ]
    if rows:
        yield Section(
            "Replication", "", ("back end", "candidate", *JUDGED, "same 12 components"), rows
        )
    if other := figures.get("other_precision"):
        rows = [[name, *_judged(each)] for name, each in other["candidates"].items()]
        title = f"Confirmation in {other['precision'].upper()}"
        yield Section(
            title, "This is reported, and changes no verdict.", ("candidate", *JUDGED), rows
        )
    if diagnostic := figures.get("diagnostic"):
        yield from _diagnostic(diagnostic)
    if not plan.is_design:
        yield Section("Limits of the claim", LIMITS, is_brief=False)


def _judged(each: Figures) -> list[object]:
    recovery = next(
        (c["estimate"] for c in each["components"][::-1] if c["metric"] == "recovery"), None
    )
    top1 = each.get("top1", {}).get("real")
    return [each["states"], each["p_iut"], each["p_holm"], recovery, top1, each["passed"]]


def _flow(splits: Figures, both: list[str] | None) -> Section:
    counts = {"formal family": len(FAMILY)}
    for split, found in splits.items():
        counts[f"eligible in {split}"] = len({*found["eligible"]} & {*FAMILY})
        if "passed" in found:
            counts[f"passed {split}"] = len(found["passed"])
    if both is not None:
        counts["passed both"] = len(both)
    note = f"Passed in both splits: {', '.join(both)}" if both else ""
    chart = plot(
        "Each split starts from the whole family",
        lambda axes: bars(axes, counts, [BLUE], "candidates"),
    )
    return Section("Flow of candidates", note, (), list(counts.items()), [chart])


def _battery(split: str, found: Figures, is_brief: bool) -> Section:
    exact = found["exact"]
    rows = [
        [r, d, *(exact[f"{r}|{d}|{op}"] for op in OPERATIONS)] for r, d in product(ROUTES, SYMBOLS)
    ]
    eligible = ", ".join(found["eligible"]) or "none"
    note = (
        f"Exact answers of 16, and {sum(exact.values())} of {16 * len(exact)} in all. A candidate "
        f"needs {FEWEST_EXACT} in each of its four, and {FEWEST_STATES} states that are right "
        f"wherever they are used. Eligible: {eligible}"
    )
    return Section(
        f"Clean battery in {split}", note, ("route", "domain", *OPERATIONS), rows, (), is_brief
    )


def _layers(title: str, curves: Figures, layers: list[int]) -> Section:
    def draw(key: str, axes: Axes) -> None:
        blocks = range(len(curves[key]))
        axes.plot(blocks, curves[key], color=BLUE, marker=".")
        if key == "recovery":
            axes.fill_between(blocks, curves["lower"], curves["upper"], color=PALE, alpha=0.6)
        if layers:
            axes.axvspan(layers[0] - 0.4, layers[-1] + 0.4, color=AMBER, alpha=0.25, label="layers")
        if curves["onset"] is not None:
            axes.axvline(
                curves["onset"], color=GREY, linestyle="--", label="onset of answer transfer"
            )
        if layers or curves["onset"] is not None:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
        axes.set(xlabel="block")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    onset = "never holds" if curves["onset"] is None else f"from block {curves['onset']} holds"
    chosen = f"Blocks {layers[0]} to {layers[-1]}" if layers else "No interval"
    note = (
        f"{chosen}. Recovery peaks at {max(curves['recovery']):.2f}. Answer transfer {onset} half "
        "of its own peak for two blocks."
    )
    plots = (
        plot("Operation recovery", partial(draw, "recovery")),
        plot("Answer transfer, in nats", partial(draw, "answer_transfer")),
    )
    return Section(title, note, plots=plots)


def _diagnostic(found: Figures) -> Iterator[Section]:
    yield _layers("Diagnostic: layers", found["localisation"], found["layers"])
    note = (
        f"{found['candidate']} on {found['states']} construction states, exact or not. Its layers "
        "are those of best recovery if none meets the rule. It cannot promote. The patched model "
        f"says the answer under B in {found['top1']['real']:.0%} of trials."
    )
    header = "scope", "metric", "estimate", "lower", "upper", "p"
    rows = [[each[key] for key in header] for each in found["components"]]
    yield Section("Diagnostic: components", note, header, rows, _forest(found["candidate"], found))


def _forest(name: str, judged: Figures) -> list[Plot]:
    def draw(is_raw: bool, axes: Axes) -> None:
        some = [c for c in judged["components"] if (c["metric"] == "real_dM") == is_raw]
        labels = [f"{c['scope']}: {c['metric']}".replace("_", " ") for c in some]
        colours = [BLUE if c["lower"] > 0 else AMBER for c in some]
        axes.hlines(labels, [c["lower"] for c in some], [c["upper"] for c in some], colours)
        axes.scatter([c["estimate"] for c in some], labels, s=16, c=colours)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set(xlabel="nats" if is_raw else "recovery", ylim=(len(some) - 0.5, -0.5))

    kinds = (("recovery", False), ("margin shift", True)) if judged["components"] else ()
    return [plot(f"{name}: {what}", partial(draw, is_raw)) for what, is_raw in kinds]
