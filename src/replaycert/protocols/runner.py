"""Running a study of steps: seal it, measure each step that is due, conclude, and report."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
import numpy as np

from replaycert.audit.ledger import Ledger
from replaycert.certs.cell import Cell
from replaycert.certs.encoding import digest, encode
from replaycert.defaults import key_path, store_path
from replaycert.errors import BadInput
from replaycert.protocols.folder import RESULTS, read_pointer, sealed
from replaycert.report.findings import Presenter, StudyReport, write_report
from replaycert.verdicts.plan import Sitting, Step
from replaycert.verdicts.procedure import Ask, Course, Notebook, Procedural
from replaycert.verdicts.study import Study

if TYPE_CHECKING:
    from replaycert.engine.loading import ModelSource
    from replaycert.protocols.lab import Lab

P = TypeVar("P", bound=Procedural)

AnyPath = str | PathLike[str]
OnProgress = Callable[[int, int, str], None]
Measure = Callable[[Ask], object]
"""Gives what an ask found: an array, a record, or bytes."""
Apparatus = Callable[["Lab", P, Sequence[Cell], Notebook], Measure]


class Session(Generic[P]):
    """A sealed study that this process holds."""

    def __init__(self, ledger: Ledger, study: Study[P], out: Path, title: str) -> None:
        self.study, self.course = study, study.course()
        self.guard: Callable[[Step], None] = lambda _: None
        """May refuse a step. No other process can write between this and the step's entry."""
        self._ledger, self._out, self._title = ledger, out, title

    def advance(
        self,
        source: "ModelSource",
        apparatus: Apparatus[P],
        on_progress: OnProgress | None,
        goes_on: Callable[[Course], bool] = lambda _: True,
    ) -> None:
        """Take the steps that are due. However this ends, the weights are rehashed."""
        from replaycert.protocols.lab import Lab

        course, study = self.course, self.study
        if course.due is None or not goes_on(course):
            return
        lab = Lab(source, datetime.fromtimestamp(study.sealed_at / 1000, UTC).date().isoformat())
        if course.first and course.first.model != lab.pair.identity:
            raise BadInput(f"the model has changed since the study in {self._out} began")
        began, steps = time.perf_counter(), 0
        try:
            with lab.host.turn():
                measure = apparatus(lab, study.plan, list(study.cells()), course.notebook)
                while (ask := course.due) is not None and goes_on(course):
                    label, done, total = course.notebook.progress
                    if on_progress:
                        on_progress(done, total, label)
                    found = _encoded(measure(ask)) if ask.measures else b""
                    where = lab.pair.identity, lab.pair.environment()
                    step = Step(encode(ask), found, *where, lab.take_passes())
                    self._log(step, partial(self.guard, step))
                    lab.host.contexts.trim()
                    steps += 1
        finally:
            lab.pair.rehash()
            weights = ((lab.pair.contents, lab.pair.contents_now),)
            self._log(Sitting(steps, time.perf_counter() - began, weights))

    def report(self, present: Presenter[P]) -> StudyReport:
        if self.course.result:
            self.study.conclude(self._ledger, self.course.result)
        skipped = read_pointer(self._out).skipped
        return write_report(self._out, self._title, self.study, self.course, present, skipped)

    def _log(self, observed: Step | Sitting, guard: Callable[[], None] | None = None) -> None:
        self.course.see(observed)  # first, so that nothing is logged that could not be read again
        self.study.observe(self._ledger, observed, guard)


@contextmanager
def session(
    plan: P,
    splits: Sequence[Sequence[Cell]],
    title: str,
    out: AnyPath | None,
    store: AnyPath | None,
    key_file: AnyPath | None,
    skipped: Sequence[tuple[int, str]] = (),
) -> Iterator[Session[P]]:
    with closing(Ledger(store_path(store), key_path(key_file))) as ledger:
        name = f"{plan.kind.replace(' ', '-')}-{digest('plan', encode((plan, splits))).hex()[:8]}"
        folder = Path(out) if out else _unconcluded(ledger.store.folder / "studies", name)
        with sealed(folder, ledger, plan, splits, title, skipped) as study:
            yield Session(ledger, study, folder, Path(title).name)


def checked(plan_type: type[P], **settings: Any) -> P:
    try:
        return msgspec.convert(msgspec.to_builtins(settings), plan_type)
    except (msgspec.ValidationError, TypeError) as error:
        raise BadInput(f"not a plan: {error}") from error


def _unconcluded(parent: Path, name: str) -> Path:
    """A repeated command continues a study, or if that has ended, measures again."""

    def has_ended(folder: Path) -> bool:
        summary = folder / RESULTS[0]
        return summary.exists() and json.loads(summary.read_bytes())["status"] != "unfinished"

    return next(f for n in count(1) if not has_ended(f := parent / f"{name}-{n}"))


def _encoded(found: object) -> bytes | None:
    if isinstance(found, np.ndarray):
        return encode(found.astype(np.float64).tolist()) if np.isfinite(found).all() else None
    return found if found is None or isinstance(found, bytes) else encode(found)
