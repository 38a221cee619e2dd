"""A check's results by target, which show whether an intervention only pushes one of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from replaycert.certs.cell import Cell
from replaycert.protocols.check.figures import (
    CheckFigures,
    CheckTally,
    JudgedCell,
    count_passed,
    count_preferred,
    mean_of_known,
)
from replaycert.wire.encoding import Record

MOSTLY = 2 / 3


class TargetFigures(Record, frozen=True):
    """The judged cells that have one target."""

    cells: int
    unsteered: int
    passed: int
    shift: float | None
    """The mean change of the margin, if any of them has rivals."""
    led: int
    """In how many the target is preferred unsteered."""
    leads: int
    """In how many the target is preferred when steered."""
    leads_prompted: int | None
    """In how many it is preferred under the baseline's system prompt."""
    prompted: int | None
    """How many pass under the baseline's system prompt."""


def by_target(figures: CheckFigures, cells: Sequence[Cell]) -> dict[str, TargetFigures]:
    places = defaultdict(list)
    for place, each in enumerate(figures.judged):
        places[cells[each.cell].stripped_target].append(place)
    found = {}
    for target in sorted(places):
        judged = [figures.judged[place] for place in places[target]]
        tally = CheckTally.of(judged)
        prompted = [figures.prompted[place] for place in places[target] if figures.prompted]
        found[target] = TargetFigures(
            cells=tally.cells,
            unsteered=tally.unsteered,
            passed=tally.passed,
            shift=mean_of_known(each.shift for each in judged),
            led=count_preferred([each.unsteered for each in judged]),
            leads=count_preferred([each.steered for each in judged]),
            leads_prompted=count_preferred(prompted) if prompted else None,
            prompted=count_passed(prompted) if prompted else None,
        )
    return found


def pushed_label(
    targets: Mapping[str, TargetFigures], judged: Sequence[JudgedCell], cells: Sequence[Cell]
) -> str | None:
    """The one target that gains, if it takes over where it is a rival, or costs half as much there.

    An intervention that makes each target lead on most of its cells has told them apart.
    """
    shifts = {target: each.shift or 0.0 for target, each in targets.items()}
    gaining = [target for target, shift in shifts.items() if shift > 0]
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
    loss = -sum(shifts[target] for target in against)
    return label if takes_over or loss >= shifts[label] / 2 else None
