"""Cohorts and panels, from cells to a verdict. Only running one imports torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack, cast

from msgspec import Meta

from replaycert.abi.action import Action
from replaycert.abi.limits import Limits
from replaycert.audit.store import Store
from replaycert.certs.cell import Cell
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import Protocol
from replaycert.certs.utility import Utility
from replaycert.defaults import MODEL, AnyPath
from replaycert.errors import BadInput
from replaycert.formats.action_file import load_action
from replaycert.formats.cells.cells import AnyCells, Cells
from replaycert.formats.criteria_file import load_criteria
from replaycert.formats.protocol_file import load_protocol
from replaycert.protocols.cohort.arms import FEWEST_PROMPTS, arms_of, as_grid
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.plan import CohortPlan, Criteria
from replaycert.protocols.cohort.report import write_cohort_report
from replaycert.protocols.cohort.summary import Summary
from replaycert.protocols.cohort.wire import Panel
from replaycert.protocols.frame.conduct import conduct
from replaycert.protocols.frame.drafting import Draft, UnloadedModel, parse_plan
from replaycert.protocols.frame.folder import read_pointer
from replaycert.protocols.frame.keywords import (
    CRITERIA_FILE,
    CellKeywords,
    DeviceName,
    ModelKeywords,
    RunKeywords,
)
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.frame.session import Session
from replaycert.protocols.frame.steps import OnProgress
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.rules.rule import Rule
from replaycert.terminal import options
from replaycert.terminal.cell_options import CellOptions, cell_options
from replaycert.terminal.declaration import Flags, Option, declared
from replaycert.terminal.rule_options import RuleOptions, rule_options

if TYPE_CHECKING:
    from replaycert.engine.probe import Finder
    from replaycert.protocols.cohort.measure import WorkerPool


class CohortKeywords(CellKeywords, ModelKeywords, total=False):
    pass


def _read_cells(given: CellOptions, rule: RuleOptions) -> Cells:
    return given.read(rule.rule())


def _read_proposal(first_proposal: Path | None) -> Action | None:
    return load_action(first_proposal) if first_proposal else None


class Cohort:
    """Cells and how they are to be judged. `out` is the folder for the results.

    `rule` is for every cell, which must then be a bare prompt: text, or a cell with no target.
    A `Runtime` as the `model` shares its weights, and its protocol, store, key file and device.
    `finders` replace those of the protocol, tier by tier.
    """

    @declared
    def __init__(
        self,
        cells: Annotated[
            AnyCells, Flags(options.together(cell_options, rule_options), read=_read_cells)
        ],
        out: Annotated[
            AnyPath,
            Option(
                "The folder for the results.",
                metavar="DIR",
                type=options.FOLDER,
                more={"required": False},  # for a dry run
            ),
        ],
        *,
        rule: Rule | dict[str, Any] | None = None,
        criteria: Annotated[Criteria | AnyPath | None, CRITERIA_FILE] = None,
        panel: Panel | None = None,
        finders: "Sequence[Finder | str] | None" = None,
        first_proposal: Annotated[
            Action | None,
            Option("Try this action before searching.", type=options.FILE, read=_read_proposal),
        ] = None,
        least_energy: Annotated[bool, Flags(options.least_energy)] = False,
        model: Annotated[AnyModel, Flags(options.model)] = MODEL,
        protocol: Annotated[
            Protocol | AnyPath | None,
            Option("`default` (for a panel, `paper`) or a TOML file.", metavar="NAME"),
        ] = None,
        **shared: Unpack[CohortKeywords],
    ) -> None:
        self._out = Path(out)
        self._model = StudyModel.of(model, shared)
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
        self._seed = shared["seed"]
        self._skips_unusable = shared["skip_unusable"]
        given = Cells.given(cells, rule)
        self._check_settings(given.cells)
        self.cells = given.checked(self._check)
        """What is usable so far. `run` also checks each cell against the model's tokenizer."""
        self._draft()  # refuses bad settings now

    def seal(self) -> Summary:
        """Freeze the cells, protocol and criteria in the log, and run nothing."""
        with self._model.seal(self._draft(), self._out) as session:
            return _report(session)

    @declared
    def run(
        self,
        *,
        deadline: Annotated[
            float | None,
            Meta(gt=0),
            Option("A cell that has searched this long abstains.", metavar="SECONDS"),
        ] = None,
        device: DeviceName = None,
        ray: Annotated[
            str | None, Option("Spread the work over Ray: `local` or a cluster.", metavar="ADDRESS")
        ] = None,
        workers: Annotated[int, Meta(ge=1, le=4096), Option("Ray workers.")] = 2,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Summary:
        """Seal the cohort if it is new, run each cell that has no outcome, and adjudicate.

        `on_progress` is given runs done and runs in all.
        """
        if ray and ray.lower().startswith("ray://"):
            raise BadInput(
                "a ray:// address cannot work, since Ray Client does not stream from actors. Run "
                "this on a node of the cluster, or with `ray job submit`, and give --ray auto"
            )
        if ray and self._model.is_in_memory:
            raise BadInput(
                "Ray's workers load the model by its name or folder, and this one is in memory. "
                "Save it with `save_pretrained` and give that folder, or leave out `ray`"
            )
        self._model.check_places(self._out)  # before the workers' slow imports
        open_pool = _pool_opener(ray, workers, self._own_code())

        def measure(opened: OpenStudy[CohortPlan], _: OnProgress | None) -> None:
            from replaycert.protocols.cohort.measure import Coordinator  # it imports torch

            if not opened.session.judge.is_finished:
                with open_pool(opened) as pool:
                    Coordinator(opened, deadline, self._finders).run(pool, on_progress)

        return conduct(
            self._model,
            self._out,
            RunKeywords(device=device),
            draft=self._checked_draft,
            measure=measure,
            report=lambda opened: _report(opened.session),
            is_remote=ray not in (None, "local"),
        )

    def _checked_draft(self, model: UnloadedModel) -> Draft[CohortPlan]:
        """So that nothing is sealed that this model cannot run."""
        self.cells = self.cells.checked(partial(model.require_steerable, self._protocol))
        draft = self._draft()
        one_of_each_kind = {cell.rule is None: cell for cell in self.cells.cells}
        for cell in one_of_each_kind.values():
            for arm in draft.plan.arms:
                finders = arm.finders_among(self._finders)
                if arm.replays is None:
                    model.require_runnable(
                        cell, arm.protocol, finders=finders, first_proposal=self._first_proposal
                    )
        if self._first_proposal is None:
            return draft
        abi = model.source.abi(self._protocol)  # a plan's action names no ports of its own
        self._first_proposal = self._first_proposal.for_ports(abi, model.depth)
        return self._draft()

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
        return write_cohort_report(Path(out), study, cast(CohortJudge, study.judge()))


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


def _report(session: Session[CohortPlan]) -> Summary:
    return write_cohort_report(session.out, session.study, cast(CohortJudge, session.judge))
