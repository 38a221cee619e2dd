"""From one split's margins to the hypotheses that pass: 12 components, their union test, Holm."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaycert.protocols.methods.statistics import holm, mean_intervals, sign_flip
from replaycert.protocols.p3c.wire import (
    ALPHA,
    BUCKET,
    DIRECTIONS,
    FAMILY,
    FEWEST_SYMBOLS,
    NO_OPS,
    RANDOM,
    REAL,
    SEED,
    SHUFFLED,
    SMALLEST_DENOMINATOR,
    Float64s,
)

AGGREGATE = "aggregate"
MARGIN_SHIFT = "real_dM"
RECOVERY = "recovery"


class Margins(NamedTuple):
    """One hypothesis's records. Each is [symbol, direction, layer, record]."""

    patched: Float64s
    clean_a: Float64s
    clean_b: Float64s

    def of_symbols(self, is_kept: NDArray[np.bool_]) -> "Margins":
        return Margins(self.patched[is_kept], self.clean_a[is_kept], self.clean_b[is_kept])


class Component(NamedTuple):
    scope: str
    """A direction, or the mean of both."""
    metric: str
    estimate: float
    lower: float
    upper: float
    p: float


class Effect(NamedTuple):
    """One hypothesis's test, before the family is taken into account."""

    symbols: int
    no_op_failures: int
    components: list[Component]
    """Empty if there were too few symbols."""

    @property
    def p_iut(self) -> float:
        return max((component.p for component in self.components), default=1.0)

    @property
    def is_clear(self) -> bool:
        """All that a pass needs besides its adjusted p-value."""
        if not self.components or self.no_op_failures:
            return False
        return all(component.lower > 0 for component in self.components)

    @property
    def recovery(self) -> float | None:
        for component in self.components:
            if component.scope == AGGREGATE and component.metric == RECOVERY:
                return component.estimate
        return None


class Adjusted(NamedTuple):
    """One hypothesis's test, among the family's 36."""

    effect: Effect
    p_holm: float

    @property
    def passed(self) -> bool:
        return self.p_holm <= ALPHA and self.effect.is_clear


def adjudicate(measured: Mapping[str, Margins]) -> dict[str, Adjusted]:
    """Every member of the family, with p = 1 for those that were not measured."""
    empty = np.zeros((0, len(DIRECTIONS), 1, len(BUCKET)))
    nothing = Margins(empty, empty, empty)
    effects = [effect_of(measured.get(name, nothing)) for name in FAMILY]
    p_holms = holm([effect.p_iut for effect in effects])
    return {
        name: Adjusted(effect, p_holm)
        for name, effect, p_holm in zip(FAMILY, effects, p_holms, strict=True)
    }


def effect_of(margins: Margins, fewest_symbols: int = FEWEST_SYMBOLS) -> Effect:
    has_recovery = margins.clean_b - margins.clean_a > SMALLEST_DENOMINATOR
    margins = margins.of_symbols(np.all(has_recovery, axis=(1, 2, 3)))
    symbols = len(margins.patched)
    moved = margins.patched[..., NO_OPS] != margins.clean_a[..., NO_OPS]
    found = components(_by_symbol(margins)) if symbols >= fewest_symbols else []
    return Effect(symbols, int(moved.sum()), found)


def components(by_symbol: Mapping[tuple[str, str], Float64s]) -> list[Component]:
    """Takes each scope and metric's value at every symbol."""
    keys = list(by_symbol)
    table = np.column_stack([by_symbol[key] for key in keys])
    intervals = mean_intervals(table, SEED).tolist()
    found = []
    for (scope, metric), values, (lower, upper) in zip(keys, table.T, intervals, strict=True):
        estimate = float(values.mean())
        found.append(Component(scope, metric, estimate, lower, upper, sign_flip(values)))
    return found


def _by_symbol(margins: Margins) -> dict[tuple[str, str], Float64s]:
    """Layers are weighted equally, and so are the two directions."""
    shift = margins.patched - margins.clean_a
    recovery = shift / (margins.clean_b - margins.clean_a)
    real = recovery[..., REAL]
    metrics = {
        MARGIN_SHIFT: shift[..., REAL],
        RECOVERY: real,
        "real_minus_random": real - recovery[..., RANDOM].mean(axis=-1),
        "real_minus_shuffled": real - recovery[..., SHUFFLED],
    }
    # Averaged as one array, since NumPy's order of sums, and so the last bit, follows the layout.
    directed = np.stack([metrics[metric] for metric in metrics], axis=-1).mean(axis=2)
    scopes = {name: directed[:, direction] for direction, name in enumerate(DIRECTIONS)}
    scopes[AGGREGATE] = directed.mean(axis=1)
    return {
        (scope, metric): scopes[scope][:, column]
        for scope, (column, metric) in product(scopes, enumerate(metrics))
    }
