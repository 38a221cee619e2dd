"""The documented arguments and results of a cohort and of the studies of steps."""

import json

import pytest

from replaycert import (
    P3C,
    Cohort,
    Criteria,
    Runtime,
    explain,
    load_action,
    report_cohort,
    verify_log,
)
from tests import wired
from tests.cells import EASY, GIVEN


@pytest.fixture
def places(tmp_path):
    return {"store": tmp_path / "own", "key_file": tmp_path / "own.key"}


def test_a_cohort_is_sealed_run_and_reported(model, runtime, places, tmp_path):
    out, progress, action = tmp_path / "out", [], runtime.certify(EASY).action
    cohort = Cohort(
        [EASY, GIVEN.to_dict(), {"prompt": "no target"}],
        out,
        model=model,
        criteria=Criteria(energy_p99=1),
        first_proposal=action,
        seed=1,
        skip_unusable=True,
        **places,
    )
    assert [cell.target for cell in cohort.cells.cells] == ["green", "grey"]
    assert cohort.seal().missing == 2
    summary = cohort.run(device="cpu", on_progress=lambda *counts: progress.append(counts))
    assert progress[-1] == (2, 2)
    assert (summary.status, summary.skipped, summary.tiers["0"]) == ("pass", 1, 2)
    assert summary.energy_p99 == pytest.approx(action.energy)
    assert json.loads((out / "summary.json").read_text()) == summary.to_dict()
    first_row = json.loads((out / "cells.jsonl").read_text().splitlines()[0])
    assert load_action(out / first_row["action"]) == action
    (out / "report.html").unlink()
    assert report_cohort(out, store=places["store"]) == summary
    assert (out / "report.html").is_file()
    assert places["key_file"].is_file()
    [study] = verify_log(places["store"]).studies
    assert (study.study_id, study.skipped, study.status) == (summary.study_id, 1, "pass")


@pytest.mark.usefixtures("one_arbitrary_target")
def test_a_report_is_what_its_folder_holds(model, places, tmp_path):
    with Runtime(model, **places) as runtime:
        run_id = runtime.certify(EASY).run_id
    out, labels = tmp_path / "out", []
    report = explain(
        run_id,
        out,
        controls=1,
        device="cpu",
        on_progress=lambda *at: labels.append(at[2]),
        **places,
    )
    assert "Arbitrary targets" in labels
    assert report.page == out / "report.html"
    assert report.study_id in report.page.read_text("utf-8")
    assert json.loads((out / "summary.json").read_text()) == report.to_dict()
    assert report.to_dict().keys() >= report.figures.keys()


def test_p3c_is_sealed_where_it_is_told(wired_model, places, tmp_path):
    (tmp_path / "plan.toml").write_text(wired.p3c_plan(wired_model))
    report = P3C(tmp_path / "plan.toml", tmp_path / "out", device="cpu", **places).seal()
    assert (report.status, report.page.parent) == ("unfinished", tmp_path / "out")
    assert [study.study_id for study in verify_log(places["store"]).studies] == [report.study_id]
    assert places["key_file"].is_file()
