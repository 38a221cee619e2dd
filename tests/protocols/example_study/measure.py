import numpy as np

from replaycert.certs.protocol import DEFAULT
from replaycert.protocols.frame.measurer import Measurer


class SurpriseMeasure(Measurer):
    def __call__(self, request):
        subject = self._model.subject(self._cells[0])
        state = self._model.state(subject, DEFAULT)
        with self._model.isolated(state):
            return np.array([state.baselines(state.tree(subject.candidate_ids))["fp32"].scores])


MEASURER = SurpriseMeasure
