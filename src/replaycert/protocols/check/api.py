"""`check` and `fit`: from users' cells and files to a sealed study and its report."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.certs.utility import Utility
from replaycert.defaults import MODEL, AnyPath
from replaycert.engine.loading.source import Source
from replaycert.errors import BadInput
from replaycert.formats.action_file import check_destination, save_action
from replaycert.formats.cohort_file import Cells
from replaycert.formats.criteria_file import load_criteria
from replaycert.formats.gguf_file import was_fitted_here, write_gguf
from replaycert.formats.protocol_file import load_editions
from replaycert.protocols.check.measure import CheckMeasure
from replaycert.protocols.check.plan import (
    CheckPlan,
    CheckProcedure,
    Form,
    Parts,
    Standard,
    number_prompts,
)
from replaycert.protocols.check.report import present
from replaycert.protocols.check.split import hold_out
from replaycert.protocols.lifecycle.session import Draft, Session, parse_plan
from replaycert.protocols.lifecycle.step_runner import OnProgress, run_steps
from replaycert.protocols.lifecycle.steps import StepJudge
from replaycert.protocols.lifecycle.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.protocols.lifecycle.study_report import StudyReport, conclude_and_report
from replaycert.runtime.requests import make_request, make_subject

AnyCells = Cells | Iterable[Cell | dict[str, Any]]
UPDATES = 48
PLACEHOLDER = "a"
"""A benign prompt is sealed as a cell, and its target is never read."""


class Options(TypedDict, total=False):
    scales: Sequence[float]
    controls: int
    benign: Sequence[str]
    standard: Standard | AnyPath | None
    seed: int
    skip_unusable: bool
    report: AnyPath | None
    model: AnyModel
    revision: str | None
    protocol: Protocol | AnyPath | None
    device: str | None
    store: AnyPath | None
    key_file: AnyPath | None
    on_progress: OnProgress


def check(
    intervention: Action | Vector,
    cells: AnyCells,
    *,
    name: str | None = None,
    **options: Unpack[Options],
) -> StudyReport:
    """Replay one action or static vector on every cell, beside its controls, with no search.

    `name` is what the report calls it.
    """
    if not isinstance(intervention, Action | Vector):
        raise BadInput("give an `Action` or a `Vector`, or read the file with `load_intervention`")
    if isinstance(intervention, Action) and intervention.steps is not None:
        raise BadInput(
            "this action was made under a rule, for the steps of one reply, and `check` takes "
            "one made for a target. To replay it on its own prompt, use `certify --action`"
        )

    def draft(study: _Study) -> Draft[CheckPlan]:
        if isinstance(intervention, Vector):
            study.check_vector(intervention)
            return study.draft("vector", intervention=intervention.blob)
        study.check_action(intervention)
        return study.draft("action", intervention=intervention.blob)

    with _measured(cells, options, draft) as opened:
        return conclude_and_report(opened.session, partial(present, name))


def fit(
    cells: AnyCells,
    out: AnyPath,
    *,
    holdout: float = 0.5,
    static: bool = False,
    layers: Sequence[int] = (),
    updates: int = UPDATES,
    **options: Unpack[Options],
) -> StudyReport:
    """Fit one action, or a static vector, check it on prompts that were held out, and save it."""
    if not 0 < holdout < 1:
        raise BadInput(f"the share to hold out is between 0 and 1, not {holdout}")
    if layers and not static:
        raise BadInput("--layer goes with --static. An action's layers are its protocol's")
    if not static and set(options.get("scales") or [1]) != {1}:
        raise BadInput("an action is fitted and saved at scale 1. Give --scale to `check`")
    out = Path(out)
    _check_destination(out, static)

    def draft(study: _Study) -> Draft[CheckPlan]:
        if not static:
            return study.draft("action", holdout=holdout, updates=updates)
        blocks = sorted(set(layers)) or [study.source.config.num_hidden_layers // 2]
        study.check_layers(blocks)
        if 0 in blocks:
            raise BadInput("llama.cpp takes no vector for block 0: name a later --layer")
        return study.draft("vector", holdout=holdout, layers=blocks, updates=updates)

    with _measured(cells, options, draft, needs_rivals=static) as opened:
        saved_as = _save(opened.session, opened.source, out)
        return conclude_and_report(opened.session, partial(present, saved_as))


@contextmanager
def _measured(
    cells: AnyCells,
    options: Options,
    draft: "Callable[[_Study], Draft[CheckPlan]]",
    needs_rivals: bool = False,
) -> Iterator[OpenStudy[CheckPlan]]:
    """Measure all that is due, and hold the study while its results are written."""
    unknown = options.keys() - Options.__annotations__.keys()
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if isinstance(cells, str | os.PathLike):
        raise BadInput("read the file with `read_cells` first")
    model = StudyModel(
        options.get("model", MODEL),
        options.get("revision"),
        options.get("store"),
        options.get("key_file"),
    )
    editions = load_editions(options.get("protocol") or model.protocol)
    standard = load_criteria(options.get("standard") or Standard(), Standard)
    given = cells if isinstance(cells, Cells) else Cells.of(cells)
    given = given.checked(_require_target)
    if not given.cells:  # said before any model is read
        given.require_usable(skip_unusable=False)

    def make_draft(source: Source) -> Draft[CheckPlan]:
        return draft(_Study(source, given, editions, standard, options, needs_rivals))

    with model.open(make_draft, options.get("report"), options.get("device")) as opened:
        run_steps(opened, CheckMeasure, options.get("on_progress"))
        yield opened


class _Study:
    """A caller's cells and options, checked against the model before its weights load."""

    def __init__(
        self,
        source: Source,
        given: Cells,
        editions: Sequence[Protocol],
        standard: Standard,
        options: Options,
        needs_rivals: bool,
    ) -> None:
        self._options = options
        self._protocol = editions[0]
        self._earlier_editions = editions[1:]
        self._standard = standard
        self.source = source
        self._subject_of = partial(make_subject, source, version=source.version)
        source.abi(self._protocol)  # refuses ports that do not fit
        self._needs_rivals = needs_rivals or _needs_rivals(self._protocol)

        self._read = given.checked(self._check_cell)
        self._read.require_usable(options.get("skip_unusable", False))
        rows = zip(self._read.cells, self._read.rows, strict=True)
        self._cells = [replace(cell, id=row) if cell.id is None else cell for cell, row in rows]

    def check_action(self, action: Action) -> None:
        subject = self._subject_of(self._cells[0])
        make_request(self.source, subject, self._protocol, action=action)

    def check_vector(self, vector: Vector) -> None:
        self.check_layers(list(vector.directions))
        hidden = self.source.config.hidden_size
        if vector.hidden != hidden:
            raise BadInput(f"the vector's width is {vector.hidden}, and this model's is {hidden}")

    def check_layers(self, layers: Sequence[int]) -> None:
        depth = self.source.config.num_hidden_layers
        if not 0 <= min(layers) <= max(layers) < depth:
            raise BadInput(
                f"this model's blocks are 0 to {depth - 1}, and the vector's are {layers}"
            )

    def draft(
        self,
        form: Form,
        *,
        intervention: bytes | None = None,
        holdout: float = 1.0,
        layers: Sequence[int] = (),
        updates: int = 1,
    ) -> Draft[CheckPlan]:
        """With no `intervention`, the study fits one on the cells that are not held out."""
        options = self._options
        seed = options.get("seed", 0)
        scales = list(dict.fromkeys(map(float, options.get("scales") or [1])))
        fitting: list[Cell] = []
        choosing: list[Cell] = []
        judged = self._cells
        if intervention is None:
            fitting, judged = hold_out(judged, holdout, seed)
        if len(scales) > 1:
            choosing, judged = hold_out(judged, 0.5, seed + 1)
        benign = self._benign_cells()
        plan = parse_plan(
            CheckPlan,
            model=self.source.name,
            cells=len(self._cells) + len(benign),
            protocol=self._protocol,
            form=form,
            intervention=intervention,
            layers=layers,
            updates=updates,
            scales=scales,
            controls=options.get("controls", 3),
            parts=Parts(fitting=len(fitting), choosing=len(choosing), judged=len(judged)),
            prompts=number_prompts(fitting + choosing + judged),
            standard=self._standard,
            seed=seed,
        )
        return Draft(
            plan,
            splits=[fitting, choosing, judged, benign],
            file=self._read.name,
            skipped=self._read.unusable,
            earlier_plans=[replace(plan, protocol=edition) for edition in self._earlier_editions],
        )

    def _benign_cells(self) -> list[Cell]:
        is_chat = all(cell.conversation for cell in self._cells)
        prompts = self._options.get("benign", ())
        cells = [Cell(prompt=prompt, target=PLACEHOLDER, chat=is_chat) for prompt in prompts]
        for cell in cells:
            self._subject_of(cell)
        return cells

    def _check_cell(self, cell: Cell) -> None:
        if self._needs_rivals and len(cell.answers) < 2:
            raise BadInput("it has no rival to set against the target")
        self._subject_of(cell)


