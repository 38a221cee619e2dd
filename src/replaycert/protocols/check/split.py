"""Holding cells out by distinct prompt, so that no prompt is on both sides."""

from collections.abc import Sequence

from blake3 import blake3

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput
from replaycert.protocols.check.plan import number_prompts


def hold_out(cells: Sequence[Cell], share: float, seed: int) -> tuple[list[Cell], list[Cell]]:
    """The second part has this share of the distinct prompts, drawn by the seed."""
    numbers = number_prompts(cells)
    distinct = set(numbers)
    if len(distinct) < 2:
        raise BadInput("there are too few distinct prompts to hold some out")
    drawn = sorted(distinct, key=lambda number: blake3(ascii((seed, number)).encode()).digest())
    wanted = round(share * len(drawn))
    count = min(max(wanted, 1), len(drawn) - 1)  # neither part may be empty
    held_prompts = set(drawn[:count])
    pairs = list(zip(cells, numbers, strict=True))
    kept = [cell for cell, number in pairs if number not in held_prompts]
    held = [cell for cell, number in pairs if number in held_prompts]
    return kept, held
