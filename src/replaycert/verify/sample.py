"""Which runs to replay, and the chance that a random draw of them meets a false one."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from fractions import Fraction
from math import comb
from secrets import SystemRandom

from replaycert.audit.stored_run import prefix_of
from replaycert.certs.entries import INTERRUPTED, Decision, Entry, Segment, Start
from replaycert.errors import BadInput, NoSuchRun
from replaycert.verify.report import DetectionChance, ReplaySample

CHANCES = Fraction(1, 2), Fraction(95, 100), Fraction(99, 100)


class Replayable:
    """Takes each entry after `Runs` has accepted it."""

    def __init__(self) -> None:
        self._has_sound_numbers: dict[str, bool] = {}

    def see(self, entry: Entry) -> None:
        """Text that was released is not spared a replay because its run was then cut off."""
        if isinstance(entry, Start | Segment):
            self._has_sound_numbers[entry.id] = isinstance(entry, Segment)
        elif isinstance(entry, Decision) and entry.verdict != INTERRUPTED:
            self._has_sound_numbers[entry.id] = entry.verdict.status != "failed_closed"

    @property
    def without_numbers(self) -> int:
        return list(self._has_sound_numbers.values()).count(False)

    def runs(self, erased: Collection[str]) -> list[str]:
        sound = (run_id for run_id, is_sound in self._has_sound_numbers.items() if is_sound)
        return [run_id for run_id in sound if run_id not in erased]

    def choose(self, names: Sequence[str], count: int, erased: Collection[str]) -> ReplaySample:
        """Those named, and `count` of the others.

        The operating system draws them, once the checkpoint is fixed. There is no seed, since a
        writer who knew it would know which runs to keep true.
        """
        named = dict.fromkeys(self._find(name, erased) for name in names)
        others = [run_id for run_id in self.runs(erased) if run_id not in named]
        drawn = set(SystemRandom().sample(others, min(count, len(others))))
        replayable = len(named) + len(others)
        return ReplaySample(
            named=tuple(named),
            drawn=tuple(run_id for run_id in others if run_id in drawn),
            replayable=replayable,
            erased=len(erased),
            without_numbers=len(self._has_sound_numbers) - replayable - len(erased),
            catches=catches(len(drawn), len(others), replayable),
        )

    def _find(self, name: str, erased: Collection[str]) -> str:
        prefix = prefix_of(name)
        matches = [run_id for run_id in self._has_sound_numbers if run_id.startswith(prefix)]
        if len(matches) != 1:
            how_many = "more than one run" if matches else "no run"
            raise NoSuchRun(f"{how_many} in this log has the id {name!r}")
        [run_id] = matches
        if run_id in erased:
            raise BadInput(f"the run {run_id} was erased, so it cannot be replayed")
        if not self._has_sound_numbers[run_id]:
            raise BadInput(f"the run {run_id} is open or failed closed, so it cannot be replayed")
        return run_id


def catches(drawn: int, pool: int, replayable: int) -> tuple[DetectionChance, ...]:
    """For each of `CHANCES`, the fewest false runs that the draw would have met with that chance.

    A false run that was named is met for certain, so the worst case has them all in the pool.
    """
    if drawn == 0:
        return ()
    draws = comb(pool, drawn)

    def chance(false_runs: int) -> Fraction:
        return 1 - Fraction(comb(pool - false_runs, drawn), draws)

    fewest = {bisect_left(range(pool + 1), wanted, key=chance) for wanted in CHANCES}
    return tuple(
        DetectionChance(each, each / replayable, float(chance(each))) for each in sorted(fewest)
    )
