"""The P3C transfer study, whole or a stage at a time."""

from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Annotated, Unpack

from replaycert.certs.study import Step
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.protocols.frame.conduct import Measure, conduct, run_steps
from replaycert.protocols.frame.drafting import Draft, UnloadedModel, parse_plan
from replaycert.protocols.frame.keywords import (
    DeviceName,
    ModelKeywords,
    ResultsFolder,
    RunKeywords,
)
from replaycert.protocols.frame.report import StudyReport
from replaycert.protocols.frame.reporting import write_report
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.frame.steps import OnProgress, StepJudge
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.protocols.p3c.exposure import OPENING, Exposure
from replaycert.protocols.p3c.judge import STAGES
from replaycert.protocols.p3c.plan import P3CPlan
from replaycert.protocols.p3c.report import present
from replaycert.protocols.p3c.wire import SPLIT_SIZE, splits_of
from replaycert.protocols.p3c.wording import SHIPPED, load_wording
from replaycert.terminal import options
from replaycert.terminal.declaration import Flags, Positional, declared
from replaycert.verify.study_kind import Plan
from replaycert.wire.encoding import digest, encode


class P3C:
    """The study of one plan file. Without `out`, its folder is in the store."""

    @declared
    def __init__(
        self,
        plan: Annotated[AnyPath | None, Positional(options.FILE)] = None,
        out: ResultsFolder = None,
        *,
        model: Annotated["AnyModel | None", Flags(options.planned_model)] = None,
        device: DeviceName = None,
        **shared: Unpack[ModelKeywords],
    ) -> None:
        self._file = Path(plan or SHIPPED)
        self._wording = load_wording(self._file)
        self._model = StudyModel.of(model or self._wording.model, shared)
        self._device = device
        name = _folder_name(self._file, self._model.name)
        self._out = Path(out or self._model.store / "studies" / name)

    def design(self, on_progress: OnProgress | None = None) -> StudyReport:
        """Screen the wording on the design split, as a study of its own. This binds nothing."""
        return self._conduct(run_steps, on_progress, is_design=True)

    def seal(self) -> StudyReport:
        return self._conduct(lambda *_: None, on_progress=None)

    def run(self, stage: str | None = None, on_progress: OnProgress | None = None) -> StudyReport:
        """Seal the study if it is new, and go on to its end, or to the end of the `stage` due."""
        if stage is not None and stage not in STAGES:
            raise BadInput(f"the stages are {', '.join(STAGES)}, not {stage!r}")
        if stage in STAGES[1:] and not self._out.exists():
            raise BadInput(f"{stage} cannot open: the study is not sealed. Run construction first")
        if stage in (None, "replication"):
            self._require_backends()
        return self._conduct(partial(_run_stage, stage), on_progress)

    def _require_backends(self) -> None:
        for backend in self._wording.replicate:
            if not find_spec(backend):
                raise BadInput(
                    f"the plan replicates through {backend}: install replaycert[backends]"
                )

    def _conduct(
        self, measure: Measure[P3CPlan], on_progress: OnProgress | None, is_design: bool = False
    ) -> StudyReport:
        return conduct(
            self._model,
            None if is_design else self._out,
            RunKeywords(device=self._device, on_progress=on_progress),
            draft=partial(self._draft, is_design),
            measure=measure,
            report=partial(write_report, present),
        )

    def _draft(self, is_design: bool, model: UnloadedModel) -> Draft[P3CPlan]:
        from replaycert.protocols.p3c.measure import ending_ids  # it imports torch

        wording = self._wording
        splits = [wording.cells(split) for split in splits_of(is_design)]
        # Whatever the tokenizer would refuse is refused before anything is sealed.
        for cell in chain.from_iterable(splits):
            model.subject(cell)
        ending_ids(model.source.tokens, wording.ending)
        plan = parse_plan(
            P3CPlan,
            model=model.name,
            cells=len(splits) * SPLIT_SIZE,
            is_design=is_design,
            depth=model.depth,
            serving=wording.serving,
            ending=wording.ending,
            shuffle=wording.shuffle,
            answer_transfer=wording.answer_transfer,
            replicate=wording.replicate,
            diagnostic=wording.diagnostic,
        )
        return Draft(plan, splits, str(self._file))


def _folder_name(plan: Path, model: str) -> str:
    """It follows the file and not its content, so that an edit is seen as one."""
    return "p3c-" + digest("plan", encode((str(plan.resolve()), model))).hex()[:8]


def _run_stage(
    stage: str | None, opened: OpenStudy[P3CPlan], on_progress: OnProgress | None
) -> None:
    if stage:
        _require_due(stage, opened.step_judge)
    guard = partial(_require_unseen, opened.session.study)
    run_steps(opened, on_progress, stage=stage, guard=guard)


def _require_due(stage: str, judge: StepJudge) -> None:
    now = judge.procedure.stage
    if STAGES.index(stage) < STAGES.index(now) or (stage == now and judge.is_finished):
        raise BadInput(f"{stage} has run, and a stage opens once. `study p3c` shows the result")
    if stage != now:
        why = f"the study ended in {now}" if judge.is_finished else f"{now} has not finished"
        raise BadInput(f"{stage} cannot open: {why}")


def _require_unseen(study: SealedStudy[P3CPlan], step: Step) -> None:
    """Refuse to log an opening that `verify` would refuse to read."""
    if step.ask != OPENING:
        return
    exposure = Exposure()
    for study_id in study.store.index.studies():
        other = SealedStudy[Plan](study.store, study_id)
        if isinstance(other.plan, P3CPlan):
            exposure.see_seal(study_id, other.plan, other.cells)
            for event in other.events():
                exposure.note_answers(study_id, event)
    breach = exposure.breach(study.id, step)
    if breach:
        raise BadInput(f"{breach}. Give [splits.confirmation] new wording, and seal anew")
