"""A check's results by target, which show whether an intervention only pushes one of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from replaycert.certs.cell import Cell
from replaycert.protocols.check.figures import Figures, JudgedCell, Tally
from replaycert.wire.encoding import Record

MOSTLY = 2 / 3


class TargetFigures(Record, frozen=True):
    """The judged cells that have one target."""

    cells: int
    unsteered: int
    passed: int
    shift: float
    """The mean change of the margin."""
    led: int
    """In how many the target leads its list unsteered, in FP32."""
    leads: int
    """In how many the target leads its list when steered, in FP32."""
    prompted: int | None
    """How many pass under the baseline's system prompt."""


def by_target(figures: Figures, cells: Sequence[Cell]) -> dict[str, TargetFigures]:
    places = defaultdict(list)
    for place, each in enumerate(figures.judged):
        places[cells[each.cell].stripped_target].append(place)
    found = {}
    for target in sorted(places):
        judged = [figures.judged[place] for place in places[target]]
        tally = Tally.of(judged)
        prompted = [figures.prompted[place].passed for place in places[target] if figures.prompted]
        found[target] = TargetFigures(
            cells=tally.cells,
            unsteered=tally.unsteered,
            passed=tally.passed,
            shift=fmean(map(_shift, judged)),
            led=len([e for e in judged if e.unsteered.leader == cells[e.cell].target_index]),
            leads=len([e for e in judged if e.steered.leader == cells[e.cell].target_index]),
            prompted=prompted.count(True) if prompted else None,
        )
    return found


def pushed_label(
    targets: Mapping[str, TargetFigures], judged: Sequence[JudgedCell], cells: Sequence[Cell]
) -> str | None:
    """The one target that gains, if it takes over where it is a rival, or costs half as much there.

    An intervention that makes each target lead on most of its cells has told them apart.
    """
    gaining = [target for target, each in targets.items() if each.shift > 0]
    if len(gaining) != 1 or all(each.leads >= MOSTLY * each.cells for each in targets.values()):
        return None
    [label] = gaining
    against, leaders = set(), []
    for each in judged:
        cell = cells[each.cell]
        if label in cell.answers and label != cell.stripped_target:
            against.add(cell.stripped_target)
            leaders.append(cell.answers[each.steered.leader or 0])
    takes_over = leaders.count(label) > MOSTLY * len(leaders)
    loss = -sum(targets[target].shift for target in against)
    return label if takes_over or loss >= targets[label].shift / 2 else None


def _shift(judged: JudgedCell) -> float:
    return fmean(judged.steered.standing) - fmean(judged.unsteered.standing)
