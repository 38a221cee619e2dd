import numpy as np

from replaycert.certs.protocol import DEFAULT


def make_measure(model, plan, cells, procedure):
    def measure(ask):
        subject = model.subject(cells[0])
        state = model.state(subject, DEFAULT)
        with model.isolated(state):
            return np.array([state.baseline("fp32", state.tree(subject.candidate_ids)).scores])

    return measure
