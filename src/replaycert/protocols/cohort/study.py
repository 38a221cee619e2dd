"""Cohorts and panels, from cells to a verdict. Only running one imports torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from replaycert.abi.action import Action
from replaycert.abi.limits import Limits
from replaycert.audit.store import Store
from replaycert.certs.cell import Cell
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import Protocol
from replaycert.certs.utility import Utility
from replaycert.defaults import MODEL, AnyPath, require_deadline
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import AnyCells, Cells
from replaycert.formats.criteria_file import load_criteria
from replaycert.formats.protocol_file import load_protocol
from replaycert.protocols.cohort.arms import FEWEST_PROMPTS, arms_of, as_grid
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.plan import CohortPlan, Criteria, Panel
from replaycert.protocols.cohort.summary import Summary
from replaycert.protocols.frame.folder import read_pointer
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.frame.session import Draft, parse_plan
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.rules.rule import Rule
from replaycert.verify.study_kind import Judge

if TYPE_CHECKING:
    from replaycert.engine.probe import Finder
    from replaycert.model.source import BaseSource
    from replaycert.protocols.cohort.measure import WorkerPool


class Cohort:
    """Cells and how they are to be judged. `out` is the folder for the results.

    `rule` is for every cell, which must then be a bare prompt: text, or a cell with no target.
    A `Runtime` as the `model` lends its weights, and its protocol, store, key file and device.
    `finders` replace those of the protocol, tier by tier.
    """

    def __init__(
        self,
        cells: AnyCells,
        out: AnyPath,
        *,
        rule: Rule | dict[str, Any] | None = None,
        model: AnyModel = MODEL,
        revision: str | None = None,
        protocol: Protocol | AnyPath | None = None,
        finders: "Sequence[Finder | str] | None" = None,
        least_energy: bool = False,
        criteria: Criteria | AnyPath | None = None,
        panel: Panel | None = None,
        first_proposal: Action | None = None,
        seed: int = 0,
        skip_unusable: bool = False,
        store: AnyPath | None = None,
        key_file: AnyPath | None = None,
    ) -> None:
        if panel is not None and panel not in get_args(Panel):
            raise BadInput(f"the panels are {', '.join(get_args(Panel))}, not {panel!r}")
        self._out = Path(out)
        self._model = StudyModel(model, revision, store, key_file)
        self._protocol = load_protocol(protocol or self._model.protocol)
        self._finders = finders
        if finders is not None:
            if panel in ("restarts", "rediscovery"):
                raise BadInput(f"the {panel} panel has solvers of its own, and takes no `finders`")
            self._protocol = self._protocol.with_finders(finders)
        if least_energy:
            self._protocol = self._protocol.for_least_energy()
        self._criteria = load_criteria(criteria or Criteria(), Criteria)
        self._is_judged = panel is None or criteria is not None
        self._panel = panel
        self._first_proposal = first_proposal
        self._seed = seed
        self._skips_unusable = skip_unusable
        given = Cells.given(cells, rule)
        self._check_settings(given.cells)
        self.cells = given.checked(self._check)
        """What is usable so far. `run` also checks each cell against the model's tokenizer."""
        self._draft()  # refuses bad settings now

    def seal(self) -> Summary:
        """Freeze the cells, protocol and criteria in the log, and run nothing."""
        with self._model.seal(self._draft(), self._out) as session:
            return _report(session.out, session.study, session.judge)

    def run(
        self,
        *,
        device: str | None = None,
        ray: str | None = None,
        workers: int = 2,
        deadline: float | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Summary:
        """Seal the cohort if it is new, run each cell that has no outcome, and adjudicate.

        `ray` is `local` or a cluster's address. `on_progress` is given runs done and runs in all.
        A cell that has searched for `deadline` seconds abstains.
        """
        require_deadline(deadline)
        if ray and ray.lower().startswith("ray://"):
            raise BadInput(
                "a ray:// address cannot work, since Ray Client does not stream from actors. Run "
                "this on a node of the cluster, or with `ray job submit`, and give --ray auto"
            )
        self._model.check_places(self._out)
        from replaycert.protocols.cohort.measure import Coordinator

        if ray and self._model.is_in_memory:
            raise BadInput(
                "Ray's workers load the model by its name or folder, and this one is in memory. "
                "Save it with `save_pretrained` and give that folder, or leave out `ray`"
            )
        open_pool = _pool_opener(ray, workers, self._own_code())
        is_remote = ray not in (None, "local")
        with self._model.open(self._checked_draft, self._out, device, is_remote) as opened:
            session = opened.session
            if not session.judge.is_finished:
                with open_pool(opened) as pool:
                    Coordinator(opened, deadline, self._finders).run(pool, on_progress)
            session.conclude()
            return _report(session.out, session.study, session.judge)

    def _checked_draft(self, source: "BaseSource") -> Draft[CohortPlan]:
        """So that nothing is sealed that this model cannot run."""
        from replaycert.runtime.requests import make_request, make_subject

        subject_of = partial(make_subject, source)
        self.cells = self.cells.checked(subject_of)
        draft = self._draft()
        one_of_each_kind = {cell.rule is None: cell for cell in self.cells.cells}
        for subject in map(subject_of, one_of_each_kind.values()):
            for arm in draft.plan.arms:
                finders = arm.finders_among(self._finders)
                if arm.replays is None:
                    make_request(
                        source,
                        subject,
                        arm.protocol,
                        finders=finders,
                        first_proposal=self._first_proposal,
                    )
        return draft

    def _own_code(self) -> list[object]:
        custom = self._protocol.custom
        return [*filter(callable, self._finders or ()), *([custom.code] if custom else [])]

    def _check_settings(self, cells: Sequence[Cell]) -> None:
        """Refuse what does not go with rules."""
        if self._first_proposal and self._first_proposal.steps is not None:
            raise BadInput(
                "a rule's action cannot be a cohort's first proposal: a cohort's plan is public, "
                "and the action could give its reply away. Offer it to `run` or `certify`"
            )
        rules = len([cell for cell in cells if cell.rule])
        if not rules:
            return
        if self._panel:
            raise BadInput(
                f"the {self._panel} panel takes only cells with a target, and {rules:,} of these "
                "have a rule. Use `cohort run`"
            )
        if self._first_proposal:
            raise BadInput(
                "a first proposal (--first-proposal) goes only with cells that have a target, "
                f"and {rules:,} of these have a rule"
            )
        if rules == len(cells):  # said once, and not for every row
            Obey.require_valid(self._protocol)

    def _check(self, cell: Cell) -> None:
        protocol = self._protocol
        if cell.rule:
            Obey.require_valid(protocol)
        else:
            Utility.kind_of(protocol).require_valid(protocol, len(cell.answers))

    def _criteria_under(self, limits: Limits) -> Criteria:
        cells, given = self.cells.cells, self._criteria
        if any(cell.rule for cell in cells):
            return given.with_rules(limits, has_targets=not all(cell.rule for cell in cells))
        return given.with_default_energy(limits.cohort_energy)

    def _draft(self) -> Draft[CohortPlan]:
        self.cells.require_usable(self._skips_unusable)
        cells, utilities = self.cells.cells, None
        if self._panel and self._panel in FEWEST_PROMPTS:
            cells, utilities = as_grid(cells, self._panel)
        plan = parse_plan(
            CohortPlan,
            panel=self._panel,
            model=self._model.name,
            cells=len(cells),
            skipped=len(self.cells.unusable),
            utilities=utilities,
            arms=arms_of(self._panel, self._protocol, len(cells) // (utilities or 1)),
            criteria=self._criteria_under(self._protocol.limits),
            seed=self._seed,
            first_proposal=self._first_proposal.blob if self._first_proposal else None,
            is_judged=self._is_judged,
        )
        extras = self.cells.extras_of(cells)
        return Draft(plan, [cells], self.cells.name, self.cells.unusable, extras)


def report_cohort(out: AnyPath, *, store: AnyPath | None = None) -> Summary:
    """Adjudicate a cohort as the log has it now, and write its results again. Nothing is logged."""
    pointer = read_pointer(Path(out))
    with closing(Store(Path(store or pointer.store))) as opened:
        if not opened.entries_of(pointer.study_id):
            raise BadInput(f"the cohort in {out} is not in the store {opened.folder}")
        study = SealedStudy[CohortPlan](opened, pointer.study_id)
        if not isinstance(study.plan, CohortPlan):
            raise BadInput(f"{out} holds a study that is no cohort. Repeat its own command")
        return _report(Path(out), study, study.judge())


def _pool_opener(
    ray: str | None, workers: int, own_code: Sequence[object]
) -> "Callable[[OpenStudy[CohortPlan]], AbstractContextManager[WorkerPool]]":
    """If Ray is missing, or cannot ship the user's code, this says so before anything is sealed."""
    from replaycert.runtime.worker import Worker

    if not ray:
        return lambda opened: nullcontext(Worker(opened.source, opened.load()))
    from replaycert.protocols.cohort.ray_pool import ray_pool, require_shippable

    require_shippable(own_code)
    return lambda opened: ray_pool(ray, opened.source, opened.kernels, workers, own_code)


def _report(out: Path, study: SealedStudy[CohortPlan], judge: Judge) -> Summary:
    from replaycert.protocols.cohort.report import write_results  # matplotlib is slow to import

    return write_results(out, study, cast(CohortJudge, judge))
