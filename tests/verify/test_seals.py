"""A study's own entries, as a dishonest key holder would write them."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from replaycert import EvidenceError, verify_log
from replaycert.audit.store import Store
from replaycert.audit.tiles import blob_path
from replaycert.certs.entries import Attempt, Conclusion, Observation, Seal, Start
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.study import INPUTS, STUDY_EVENT, Inputs, Step, WorkPeriod
from replaycert.protocols.cohort.plan import Arm, CohortPlan
from replaycert.protocols.frame.sealed_study import SealedStudy, write_plan
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import digest
from tests.records import SUBJECT, TERMS
from tests.verify.forging import RUN, forge

ID, OTHER = "5" * 32, "6" * 32
PLAN = CohortPlan(model="model", cells=1, arms=(Arm("cohort", DEFAULT),))
SITTING = WorkPeriod(0, 0.0, ())
STEP = Step(b"", b"", TERMS.model, TERMS.environment, ())


def part(*cells, salt=0):
    return INPUTS.write(Inputs(bytes([salt]) * 32, cells), LATEST)


def seal(*parts, plan=PLAN, study=ID, step=0, **misstated):
    def make(batch):
        inputs = tuple(batch.keep("inputs", each) for each in parts or [part(SUBJECT.cell)])
        name = batch.keep_salted("plan", write_plan(plan))
        heading = replace(plan.heading, **misstated)
        return Seal(study_id=study, step=step, time=0, plan=name, inputs=inputs, heading=heading)

    return make


def observe(observed=SITTING, step=1):
    return lambda batch: Observation(
        study_id=ID,
        step=step,
        time=0,
        record=batch.keep_salted("observation", STUDY_EVENT.write(observed, LATEST)),
    )


def attempt(batch):
    batch.keep("subject", SUBJECT.blob)
    return Start(**RUN, step=0, terms=TERMS, attempt=Attempt(ID, 0, 0))


def passed(_):
    return Conclusion(study_id=ID, step=1, time=0, status="pass", reasons=())


def refuses(folder, cause, *entries, **demands):
    with pytest.raises(EvidenceError, match=cause):
        verify_log(folder, key=forge(folder, *entries), **demands)


@pytest.fixture
def offset(tmp_path):
    """The plan and cells of a study that has steps."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/store", tmp_path / "v1")
    [found] = [each for each in verify_log(folder).studies if each.kind == "offset"]
    with closing(Store(folder)) as store:
        study = SealedStudy(store, found.study_id)
        return replace(study.plan, version=LATEST), list(study.cells)


@pytest.mark.parametrize(
    ("cause", "entries"),
    [
        ("sealed twice", [seal(), seal(part(SUBJECT.cell, salt=1))]),
        ("sealed twice", [seal(step=1)]),
        ("sealed before", [seal(), seal(study=OTHER)]),
        ("more cells", [seal(part(SUBJECT.cell, SUBJECT.cell))]),
        ("skips or repeats", [seal(), observe(step=2)]),
        ("skips or repeats", [seal(), observe(), observe()]),
        ("no steps", [seal(), observe(STEP)]),
        ("misdescribes its plan", [seal(cells=2)]),
        ("misdescribes its plan", [seal(kind="check")]),
        ("misdescribes its plan", [seal(model="another")]),
    ],
)
def test_a_forged_entry_is_caught(cause, entries, tmp_path):
    refuses(tmp_path, cause, *entries)


def test_a_study_that_has_run_nothing_is_still_held_to_the_protocol_given(tmp_path):
    refuses(tmp_path, "is not the one given", seal(), protocol="paper")


def test_a_study_of_steps_keeps_to_its_cells_and_its_steps(offset, tmp_path):
    plan, cells = offset
    honest = seal(part(*cells), plan=plan)
    refuses(tmp_path / "a", "not as its plan says", seal(part(*cells[:1] * len(cells)), plan=plan))
    refuses(tmp_path / "b", "has steps, and no runs", honest, attempt)
    refuses(tmp_path / "c", "evidence gives unfinished", honest, passed)


def test_a_study_with_some_of_its_cells_missing_is_damaged(offset, cli, tmp_path):
    plan, (first, *rest) = offset
    key = forge(folder := tmp_path / "log", seal(part(first), part(*rest), plan=plan))
    (folder / blob_path(digest("inputs", part(*rest)))).unlink()
    with pytest.raises(EvidenceError, match=r"the inputs \w+ is missing"):
        verify_log(folder, key=key, allow_redacted=True)
    listed = cli("log", "list", "--store", folder, "--key", key, "--json")
    assert (listed.code, [each["id"] for each in listed.json["unverified"]]) == (4, [ID])
