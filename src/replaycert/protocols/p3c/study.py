"""The P3C transfer study, whole or a stage at a time."""

from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import cast

from replaycert.certs.study import Step
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.model.source import BaseSource
from replaycert.protocols.frame.report import StudyReport, conclude_and_report
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.frame.session import Draft, parse_plan
from replaycert.protocols.frame.step_runner import run_steps
from replaycert.protocols.frame.steps import OnProgress, StepJudge
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.protocols.p3c.exposure import OPENING, Exposure
from replaycert.protocols.p3c.measure import P3CMeasure, ending_ids
from replaycert.protocols.p3c.plan import STAGES, P3CPlan
from replaycert.protocols.p3c.report import present
from replaycert.protocols.p3c.wire import SPLIT_SIZE, splits_of
from replaycert.protocols.p3c.wording import SHIPPED, load_wording
from replaycert.runtime.requests import make_subject
from replaycert.verify.study_kind import Plan
from replaycert.wire.encoding import digest, encode


class P3C:
    """The study of one plan file. Without `out`, its folder is in the store."""

    def __init__(
        self,
        plan: AnyPath | None = None,
        out: AnyPath | None = None,
        *,
        model: "AnyModel | None" = None,
        revision: str | None = None,
        device: str | None = None,
        store: AnyPath | None = None,
        key_file: AnyPath | None = None,
    ) -> None:
        self._file = Path(plan or SHIPPED)
        self._wording = load_wording(self._file)
        self._model = StudyModel(model or self._wording.model, revision, store, key_file)
        self._device = device
        name = _folder_name(self._file, self._model.name)
        self._out = Path(out or self._model.store / "studies" / name)

    def design(self, on_progress: OnProgress | None = None) -> StudyReport:
        """Screen the wording on the design split, as a study of its own. This binds nothing."""
        with self._open(is_design=True) as opened:
            run_steps(opened, P3CMeasure, on_progress)
            return conclude_and_report(opened.session, present)

    def seal(self) -> StudyReport:
        with self._open(is_design=False) as opened:
            return conclude_and_report(opened.session, present)

    def run(self, stage: str | None = None, on_progress: OnProgress | None = None) -> StudyReport:
        """Seal the study if it is new, and go on to its end, or to the end of the `stage` due."""
        if stage is not None and stage not in STAGES:
            raise BadInput(f"the stages are {', '.join(STAGES)}, not {stage!r}")
        if stage in STAGES[1:] and not self._out.exists():
            raise BadInput(f"{stage} cannot open: the study is not sealed. Run construction first")
        if stage in (None, "replication"):
            self._require_backends()
        with self._open(is_design=False) as opened:
            if stage:
                _require_due(stage, cast(StepJudge, opened.session.judge))
            guard = partial(_require_unseen, opened.session.study)
            run_steps(opened, P3CMeasure, on_progress, stage=stage, guard=guard)
            return conclude_and_report(opened.session, present)

    def _require_backends(self) -> None:
        for backend in self._wording.replicate:
            if not find_spec(backend):
                raise BadInput(
                    f"the plan replicates through {backend}: install replaycert[backends]"
                )

    def _open(self, is_design: bool) -> AbstractContextManager[OpenStudy[P3CPlan]]:
        out = None if is_design else self._out
        return self._model.open(partial(self._draft, is_design), out, self._device)

    def _draft(self, is_design: bool, source: BaseSource) -> Draft[P3CPlan]:
        wording = self._wording
        splits = [wording.cells(split) for split in splits_of(is_design)]
        # Whatever the tokenizer would refuse is refused before anything is sealed.
        for cell in chain.from_iterable(splits):
            make_subject(source, cell)
        ending_ids(source.tokens, wording.ending)
        plan = parse_plan(
            P3CPlan,
            model=source.name,
            cells=len(splits) * SPLIT_SIZE,
            is_design=is_design,
            depth=source.config.num_hidden_layers,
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
