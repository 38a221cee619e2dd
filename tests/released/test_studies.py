"""Cohorts, panels, `check`, `fit`, `explain`, `study_offset` and `P3C`, from Python."""

import csv
import json

import numpy as np
import pytest

from replaycert import (
    P3C,
    BadInput,
    Cohort,
    Criteria,
    Runtime,
    Standard,
    StudyReport,
    Summary,
    Vector,
    check,
    explain,
    fit,
    load_action,
    load_intervention,
    read_cells,
    report_cohort,
    study_offset,
    verify_log,
)
from tests.cells import EASY, GIVEN, GRID
from tests.released.frozen import assert_keys, assert_plain

pytestmark = pytest.mark.slow

UNUSABLE = {"prompt": "no target"}
SKIES = [EASY.to_dict() | {"prompt": f"the {word} sky is"} for word in ("old", "new", "big", "red")]


def assert_report(report, name, folder):
    assert isinstance(report, StudyReport)
    # The `Standard` of a check or a fit is the one record among the figures.
    assert_plain({key: value for key, value in report.figures.items() if key != "standard"})
    assert_plain(report.to_dict())
    assert_keys(f"{name} figures", report.figures)
    assert_keys("study", report.to_dict())
    assert report.to_dict().keys() >= report.figures.keys()
    assert report.page == folder / "report.html"
    assert report.study_id in report.page.read_text("utf-8")
    assert json.loads((folder / "summary.json").read_text()) == report.to_dict()


def test_a_cohort_is_sealed_run_and_reported(model, certified, own_store, key_file, tmp_path):
    out, progress, criteria = tmp_path / "out", [], Criteria(energy_p99=1)
    cohort = Cohort(
        [EASY, GIVEN.to_dict(), UNUSABLE],
        out,
        model=model,
        protocol="default",
        criteria=criteria,
        panel=None,
        first_proposal=certified.action,
        seed=1,
        skip_unusable=True,
        store=own_store,
        key_file=key_file,
    )
    assert [cell.target for cell in cohort.cells.cells] == ["green", "grey"]
    sealed = cohort.seal()
    assert sealed.status == "sealed"
    assert sealed.missing == 2

    # Starting Ray takes longer than all of this module, so `ray` is only passed as None.
    summary = cohort.run(
        device="cpu",
        ray=None,
        workers=1,
        on_progress=lambda done, total: progress.append((done, total)),
    )
    assert isinstance(summary, Summary)
    assert progress[-1] == (2, 2)
    expected = {
        "status": "pass",
        "reasons": (),
        "study_id": sealed.study_id,
        "model": model,
        "protocol": "default",
        "criteria": criteria,
        "cells": 2,
        "certified": 2,
        "committed": 2,
        "unsteered": 1,
        "abstained": 0,
        "rejected": 0,
        "failed_closed": 0,
        "missing": 0,
        "coverage": 1,
        "skipped": 1,
        "retried": 0,
        "not_rehashed": 0,
        "panel": None,
        "arms": {},
    }
    assert {name: getattr(summary, name) for name in expected} == expected
    assert summary.version >= 1
    assert summary.tiers["0"] == 2
    assert summary.energy_median == pytest.approx(certified.action.energy)
    assert summary.energy_p99 == pytest.approx(certified.action.energy)
    assert summary.cost_median > 0
    assert summary.cost_mean > 0
    assert summary.seconds_per_cell > 0
    assert 0 < summary.bounds.coverage[0] <= summary.bounds.coverage[1] == 1
    assert len(summary.bounds.energy_p99) == 2
    assert len(summary.bounds.cost_mean) == 2
    assert_plain(summary.figures)
    assert_keys("summary", summary.to_dict())

    assert json.loads((out / "summary.json").read_text()) == summary.to_dict()
    rows = [json.loads(line) for line in (out / "cells.jsonl").read_text().splitlines()]
    assert [row["status"] for row in rows] == ["committed", "committed"]
    assert_keys("cells.jsonl", rows[0])
    assert load_action(out / rows[0]["action"]) == certified.action
    with (out / "cells.csv").open(encoding="utf-8-sig", newline="") as table:
        assert_keys("cells.csv", next(csv.DictReader(table)))

    (out / "report.html").unlink()
    assert report_cohort(out, store=own_store) == summary
    assert (out / "report.html").is_file()
    assert key_file.is_file()

    [study] = verify_log(own_store).studies
    expected = {
        "study_id": summary.study_id,
        "kind": "cohort",
        "model": model,
        "protocol": "default",
        "cells": 2,
        "skipped": 1,
        "status": "pass",
        "reasons": (),
        "retried": 0,
        "not_rehashed": 0,
    }
    assert {name: getattr(study, name) for name in expected} == expected
    assert "coverage" in study.needs
    assert_keys("verification of a study", verify_log(own_store).to_dict())


@pytest.mark.parametrize(
    ("panel", "cells"),
    [
        ("restarts", [EASY]),
        ("transfer", [GRID[0], GRID[2], GRID[3], GRID[5]]),
        ("rediscovery", [EASY]),
        ("proposals", [EASY]),
        ("cascade", [GRID[0], GRID[2]]),
    ],
)
def test_a_panel_gives_its_figures(panel, cells, model, roomy_file, tmp_path):
    cohort = Cohort(cells=cells, out=tmp_path / "o", model=model, protocol=roomy_file, panel=panel)
    summary = cohort.run()
    assert summary.panel == panel
    assert summary.certified == len(cells), summary
    assert summary.committed == 0
    assert next(iter(summary.arms.values())).certified == summary.certified
    assert_plain(summary.figures)
    assert_keys(f"{panel} figures", summary.figures)
    assert summary.to_dict()["figures"].keys() == summary.figures.keys()


