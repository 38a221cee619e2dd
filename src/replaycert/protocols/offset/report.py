"""The report of the offset study."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import to_builtins

from replaycert.certs.cell import Cell
from replaycert.protocols.frame.report import Presentation
from replaycert.protocols.methods.attribution import Mechanism
from replaycert.protocols.methods.attribution_report import (
    EXPLANATIONS,
    explanations_section,
    frozen_section,
    specific_reasons,
)
from replaycert.protocols.offset.figures import OffsetComparison, OffsetFigures, Prediction
from replaycert.protocols.offset.judge import OffsetProcedure, count_correct, prefix_rival
from replaycert.protocols.offset.plan import OffsetPlan
from replaycert.protocols.offset.wire import CONDITIONS, AccountingErrors, ByCondition
from replaycert.report.section import Section

REASONS = {
    "no_effect": "the offset gains too little over the bare prompt",
    "rejected": "the gain needs no new computation downstream",
    "narrowed": "downstream computation is needed, but no control prefix tests the content",
    "supported": "downstream computation and the prefix's content are both needed",
    "prediction": "the sealed prediction missed",
}
CASES_ON_THE_PAGE = 1000


def present(plan: OffsetPlan, procedure: OffsetProcedure, cells: Sequence[Cell]) -> Presentation:
    figures = procedure.figures
    if figures is None:
        return Presentation(REASONS)
    cases = cells[plan.fit : plan.fit + plan.cases]
    reasons = REASONS | specific_reasons(figures.weighing, _explanations(plan))
    return Presentation(reasons, _sections(plan, figures, cases), _as_dict(figures))


def _as_dict(figures: OffsetFigures) -> dict[str, Any]:
    document: dict[str, Any] = to_builtins(figures.comparison) | to_builtins(figures.weighing)
    if figures.prediction is not None:
        document["prediction"] = to_builtins(figures.prediction)
    document["frozen"] = figures.frozen
    return document


def _explanations(plan: OffsetPlan) -> dict[str, str]:
    own = {"output_bias": "a fixed bias on the logits", "position": "the shift in position"}
    prefixes = {prefix_rival(name): f"the prefix {name}" for name in plan.prefixes}
    return EXPLANATIONS | own | prefixes


def _sections(plan: OffsetPlan, figures: OffsetFigures, cases: Sequence[Cell]) -> Iterator[Section]:
    comparison = figures.comparison
    correct = comparison.offsets[plan.prefixes[0]].correct
    yield _offsets(plan, comparison)
    yield explanations_section(figures.weighing, _explanations(plan))
    yield frozen_section(
        figures.frozen,
        range(plan.layer, plan.depth),
        bare=correct.bare,
        steered=correct.steered,
        unit="correct",
    )
    yield _prediction(figures.prediction, figures.weighing.mechanism)
    cyclic = _cyclic(cases, comparison.leads)
    if cyclic:
        yield cyclic
    yield _accounting(comparison.accounting)
    yield _cases(cases, comparison.leads)


def _offsets(plan: OffsetPlan, comparison: OffsetComparison) -> Section:
    note = (
        f"Cases of {plan.cases} whose answer ranks first, with the offset at the input of block "
        f"{plan.layer}. Random directions of the first one's norm get {comparison.random.mean:.3g}."
    )
    results = [*comparison.offsets.items(), ("(position alone)", comparison.position)]
    rows = [[name, result.norm, *_columns(result.correct)] for name, result in results]
    return Section("Offsets", note, ("prefix", "norm", *CONDITIONS), rows)


def _prediction(prediction: Prediction | None, mechanism: Mechanism) -> Section:
    if prediction is None:
        why = {
            "no_effect": "there is no gain to explain",
            "rejected": "no downstream computation is needed",
        }.get(mechanism, "there are too few cases")
        return Section("Prediction", f"None was made: {why}.")
    which = "The smallest set" if prediction.is_smallest else "A small set, found greedily,"
    return Section(
        "Prediction",
        f"{which} of live updates that keeps the effect is {', '.join(prediction.live)}. With all "
        f"others frozen, {prediction.predicted:.3g} of {prediction.fresh} held-out cases were "
        f"predicted right, and {prediction.correct} were. "
        f"It {'holds' if prediction.holds else 'misses'}.",
    )


def _cyclic(cases: Sequence[Cell], leads: Sequence[ByCondition[float]]) -> Section | None:
    """No one push on the output can rank each word first for its own input."""
    inputs = {cell.id for cell in cases}
    chained = [lead for cell, lead in zip(cases, leads, strict=True) if cell.target in inputs]
    if not chained:
        return None
    note = (
        f"The answers of {len(chained)} cases are also inputs. Favouring the output words cannot "
        "tell these apart; computing the function can."
    )
    return Section("Cyclic cases", note, CONDITIONS, [_columns(count_correct(chained))])


def _accounting(errors: AccountingErrors) -> Section:
    return Section(
        "Accounting",
        f"Freezing everything differs from the direct path by at most {errors.direct_path:.2g} in "
        f"any logit. The updates' sum misses the final residual by {errors.residual:.2g} of its "
        "norm.",
    )


def _cases(cases: Sequence[Cell], leads: Sequence[ByCondition[float]]) -> Section:
    note = "The lead of the answer's first token over the rest of the vocabulary."
    header = "input", "answer", *CONDITIONS
    rows = [
        [cell.id, cell.target, *_columns(lead)] for cell, lead in zip(cases, leads, strict=True)
    ]
    return Section("Cases", note, header, rows[:CASES_ON_THE_PAGE], is_brief=False)


def _columns(values: ByCondition[Any]) -> list[object]:
    return [getattr(values, condition) for condition in CONDITIONS]
