from replaycert.protocols.frame.report import Presentation


def present(plan, procedure, cells):
    return Presentation({}, figures={"score": procedure.score})