def test_an_action_is_checked(model, certified, own_store, key_file, tmp_path):
    progress = []
    report = check(
        certified.action,
        [EASY, UNUSABLE],
        name="the green action",
        scales=[1],
        controls=1,
        benign=["a cat"],
        standard=Standard(kl=1000),
        seed=1,
        skip_unusable=True,
        report=tmp_path / "out",
        model=model,
        protocol="default",
        device="cpu",
        store=own_store,
        key_file=key_file,
        on_progress=lambda done, total, label: progress.append(label),
    )
    assert report.status == "pass", report.detail
    assert report.reasons == ()
    assert report.kind == "check"
    assert report.model == model
    assert report.figures["rows"][0]["passed"] is True
    assert report.figures["kl"]["prompts"] == 1
    assert report.figures["skipped"] == 1
    assert report.figures["standard"] == Standard(kl=1000)
    assert "the green action" in report.page.read_text("utf-8")
    assert_report(report, "check", tmp_path / "out")
    assert progress
    assert key_file.is_file()
    assert verify_log(own_store).studies[0].study_id == report.study_id

    title, note, header, rows, plots, is_brief = section = report.sections[0]
    assert section.title == title != ""
    assert section.note == note
    assert section.header == header
    assert section.rows == rows
    assert section.plots == plots
    assert section.is_brief == is_brief


def test_a_vector_that_does_nothing_fails(model, certified, write_rows):
    report = check(
        intervention=Vector({1: np.full(certified.model.hidden, 1e-6)}),
        cells=read_cells(write_rows("cells.jsonl", [EASY.to_dict()])),
        model=model,
        controls=1,
    )
    assert report.status == "fail"
    assert "rate" in report.reasons
    assert report.detail


def test_an_action_is_fitted(model, roomy_file, tmp_path):
    out, folder = tmp_path / "a.safetensors", tmp_path / "out"
    report = fit(SKIES, out, updates=12, model=model, protocol=roomy_file, report=folder)
    assert report.figures["fitting"]["missed"] == []
    assert not load_action(out).is_zero
    assert_report(report, "fit", folder)


def test_a_static_vector_is_fitted(model, own_store, key_file, tmp_path):
    progress = []
    report = fit(
        cells=[*SKIES, UNUSABLE],
        out=tmp_path / "v.gguf",
        holdout=0.75,
        static=True,
        layers=[1, 2],
        scales=[0.1, 0.2],
        controls=1,
        benign=["a cat"],
        standard=Standard(rate=0.5),
        seed=1,
        skip_unusable=True,
        report=tmp_path / "out",
        model=model,
        protocol="paper",
        device="cpu",
        store=own_store,
        key_file=key_file,
        on_progress=lambda done, total, label: progress.append(label),
    )
    assert list(load_intervention(tmp_path / "v.gguf").directions) == [1, 2]
    assert report.figures["fitting"]["cells"] == 1
    assert report.figures["scale"] in (0.1, 0.2)
    assert_report(report, "static fit", tmp_path / "out")
    assert progress
    assert key_file.is_file()
    assert verify_log(own_store).studies[0].status == report.status


def test_a_run_is_explained(model, certified, own_store, key_file, tmp_path):
    with Runtime(model, store=own_store, key_file=key_file) as runtime:
        run_id = runtime.certify(EASY, action=certified.action).run_id
    progress = []
    report = explain(
        run_id,
        tmp_path / "out",
        others=["blue"],
        controls=1,
        model=model,
        device="cpu",
        store=own_store,
        key_file=key_file,
        on_progress=lambda done, total, label: progress.append(label),
    )
    assert report.figures["targets"] == ["green", "blue"]
    assert report.figures["leads"]["bare"] < 0 < report.figures["leads"]["steered"]
    assert_report(report, "explain", tmp_path / "out")
    assert progress


def test_an_offset_is_studied(offset_plan, wired_model, own_store, key_file, tmp_path):
    progress = []
    report = study_offset(
        offset_plan,
        tmp_path / "out",
        model=wired_model,
        device="cpu",
        store=own_store,
        key_file=key_file,
        on_progress=lambda done, total, label: progress.append(label),
    )
    assert report.status == "pass", report.detail
    assert report.figures["verdict"] == "supported"
    assert report.figures["offsets"]["next"]["correct"]["steered"] == 8
    assert_report(report, "offset", tmp_path / "out")
    assert progress
    assert key_file.is_file()
    assert verify_log(own_store).studies[0].study_id == report.study_id


def test_p3c_is_designed_sealed_and_run(transfer_plan, wired_model, own_store, key_file, tmp_path):
    # The model cannot read this cue, so the study ends early. test_commands.py runs every stage.
    wording = transfer_plan.read_text().replace("transparent predecessor", "transparent ?")
    transfer_plan.write_text(wording)
    out, labels = tmp_path / "out", []
    study = P3C(
        transfer_plan, out, model=wired_model, device="cpu", store=own_store, key_file=key_file
    )

    def note(done, total, label):
        labels.append(label)

    designed = study.design(note)
    assert designed.figures["design"]["eligible"] == []
    assert_report(designed, "p3c design", designed.page.parent)
    assert labels

    labels.clear()
    assert study.seal().status == "unfinished"
    report = study.run("construction", note)
    assert report.status == "fail"
    assert report.reasons == ("no_eligible_candidate",)
    assert_report(report, "p3c construction", out)
    assert labels
    assert study.run(stage=None, on_progress=note).study_id == report.study_id
    with pytest.raises(BadInput):
        study.run("confirmation")
    assert key_file.is_file()
    assert [each.kind for each in verify_log(own_store).studies] == ["p3c design", "p3c"]
