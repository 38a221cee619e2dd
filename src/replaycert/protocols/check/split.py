"""Holding cells out by distinct prompt, so that no prompt is on both sides."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from blake3 import blake3

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput
from replaycert.protocols.check.prompts import number_prompts
from replaycert.wire.codec import LATEST


def hold_out(cells: Sequence[Cell], share: float, seed: int) -> tuple[list[Cell], list[Cell]]:
    """The second part has this share of the distinct prompts, and of each target's."""
    numbers = number_prompts(cells, LATEST)
    targets: defaultdict[int, set[str]] = defaultdict(set)
    for number, cell in zip(numbers, cells, strict=True):
        targets[number].add(cell.stripped_target)
    if len(targets) < 2:
        raise BadInput("there are too few distinct prompts to hold some out")
    drawn = sorted(targets, key=lambda number: _draw(seed, number))
    wanted = round(share * len(drawn))
    count = min(max(wanted, 1), len(drawn) - 1)  # neither part may be empty
    labels = {number: tuple(sorted(targets[number])) for number in drawn}
    held_prompts = _of_each_label(labels, count, seed)
    pairs = list(zip(cells, numbers, strict=True))
    kept = [cell for cell, number in pairs if number not in held_prompts]
    held = [cell for cell, number in pairs if number in held_prompts]
    return kept, held


def _of_each_label(labels: Mapping[int, tuple[str, ...]], count: int, seed: int) -> set[int]:
    """The first prompts of each. Evenly spaced picks from the sorted labels say how many."""
    ordered = sorted(labels.values(), key=lambda label: _draw(seed, label))
    quotas = Counter(ordered[(2 * n + 1) * len(ordered) // (2 * count)] for n in range(count))
    held = set()
    for number, label in labels.items():
        if quotas[label]:
            quotas[label] -= 1
            held.add(number)
    return held


def _draw(seed: int, what: object) -> bytes:
    return blake3(ascii((seed, what)).encode()).digest()
