"""A sealed study that this process holds, from opening it to its conclusion."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock, Timeout
from msgspec import Raw
from msgspec.structs import asdict, replace

from replaycert.audit.ledger import Ledger
from replaycert.audit.path_lock import PathLock
from replaycert.certs.custom_conditions import are_derived
from replaycert.certs.custom_utility import attach_code, custom_utilities
from replaycert.certs.gates import Replay
from replaycert.certs.study import StudyEvent, WorkPeriod
from replaycert.certs.terms import Terms
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput, MissingUtility
from replaycert.protocols.frame import folder
from replaycert.protocols.frame.drafting import Draft
from replaycert.protocols.frame.result_files import keep_fields
from replaycert.protocols.frame.sealed_study import SealedStudy, holds_study, write_plan
from replaycert.verify.study_kind import Plan
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import digest, encode

P = TypeVar("P", bound=Plan)


@dataclass
class Finished:
    count: int = 0


class Session(Generic[P]):
    def __init__(self, ledger: Ledger, study: SealedStudy[P], out: Path) -> None:
        self.ledger = ledger
        self.study = study
        self.out = out
        is_custom = any(custom_utilities(study.plan))
        self.judge = study.judge(self._require_same_conditions if is_custom else None)

    def _require_same_conditions(self, terms: Terms, *replays: Replay) -> None:
        """A class that was edited keeps its name, and one study must not mix the two."""
        if not are_derived(terms.protocol, terms.shape, *replays):
            raise BadInput(
                f"the Utility {terms.protocol.utility} does not give the conditions that the "
                f"{self.study.plan.noun} in {self.out} has logged. Restore its code, or give it "
                "a new `name` and another folder: `verify` takes one class for each name"
            )

    def log(self, event: StudyEvent, guard: Callable[[], None] | None = None) -> None:
        self.judge.see_event(event)  # first, so that nothing is logged that could not be read again
        self.study.observe(self.ledger, event, guard)

    @contextmanager
    def work_period(self, rehash: Callable[[], list[tuple[bytes, bytes]]]) -> Iterator[Finished]:
        """Count the runs or steps that finish. However this ends, the weights are rehashed."""
        began, finished = time.perf_counter(), Finished()
        try:
            yield finished
        finally:
            seconds = time.perf_counter() - began
            self.log(WorkPeriod(finished.count, seconds, tuple(rehash())))

    def conclude(self) -> None:
        """Log the verdict, if the study has finished."""
        if self.judge.is_finished:
            self.study.conclude(self.ledger, self.judge.verdict)


@contextmanager
def open_session(
    draft: Draft[P], given: AnyPath | None, store: Path, key_file: Path | None
) -> Iterator[Session[P]]:
    """The folder's study, sealed now if it has none, and held against any other process.

    If no folder is `given`, it is one in the store.
    """
    for custom in custom_utilities(draft.plan):
        if not custom.has_code:
            raise MissingUtility(custom.name)
    if given:
        require_own_store(Path(given), store)
    with closing(Ledger(store, key_file)) as ledger:
        store = ledger.store.folder
        out = Path(given) if given else folder_in(store, draft)
        pointer = folder.claim(out, store.resolve(), draft.file, draft.skipped)
        with _held(store, pointer.study_id, out, draft.plan.noun):
            ledger.recover()  # the study's lock is ours, so whoever ran it before has ended
            study = _sealed(ledger, out, pointer, draft)
            attach_code(study.plan, custom_utilities(draft.plan))
            with suppress(OSError):  # the results are written next, and say what is wrong
                (out / folder.SEALED).touch()
            keep_fields(out, draft.extras)
            yield Session(ledger, study, out)


def require_own_store(out: Path, store: Path) -> None:
    """A store may have been moved, but a study is never sealed again in a second one."""
    if not (out / folder.POINTER).exists():
        return
    pointer = folder.read_pointer(out)
    if Path(pointer.store) == store.resolve() or holds_study(store, pointer.study_id):
        return
    raise BadInput(
        f"the study in {out} is in the store {pointer.store}, not in {store}. Continue it with "
        "--store, or name another folder for the results"
    )


@contextmanager
def _held(store: Path, study_id: str, out: Path, noun: str) -> Iterator[None]:
    """The file's lock holds against a copy of the folder, and the pointer's if it is deleted."""
    by_id = FileLock(store / "owners" / f"study-{study_id}.lock")
    is_taken = BadInput(f"another process is running the {noun} in {out}")
    with closing(PathLock(out / folder.POINTER)) as by_pointer:
        if not by_pointer.take():
            raise is_taken
        try:
            by_id.acquire(blocking=False)
        except Timeout as error:
            raise is_taken from error
        try:
            yield
        finally:
            by_id.release()


def folder_in(store: Path, draft: Draft[P]) -> Path:
    """Where this command left a study unfinished, at any revision, or else a new folder."""
    plan = Raw(write_plan(replace(draft.plan, revision=None)))
    name = digest("plan", encode((plan, draft.splits))).hex()[:8]
    return folder.first_unreported(store / "studies", f"{draft.plan.kind.replace(' ', '-')}-{name}")


def _sealed(ledger: Ledger, out: Path, pointer: folder.Pointer, draft: Draft[P]) -> SealedStudy[P]:
    store, noun = ledger.store, draft.plan.noun
    if not store.steps(pointer.study_id):
        if (out / folder.SUMMARY).exists() or (out / folder.SEALED).exists():
            raise BadInput(
                f"the {noun} in {out} was sealed in the store {pointer.store}, and {store.folder} "
                "does not hold it. Put that store back, or name another folder for the results"
            )
        return SealedStudy.seal(ledger, pointer.study_id, draft.plan, *draft.splits)
    study = SealedStudy[P](store, pointer.study_id)
    if study.version < LATEST and not study.is_concluded:
        raise BadInput(
            f"the {noun} in {out} is of an earlier release, and cannot be continued. Run it again, "
            f"with another folder for the results. `replaycert log show {study.id[:8]}` shows it"
        )
    custom = next(custom_utilities(study.plan), None)
    if custom and not any(custom_utilities(draft.plan)):
        raise MissingUtility(custom.name)
    changed = _plan_changes(study.plan, draft.plan) or _cell_changes(study, draft)
    if changed:
        raise BadInput(
            f"the folder {out} holds a sealed {noun} that differs in: {', '.join(changed)}. "
            "Repeat its command to continue it, or name another folder for the results"
        )
    return study


def _plan_changes(sealed: Plan, wanted: Plan) -> list[str]:
    """A study keeps the version and the revision that it was sealed with."""
    if type(sealed) is not type(wanted):
        return ["its kind"]
    changed = []
    for name, old in asdict(sealed).items():
        if name not in ("version", "revision") and getattr(wanted, name) != old:
            value = f" (it has {old})" if isinstance(old, int | str) else ""
            changed.append(sealed.labels.get(name, name) + value)
    return changed


def _cell_changes(study: SealedStudy[P], draft: Draft[P]) -> list[str]:
    pairs = zip(study.cells, chain(*draft.splits), strict=True)
    for index, (sealed, wanted) in enumerate(pairs):
        if encode(sealed) != encode(wanted):
            return [f"cell {index}"]
    return []
