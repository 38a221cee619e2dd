"""Studies as a dishonest key holder would log them."""

import json

import pytest
from msgspec.structs import replace

from replaycert import Cell, EvidenceError, verify_log
from replaycert.audit.export import export
from replaycert.certs.entries import Attempt, Seal
from replaycert.certs.events import Logged
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.study import INPUTS, Inputs, Step, WorkPeriod
from replaycert.protocols.cohort.judge import KIND
from replaycert.protocols.cohort.plan import Arm, CohortPlan
from replaycert.protocols.frame.sealed_study import SealedStudy
from tests import records
from tests.records import ACTION, FINAL, SUBJECT, TERMS

ID = "5" * 32


def seal(ledger, cell=SUBJECT.cell, protocol=DEFAULT, cells=1, model="model"):
    plan = CohortPlan(model=model, cells=cells, arms=(Arm("cohort", protocol),))
    return SealedStudy.seal(ledger, ID, plan, [cell])


def seal_in_version_2(ledger):
    plan = CohortPlan(model="model", cells=1, arms=(Arm("cohort", DEFAULT),), version=2)
    with ledger.writing() as batch:
        inputs = batch.keep("inputs", INPUTS.write(Inputs(bytes(32), (SUBJECT.cell,)), 2))
        name = batch.keep("plan", KIND.codec.write(plan, 2))
        batch.entries.append(
            Seal(version=2, study_id=ID, step=0, time=0, plan=name, inputs=(inputs,))
        )


def attempt(ledger, number=0, item=0, ends="committed"):
    run = ledger.start(TERMS, SUBJECT, Attempt(ID, item, number))
    if ends == "committed":
        run.record([Logged(records.restored()), Logged(records.opened())])
        run.record([Logged(records.trial(), ACTION)])
        run.decide_and_commit("exhausted", FINAL)
    elif ends:
        run.decide(ends)
    return run


def conclude(ledger, **lie):
    study = SealedStudy(ledger.store, ID)
    study.conclude(ledger, study.judge().verdict._replace(**lie))


def observe(ledger, event):
    SealedStudy(ledger.store, ID).observe(ledger, event)


def test_an_honest_study_verifies_whole_redacted_and_one_run_at_a_time(ledger, store, tmp_path):
    seal(ledger)
    attempt(ledger, ends="interrupted")
    run = attempt(ledger, 1)
    conclude(ledger)
    key = str(ledger.store.verifier())
    export(ledger.store, tmp_path / "redacted", redact=True)
    export(ledger.store, tmp_path / "one", run.id)
    assert not any(b"prompt\xa1p" in f.read_bytes() for f in tmp_path.glob("redacted/blobs/*/*"))
    for folder in (store, tmp_path / "redacted"):
        [found] = verify_log(folder, key=key, allow_redacted=True).studies
        assert (found.status, found.needs is None) == ("pass", folder != store)  # only as signed
    [found] = verify_log(store).studies
    assert (found.retried, found.not_rehashed) == (1, 1)
    assert verify_log(tmp_path / "one", key=key).runs == {"committed": 1}


FORGERIES = {
    "not sealed": [attempt, seal],
    "not the sealed cell": [lambda log: seal(log, Cell(prompt="harder", target="a")), attempt],
    "not the sealed protocol": [lambda log: seal(log, protocol=replace(DEFAULT, seed=1)), attempt],
    "not the sealed model": [lambda log: seal(log, model="larger"), attempt],
    "changes its format version": [seal_in_version_2, attempt],
    "fewer cells": [lambda log: seal(log, cells=2)],
    "no item 1": [seal, lambda log: attempt(log, item=1)],
    "attempt is skipped": [seal, lambda log: attempt(log, 1)],
    "run again": [seal, lambda log: attempt(log, ends="deadline"), lambda log: attempt(log, 1)],
    "item 0 is run again": [seal, lambda log: attempt(log, ends=None), lambda log: attempt(log, 1)],
    "has concluded": [seal, attempt, conclude, lambda log: attempt(log, 1)],
    "no steps": [
        seal,
        lambda log: observe(log, Step(b"", b"", TERMS.model, TERMS.environment, ())),
    ],
    "evidence gives fail": [
        seal,
        lambda log: attempt(log, ends="deadline"),
        lambda log: conclude(log, status="pass", reasons=()),
    ],
    "evidence gives invalid": [
        seal,
        attempt,
        lambda log: observe(log, WorkPeriod(1, 0.0, ((b"a" * 32, b"b" * 32),))),
        lambda log: conclude(log, status="pass", reasons=()),
    ],
    "evidence gives sealed": [seal, lambda log: conclude(log, status="pass")],
}


@pytest.mark.parametrize("fault", FORGERIES)
def test_a_forged_study_is_caught(fault, ledger, store):
    for step in FORGERIES[fault]:
        step(ledger)
    with pytest.raises(EvidenceError, match=f"entry .*{fault}"):
        verify_log(store)


@pytest.mark.parametrize(
    ("check", "edit"),
    [
        ("root", "INSERT INTO entries SELECT 9, id, 9, data FROM entries WHERE position = 3"),
        ("index", "UPDATE entries SET id = 'other' WHERE position = 3"),
        ("index", "DELETE FROM attempts"),
        ("root", "UPDATE nodes SET hash = zeroblob(32) WHERE level = 1"),
    ],
)
def test_an_edit_beside_the_signed_entries_is_caught(check, edit, ledger, store):
    seal(ledger)
    attempt(ledger)
    ledger.store._db.execute(edit)
    with pytest.raises(EvidenceError, match=f"`{check}`"):
        verify_log(store)


def test_an_earlier_releases_unfinished_cohort_is_refused(ledger, store, cli, model, tmp_path):
    seal_in_version_2(ledger)
    pointer = {"study_id": ID, "store": str(store), "file": "cells", "skipped": []}
    (tmp_path / "study.json").write_text(json.dumps(pointer))
    (tmp_path / "in.json").write_text(json.dumps([SUBJECT.cell.to_dict()]))
    refused = cli("cohort", "run", tmp_path / "in.json", "--out", tmp_path, "--model", model)
    assert "of an earlier release, and cannot be continued" in refused.err
    assert refused.code == 2
