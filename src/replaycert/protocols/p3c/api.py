"""The P3C transfer study, whole or a stage at a time."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from os import fspath
from pathlib import Path
from typing import Any

from replaycert.certs.study import Step
from replaycert.defaults import model_name, store_path
from replaycert.engine.loading import ModelSource
from replaycert.errors import BadInput
from replaycert.protocols.lifecycle.sealed_study import SealedStudy
from replaycert.protocols.lifecycle.step_runner import (
    AnyPath,
    OnProgress,
    Session,
    checked,
    session,
)
from replaycert.protocols.lifecycle.steps import StepJudge
from replaycert.protocols.lifecycle.study_report import StudyReport
from replaycert.protocols.p3c.exposure import OPENING, Exposure
from replaycert.protocols.p3c.family import SPLIT_SIZE
from replaycert.protocols.p3c.measure import P3CApparatus, ending_ids
from replaycert.protocols.p3c.plan import STAGES, P3CPlan
from replaycert.protocols.p3c.report import present
from replaycert.protocols.p3c.wire import Split
from replaycert.protocols.p3c.wording import SHIPPED, load_wording
from replaycert.runtime.requests import make_subject
from replaycert.wire.encoding import digest, encode


class P3C:
    """The study of one plan file. Without `out`, its folder is in the store."""

    def __init__(
        self,
        plan: AnyPath | None = None,
        out: AnyPath | None = None,
        *,
        model: AnyPath | None = None,
        device: str = "cpu",
        store: AnyPath | None = None,
        key_file: AnyPath | None = None,
    ) -> None:
        self._file = Path(plan or SHIPPED)
        self._wording = load_wording(self._file)
        self._source = ModelSource(model_name(fspath(model or self._wording.model)), device=device)
        self._log = store, key_file
        # The folder follows the file and not its content, so that an edit is seen as one.
        name = digest("plan", encode((str(self._file.resolve()), self._source.name))).hex()[:8]
        self._out = Path(out or store_path(store) / "studies" / f"p3c-{name}")

    def design(self, on_progress: OnProgress | None = None) -> StudyReport:
        """Screen the wording on the design split, as a study of its own. This binds nothing."""
        with self._session(["design"], None) as held:
            held.advance(self._source, P3CApparatus, on_progress)
            return held.report(present)

    def seal(self) -> StudyReport:
        with self._session(["construction", "confirmation"], self._out) as held:
            return held.report(present)

    def run(self, stage: str | None = None, on_progress: OnProgress | None = None) -> StudyReport:
        """Seal the study if it is new, and go on to its end, or to the end of the `stage` due."""
        if stage not in (None, *STAGES):
            raise BadInput(f"the stages are {', '.join(STAGES)}, not {stage!r}")
        if stage in STAGES[1:] and not self._out.exists():
            raise BadInput(f"{stage} cannot open: the study is not sealed. Run construction first")
        for backend in self._wording.replicate if stage in (None, "replication") else ():
            if not find_spec(backend):
                raise BadInput(
                    f"the plan replicates through {backend}: install replaycert[backends]"
                )
        with self._session(["construction", "confirmation"], self._out) as held:
            if stage:
                _require_due(stage, held.judge)

            held.guard = partial(_require_unseen, held.study)
            held.advance(
                self._source,
                P3CApparatus,
                on_progress,
                goes_on=lambda judge: stage in (None, judge.state.stage),
            )
            return held.report(present)

    def _session(
        self, splits: Sequence[Split], out: Path | None
    ) -> AbstractContextManager[Session[P3CPlan]]:
        wording, cells = self._wording, list(map(self._wording.cells, splits))
        for cell in (cell for split in cells for cell in split):
            make_subject(self._source, cell)
        ending_ids(self._source.tokens, wording.ending)
        fields = "serving", "ending", "shuffle", "answer_transfer", "replicate", "diagnostic"
        plan = checked(
            P3CPlan,
            model=self._source.name,
            cells=len(splits) * SPLIT_SIZE,
            is_design=len(splits) == 1,
            depth=self._source.config.num_hidden_layers,
            **{field: getattr(wording, field) for field in fields},
        )
        return session(plan, cells, str(self._file), out, *self._log)


def _require_due(stage: str, judge: StepJudge) -> None:
    now = judge.state.stage
    if STAGES.index(stage) < STAGES.index(now) or (stage == now and judge.result):
        raise BadInput(f"{stage} has run, and a stage opens once. `study p3c` shows the result")
    if stage != now:
        why = f"the study ended in {now}" if judge.result else f"{now} has not finished"
        raise BadInput(f"{stage} cannot open: {why}")


def _require_unseen(study: SealedStudy[P3CPlan], step: Step) -> None:
    if step.ask != OPENING:
        return
    exposure = Exposure()
    for each in (SealedStudy[Any](study.store, study_id) for study_id in study.store.studies()):
        if isinstance(each.plan, P3CPlan):
            exposure.add(each.id, each.plan, list(each.cells()))
            for earlier in each.observed():
                if isinstance(earlier, Step):
                    exposure.see(each.id, earlier)
    if breach := exposure.see(study.id, step):
        raise BadInput(f"{breach}. Give [splits.confirmation] new wording, and seal anew")
