"""A few replies under a study's vector, for its report. No log holds them."""

from contextlib import suppress
from typing import cast

import msgspec

from replaycert.abi.vector import Vector
from replaycert.audit.private_file import write_private
from replaycert.protocols.check.figures import SampleReply
from replaycert.protocols.check.judge import CheckProcedure
from replaycert.protocols.check.plan import CheckPlan
from replaycert.protocols.frame.measurer import date_of
from replaycert.protocols.frame.study_model import OpenStudy
from replaycert.runtime.generation import TextRequest, generate_texts

SAMPLES_FILE = "replies.json"
SAMPLE_TOKENS = 32
SAMPLES_OF_EACH = 2
"""Of the study's own cells, and of the benign prompts."""


def sample_replies(opened: OpenStudy[CheckPlan]) -> list[SampleReply]:
    """A few, with and without the study's vector. The folder keeps them for a repeated command."""
    session, study = opened.session, opened.session.study
    judge, plan = opened.step_judge, study.plan
    procedure = cast(CheckProcedure, judge.procedure)
    if judge.verdict.status == "invalid" or not isinstance(procedure.intervention, Vector):
        return []
    path = session.out / SAMPLES_FILE
    with suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=list[SampleReply])

    cells, engine = list(study.cells), opened.load()
    by_target = {cells[n].stripped_target: n for n in plan.judged_cells or plan.fitting_cells}
    shown = [*list(by_target.values())[:SAMPLES_OF_EACH], *plan.benign_cells[:SAMPLES_OF_EACH]]
    scale = procedure.figures.scale if procedure.figures else plan.scales[0]
    date, asked = date_of(study.sealed_at), [cells[n] for n in shown]
    subjects = (opened.source.tokens.subject(each, bytes(32), date, plan.version) for each in asked)
    requests = [TextRequest(subject.prompt_ids, SAMPLE_TOKENS) for subject in subjects]
    unsteered, steered = (
        list(generate_texts(engine, plan.protocol, requests, vector))
        for vector in (None, procedure.intervention.scaled(scale))
    )
    samples = list(map(SampleReply, (cell.prompt_text for cell in asked), unsteered, steered))
    with suppress(OSError):  # the report is written next, and says so if the folder is at fault
        write_private(path, msgspec.json.encode(samples))
    return samples
