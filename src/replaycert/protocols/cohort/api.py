"""Cohorts and panels, from cells to a verdict. Only running one imports torch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_args

import msgspec

from replaycert.abi.action import Action
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import Store
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL, key_path, model_name, store_path
from replaycert.errors import BadInput
from replaycert.formats.cohort_file import Cells
from replaycert.formats.criteria_file import load_criteria
from replaycert.formats.protocol_file import load_protocol
from replaycert.protocols.cohort.adjudication import Findings, adjudicate
from replaycert.protocols.cohort.arms import FEWEST_CONTEXTS, arms_of, as_grid
from replaycert.protocols.cohort.plan import Criteria, Panel, Plan
from replaycert.protocols.cohort.summary import Summary, summarise
from replaycert.protocols.lifecycle.folder import read_pointer, sealed
from replaycert.protocols.lifecycle.sealed_study import SealedStudy

AnyPath = str | PathLike[str]


class Cohort:
    """Cells and how they are to be judged. `out` is the folder for the results."""

    def __init__(
        self,
        cells: Cells | Iterable[Cell | dict[str, Any]],
        out: AnyPath,
        *,
        model: AnyPath = MODEL,
        protocol: Protocol | AnyPath = "default",
        criteria: Criteria | AnyPath | None = None,
        panel: Panel | None = None,
        first_proposal: Action | None = None,
        seed: int = 0,
        skip_unusable: bool = False,
        store: AnyPath | None = None,
        key_file: AnyPath | None = None,
    ) -> None:
        if panel not in (None, *get_args(Panel)):
            raise BadInput(f"the panels are {', '.join(get_args(Panel))}, not {panel!r}")
        if isinstance(cells, str | PathLike):
            raise BadInput("read the file with `read_cells` first")
        self._out, self._model = Path(out), model_name(fspath(model))
        self._protocol, self._criteria = (
            load_protocol(protocol),
            load_criteria(criteria or Criteria()),
        )
        self._panel, self._seed, self._skips = panel, seed, skip_unusable
        self._offer = first_proposal
        self._store, self._key_file = store_path(store), key_path(key_file)
        self.cells = (cells if isinstance(cells, Cells) else Cells.of(cells)).checked(self._check)
        """What is usable so far. `run` also checks each cell against the model's tokenizer."""
        self._plan()

    def seal(self) -> Summary:
        """Freeze the cells, protocol and criteria in the log, and run nothing."""
        with self._sealed() as (_, study):
            return _report(self._out, study, study.findings())

    def run(
        self,
        *,
        device: str = "cpu",
        ray: str | None = None,
        workers: int = 2,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Summary:
        """Seal the cohort if it is new, run each cell that has no outcome, and adjudicate.

        `ray` is `local` or a cluster's address. `on_progress` is given runs done and runs in all.
        """
        from replaycert.engine.loading import ModelSource
        from replaycert.protocols.cohort.measure import Coordinator
        from replaycert.runtime.requests import make_request, make_subject
        from replaycert.runtime.worker import Worker

        if ray:
            from replaycert.protocols.cohort.ray_pool import ray_crew
        source = ModelSource(self._model, device=device, is_remote=ray not in (None, "local"))
        self.cells = self.cells.checked(partial(make_subject, source))
        plan, cells = self._plan()
        for arm in plan.arms:
            subject = make_subject(source, cells[0])
            make_request(source, subject, arm.protocol, first_proposal=self._offer)
        with self._sealed() as (ledger, study):
            ledger.recover()  # the study's lock is ours, so whoever ran it before has ended
            coordinator = Coordinator(ledger, study, source)
            if coordinator.due():
                with ray_crew(ray, source, workers) if ray else nullcontext(Worker(source)) as crew:
                    coordinator.sit(crew, on_progress)
            return _report(self._out, study, coordinator.findings, ledger)

    def _check(self, cell: Cell) -> None:
        if self._protocol.utility == "select" and len(cell.answers) < 2:
            raise BadInput(
                f"the protocol {self._protocol.name!r} selects from a list: give a rival"
            )

    def _plan(self) -> tuple[Plan, list[Cell]]:
        self.cells.require_usable(self._skips)
        cells, utilities = self.cells.cells, None
        if self._panel and self._panel in FEWEST_CONTEXTS:
            cells, utilities = as_grid(cells, self._panel)
        plan = Plan(
            panel=self._panel,
            model=self._model,
            cells=len(cells),
            skipped=len(self.cells.unusable),
            utilities=utilities,
            arms=arms_of(self._panel, self._protocol, len(cells) // (utilities or 1)),
            criteria=self._criteria,
            seed=self._seed,
            first_proposal=self._offer.blob if self._offer else None,
        )
        try:
            return msgspec.convert(msgspec.to_builtins(plan), Plan), cells
        except msgspec.ValidationError as error:
            raise BadInput(f"not a plan: {error}") from error

    @contextmanager
    def _sealed(self) -> Iterator[tuple[Ledger, SealedStudy[Plan]]]:
        plan, cells = self._plan()
        with (
            closing(Ledger(self._store, self._key_file)) as ledger,
            sealed(self._out, ledger, plan, [cells], self.cells.name, self.cells.unusable) as study,
        ):
            yield ledger, study


def report_cohort(out: AnyPath, *, store: AnyPath | None = None) -> Summary:
    """Adjudicate a cohort as the log has it now, and write its results again. Nothing is logged."""
    pointer = read_pointer(Path(out))
    with closing(Store(Path(store or pointer.store))) as opened:
        if not opened.entries_of(pointer.study_id):
            raise BadInput(f"the cohort in {out} is not in the store {opened.folder}")
        study = SealedStudy[Plan](opened, pointer.study_id)
        if not isinstance(study.plan, Plan):
            raise BadInput(f"{out} holds a study that is no cohort. Repeat its own command")
        return _report(Path(out), study, study.findings())


def _report(
    out: Path, study: SealedStudy[Plan], findings: Findings, ledger: Ledger | None = None
) -> Summary:
    from replaycert.protocols.cohort.report import write_results  # matplotlib is slow to import

    ruling = adjudicate(study.plan, findings, study.observed())
    if ledger:
        study.conclude(ledger, ruling)
    summary = summarise(study, findings, ruling)
    write_results(out, Path(read_pointer(out).file).name, study, findings, summary)
    return summary
