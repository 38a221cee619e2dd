from functools import partial

from replaycert.certs.study import StudyVerdict
from replaycert.protocols.frame.steps import Procedure, StepJudge, StepPlan
from replaycert.verify.study_kind import StudyKind

from .wire import LEAST_SCORE, Score, StoredPlan


class Surprise(Procedure):
    def __init__(self, plan):
        self.score = None

    def run(self):
        [table] = yield from self.gather("Scoring", [Score()])
        self.score = float(table[0, 0])
        return StudyVerdict("pass" if self.score >= LEAST_SCORE else "fail")


class SurprisePlan(StepPlan, frozen=True, kw_only=True, tag="surprise"):
    @property
    def needs(self):
        return f"a score of {LEAST_SCORE}"


KIND = StudyKind(SurprisePlan, {2: StoredPlan}, partial(StepJudge, Surprise))
