from functools import partial
from typing import Annotated, Unpack

from replaycert import Cell
from replaycert.protocols.frame.conduct import conduct
from replaycert.protocols.frame.drafting import Draft
from replaycert.protocols.frame.keywords import StudyKeywords
from replaycert.protocols.frame.report import Presentation
from replaycert.protocols.frame.reporting import write_report
from replaycert.protocols.frame.study_model import StudyModel
from replaycert.terminal import options
from replaycert.terminal.declaration import Flags, Positional, declared

from .judge import SurprisePlan


@declared
def surprise(
    prompt: Annotated[str, Positional()],
    answer: Annotated[str, Positional()],
    model: Annotated[str, Flags(options.model)],
    **shared: Unpack[StudyKeywords],
):
    """Say whether an answer is likely."""

    def draft(model):
        plan = SurprisePlan(model=model.name, cells=1)
        return Draft(plan, [[Cell(prompt=prompt, target=answer)]], "one prompt")

    report = partial(write_report, present)
    return conduct(StudyModel.of(model, shared), None, shared, draft=draft, report=report)


def present(plan, procedure, cells):
    return Presentation({}, figures={"score": procedure.score})
