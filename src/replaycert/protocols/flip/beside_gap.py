"""Whether the energy tells us anything that the gap between the best two answers does not."""

from collections.abc import Sequence

import numpy as np
import scipy

from replaycert.abi.action import Array
from replaycert.protocols.flip.results import CellResult
from replaycert.protocols.methods.statistics import interval, resamples
from replaycert.wire.encoding import Record

FEWEST_CELLS = 10
FEWEST_OF_EACH = 5
"""Right answers, and wrong ones."""
NO_VARIANCE = 1e-9


class Rightness(Record, frozen=True):
    """How well each measure tells the model's right answers from its wrong ones."""

    gap_auc: float
    energy_auc: float
    partial: float
    """The rank correlation of energy with being right, with the gap held fixed."""
    partial_interval: tuple[float, float]

    @property
    def energy_adds(self) -> bool:
        low, high = self.partial_interval
        return not low <= 0 <= high


class BesideGap(Record, frozen=True):
    correlation: float
    """Of ranks. Censored cells tie for the highest."""
    rightness: Rightness | None
    """None with too few right or wrong answers."""


def beside_gap(results: Sequence[CellResult], seed: int) -> BesideGap | None:
    """None with too few cells, or where either measure is the same in all."""
    energies, gaps = _ranks(results)
    if len(results) < FEWEST_CELLS or not (energies.std() and gaps.std()):
        return None
    labelled = [each for each in results if each.is_right is not None]
    return BesideGap(float(np.corrcoef(energies, gaps)[0, 1]), _rightness(labelled, seed))


def _ranks(results: Sequence[CellResult]) -> tuple[Array, Array]:
    gaps = [each.flipped.gap for each in results]
    return scipy.stats.rankdata([each.energy for each in results]), scipy.stats.rankdata(gaps)


def _rightness(results: Sequence[CellResult], seed: int) -> Rightness | None:
    is_right = np.array([bool(each.is_right) for each in results])
    if not FEWEST_OF_EACH <= is_right.sum() <= len(results) - FEWEST_OF_EACH:
        return None
    energies, gaps = _ranks(results)
    columns = np.column_stack([energies / len(results), is_right, gaps / len(results)])
    resampled = [_partial(columns, counts) for counts in resamples(len(results), seed)]
    return Rightness(
        gap_auc=_auc(gaps, is_right),
        energy_auc=_auc(energies, is_right),
        partial=float(_partial(columns, np.ones((1, len(results))))[0]),
        partial_interval=interval(np.concatenate(resampled).tolist()) or (0, 0),
    )


def _auc(ranks: Array, is_right: np.ndarray) -> float:
    """How often a right answer ranks above a wrong one."""
    right = int(is_right.sum())
    return float((ranks[is_right].mean() - (right + 1) / 2) / (len(ranks) - right))


def _partial(columns: Array, counts: np.ndarray) -> Array:
    """The first two columns' correlation given the third: [cells, 3], [draws, cells] -> [draws]."""
    shares = counts / len(columns)
    means = shares @ columns

    def covariance(a: int, b: int) -> Array:
        return np.asarray(shares @ (columns[:, a] * columns[:, b]) - means[:, a] * means[:, b])

    def left_over(a: int, b: int) -> Array:
        explained: Array = covariance(a, 2) * covariance(b, 2) / covariance(2, 2).clip(NO_VARIANCE)
        return covariance(a, b) - explained

    spread = np.sqrt(left_over(0, 0).clip(0) * left_over(1, 1).clip(0))
    return np.where(spread > NO_VARIANCE**0.5, left_over(0, 1) / spread.clip(NO_VARIANCE), 0.0)
