from replaycert.certs.study import StudyVerdict
from replaycert.protocols.frame.steps import Procedure, StepPlan
from replaycert.verify.study_kind import StudyKind

from .wire import LEAST_SCORE, Score, StoredPlan


class Surprise(Procedure):
    score = None

    def run(self):
        [table] = yield from self.gather("Scoring", [Score()])
        self.score = float(table[0, 0])
        return StudyVerdict("pass" if self.score >= LEAST_SCORE else "fail")


class SurprisePlan(StepPlan, frozen=True, kw_only=True, tag="surprise"):
    @property
    def needs(self):
        return f"a score of {LEAST_SCORE}"

    def procedure(self):
        return Surprise()


KIND = StudyKind(SurprisePlan, {2: StoredPlan})
