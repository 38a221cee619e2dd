"""How each of the paper's panels lays out its cells and its arms."""

from collections import defaultdict
from collections.abc import Sequence

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol, Tier
from replaycert.errors import BadInput
from replaycert.protocols.cohort import wire
from replaycert.protocols.cohort.plan import Arm
from replaycert.protocols.cohort.wire import Panel

FEWEST_PROMPTS = {"transfer": 2, "cascade": 1}
"""The panels that need a grid."""

SHORT = Tier("short-solve", wire.SHORT_BUDGET)
FULL = Tier("adam", wire.FULL_BUDGET, "both")
EARLY_STOP = Tier("adam-early-stop", wire.FULL_BUDGET, "both")


def as_grid(cells: Sequence[Cell], panel: Panel) -> tuple[list[Cell], int]:
    """The cells prompt by prompt, each with its Utilities in the same order, and how many."""
    rows: defaultdict[bytes, dict[object, Cell]] = defaultdict(dict)
    for cell in cells:
        rows[cell.prompt_key][cell.stripped_target, cell.answers] = cell
    first = next(iter(rows.values()))
    fewest = FEWEST_PROMPTS[panel]
    rows_are_alike = all(row.keys() == first.keys() for row in rows.values())
    is_grid = rows_are_alike and len(rows) * len(first) == len(cells)
    if not is_grid or len(first) < 2 or len(rows) < fewest:
        raise BadInput(
            f"the {panel} panel needs a grid: {fewest} or more prompts, each once with the same "
            f"two or more targets and candidates. These {len(cells):,} cells have {len(rows):,} "
            f"prompt(s), the first with {len(first):,} target(s)"
        )
    if panel == "transfer" and len(rows) >= wire.MAX_ARMS:
        raise BadInput(f"the transfer panel takes {wire.MAX_ARMS - 1} prompts at most")
    return [row[utility] for row in rows.values() for utility in first], len(first)


def arms_of(panel: Panel | None, protocol: Protocol, prompts: int) -> tuple[Arm, ...]:
    match panel:
        case None | "proposals":
            arms = [Arm("cohort", protocol)]
        case "restarts":
            arms = _random_starts("restart", protocol, wire.RESTARTS, wire.RESTART_BUDGET)
        case "transfer":
            arms = [Arm("search", protocol)]
            for shift in range(prompts):
                arms.append(Arm(f"shift-{shift}", protocol, replays=0, shift=shift))
        case "rediscovery":
            arms = [_solver("reference", protocol, FULL), Arm("replay", protocol, replays=0)]
            arms += _random_starts("rediscovery", protocol, wire.REDISCOVERIES, wire.SHORT_BUDGET)
        case "cascade":
            arms = [
                Arm("cascade", protocol),
                _solver("full", protocol, FULL),
                _solver("short", protocol, SHORT),
                _solver("early-stop", protocol, EARLY_STOP),
            ]
    return tuple(arms)


def _solver(name: str, protocol: Protocol, tier: Tier) -> Arm:
    return Arm(name, protocol.extend(name=f"{protocol.name[:180]}-{name}", tiers=[tier]))


def _random_starts(name: str, protocol: Protocol, count: int, budget: int) -> list[Arm]:
    arms = []
    for seed in range(count):
        solver = _solver(f"{name}-{seed + 1}", protocol, Tier("random-start", budget))
        arms.append(Arm(solver.name, solver.protocol.extend(seed=seed, accept_unsteered=False)))
    return arms