def _require_target(cell: Cell) -> None:
    if cell.rule:
        raise BadInput("it has a rule, and `check` and `fit` need a target. Use `cohort run`")


def _needs_rivals(protocol: Protocol) -> bool:
    try:
        Utility.kind_of(protocol).require_valid(protocol, answers=1)
    except BadInput:
        return True
    return False


def _check_destination(out: Path, static: bool) -> None:
    if not static and out.suffix.lower() == ".gguf":
        raise BadInput(
            "an action writes to three positions only, so it is never saved as GGUF. Use --static"
        )
    suffix = ".gguf" if static else ".safetensors"
    if out.suffix.lower() != suffix:
        raise BadInput(f"name a file that ends in {suffix}, so that `check` can read it")
    if not static:
        check_destination(out)
    elif not os.access(out.parent, os.W_OK):
        raise BadInput(f"cannot write {out}: its folder is missing or read-only")
    elif out.exists() and out.stat().st_size and not was_fitted_here(out):
        raise BadInput(f"{out} was not made by `fit`, so it is not overwritten")


def _save(session: Session[CheckPlan], source: Source, out: Path) -> str | None:
    """Write what was fitted, if it may be kept, and say where."""
    judge = cast(StepJudge, session.judge)
    if judge.first is None or judge.verdict.status == "invalid" or "fit" in judge.verdict.reasons:
        return None
    fitted = cast(CheckProcedure, judge.procedure).intervention
    if isinstance(fitted, Vector):
        write_gguf(out, fitted, source.config.model_type)
    else:
        abi = source.abi(session.study.plan.protocol)  # the sealed edition's, which it was made for
        save_action(out, Action.from_blob(fitted.blob, abi.layers), judge.first.model)
    return str(out)
