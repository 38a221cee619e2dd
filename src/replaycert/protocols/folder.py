"""A study's folder, which remembers the study so that the same command continues it."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import asdict

from replaycert.audit.key_file import create_once
from replaycert.audit.ledger import Ledger
from replaycert.certs.cell import Cell
from replaycert.certs.encoding import Record, encode
from replaycert.certs.entries import Id
from replaycert.errors import BadInput
from replaycert.verdicts.kinds import AnyPlan
from replaycert.verdicts.plan import Plan
from replaycert.verdicts.study import Study

P = TypeVar("P", bound=AnyPlan)

POINTER = "study.json"
RESULTS = "summary.json", "cells.jsonl", "cells.csv", "report.html", "actions"
SETTINGS = {"arms": "protocol", "cells": "number of cells", "skipped": "number of skipped rows"}


class Pointer(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    study_id: Id
    store: str
    file: str
    skipped: list[tuple[int, str]]
    """Each row that was left out, and why."""


def read_pointer(out: Path) -> Pointer:
    try:
        return msgspec.json.decode((out / POINTER).read_bytes(), type=Pointer)
    except (OSError, msgspec.DecodeError) as error:
        raise BadInput(f"{out} is not a study's folder: {error}") from error


@contextmanager
def sealed(
    out: Path,
    ledger: Ledger,
    plan: P,
    splits: Sequence[Sequence[Cell]],
    file: str,
    skipped: Sequence[tuple[int, str]] = (),
) -> Iterator[Study[P]]:
    """The folder's study, sealed now if it has none, and held against any other process."""
    store = ledger.store
    pointer = _pointer(out, store.folder.resolve(), file, skipped)
    noun = "cohort" if isinstance(plan, Plan) else "study"
    lock = FileLock(store.folder / "owners" / f"study-{pointer.study_id}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise BadInput(f"another process is running the {noun} in {out}") from error
    try:
        if store.entries_of(pointer.study_id):
            if changed := _changes(study := Study[P](store, pointer.study_id), plan, splits):
                raise BadInput(
                    f"{out} holds a sealed {noun} that differs in: {', '.join(changed)}. "
                    "Repeat its command to continue it, or name another folder for the results"
                )
        elif (out / RESULTS[0]).exists():
            raise BadInput(
                f"the {noun} in {out} is in the store {pointer.store}, not in {store.folder}"
            )
        else:
            study = Study.seal(ledger, pointer.study_id, plan, *splits)
        yield study
    finally:
        lock.release()


def _pointer(out: Path, store: Path, file: str, skipped: Sequence[tuple[int, str]]) -> Pointer:
    """Written before the seal, so that no crash can leave a study that nothing points to."""
    if (out / POINTER).exists():
        return read_pointer(out)
    if taken := [name for name in RESULTS if (out / name).exists()]:
        raise BadInput(
            f"{out / taken[0]} would be overwritten. Name another folder for the results"
        )
    pointer = Pointer(
        study_id=secrets.token_hex(16), store=str(store), file=file, skipped=[*skipped]
    )
    try:
        out.mkdir(parents=True, exist_ok=True)
        create_once(out / POINTER, msgspec.json.format(msgspec.json.encode(pointer)).decode())
    except OSError as error:
        raise BadInput(f"cannot write to {out}: {error.strerror}") from error
    return read_pointer(out)


def _changes(study: Study[P], plan: P, splits: Sequence[Sequence[Cell]]) -> list[str]:
    if type(study.plan) is not type(plan):
        return ["its kind"]
    theirs, ours = asdict(study.plan), asdict(plan)
    changed = [
        SETTINGS.get(name, name) + (f" (it has {old})" if isinstance(old, int | str) else "")
        for name, old in theirs.items()
        if ours[name] != old
    ]
    pairs = enumerate(zip(study.cells(), chain(*splits), strict=True))
    return changed or [f"cell {index}" for index, (a, b) in pairs if encode(a) != encode(b)][:1]
