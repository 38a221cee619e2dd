from replaycert.protocols.lifecycle.study_report import Presentation


def present(plan, procedure, cells):
    return Presentation({}, figures={"score": procedure.score})
