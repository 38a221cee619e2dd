"""How each of the paper's panels lays out its cells and its arms."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import PAPER, Protocol, Tier
from replaycert.errors import BadInput
from replaycert.protocols.cohort.plan import MAX_ARMS, Arm, Panel

RESTARTS = 8
REDISCOVERIES = 3
FEWEST_CONTEXTS = {"transfer": 2, "cascade": 1}
"""The panels that need a grid."""


def as_grid(cells: Sequence[Cell], panel: Panel) -> tuple[list[Cell], int]:
    """The cells context by context, each with its Utilities in the same order, and how many."""
    rows: defaultdict[bytes, dict[object, Cell]] = defaultdict(dict)
    for cell in cells:
        rows[cell.prompt_key][cell.target.strip(), cell.answers] = cell
    first, needs = next(iter(rows.values())), FEWEST_CONTEXTS[panel]
    is_grid = all(row.keys() == first.keys() for row in rows.values())
    if not is_grid or len(rows) * len(first) != len(cells) or len(first) < 2 or len(rows) < needs:
        raise BadInput(
            f"the {panel} panel needs a grid: {needs} or more prompts, each once with the same two "
            f"or more targets and candidates. These {len(cells):,} cells have {len(rows):,} "
            f"prompt(s), the first with {len(first):,} target(s)"
        )
    if panel == "transfer" and len(rows) >= MAX_ARMS:
        raise BadInput(f"the transfer panel takes {MAX_ARMS - 1} prompts at most")
    return [row[utility] for row in rows.values() for utility in first], len(first)


def arms_of(panel: Panel | None, protocol: Protocol, contexts: int) -> tuple[Arm, ...]:
    def solver(name: str, tier: Tier, **changes: Any) -> Arm:
        renamed = f"{protocol.name[:180]}-{name}"
        return Arm(name, protocol.extend(name=renamed, tiers=[tier], **changes))

    def restarts(name: str, count: int, budget: int) -> list[Arm]:
        tier = Tier("random-start", budget)
        return [
            solver(f"{name}-{n + 1}", tier, seed=n, accept_unsteered=False) for n in range(count)
        ]

    short, _, full = PAPER.tiers
    early = Tier("adam-early-stop", full.budget, full.sees)
    match panel:
        case None | "proposals":
            return (Arm("cohort", protocol),)
        case "restarts":
            return tuple(restarts("restart", RESTARTS, 97))
        case "transfer":
            shifted = (Arm(f"shift-{shift}", protocol, 0, shift) for shift in range(contexts))
            return Arm("search", protocol), *shifted
        case "rediscovery":
            again = restarts("rediscovery", REDISCOVERIES, short.budget)
            return solver("reference", early), Arm("replay", protocol, 0), *again
        case "cascade":
            from_zero = solver("short", Tier("short-solve", short.budget))
            return (
                Arm("cascade", protocol),
                solver("full", full),
                from_zero,
                solver("early-stop", early),
            )
