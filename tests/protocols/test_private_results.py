"""A study's results hold its prompts."""

import os

import pytest

from replaycert import BadInput, Cohort, explain, read_cells, report_cohort
from tests.cells import EASY


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.plots
@pytest.mark.usefixtures("one_arbitrary_target")
def test_every_result_is_for_its_owner_alone(runtime, tmp_path):
    out = tmp_path / "results"
    (out / "cohort").mkdir(parents=True)  # the user's own, and open to all
    (tmp_path / "cells.csv").write_text("question,answer,topic\nthe sky is,green,weather\n")
    Cohort(read_cells(tmp_path / "cells.csv"), out / "cohort", model=runtime).run()
    assert (out / "cohort/fields.jsonl").exists()
    explain(runtime.run(EASY).run_id, out / "explain", model=runtime, controls=1)
    made = [path for path in out.rglob("*") if path not in (out / "cohort", out / "cohort/.sealed")]
    made.remove(out / "explain/.sealed")  # these two are empty
    assert {".html", ".csv", ".jsonl", ".svg", ".safetensors", ".json"} <= {p.suffix for p in made}
    assert [path for path in made if path.stat().st_mode & 0o077] == []


def test_a_report_that_is_cut_off_leaves_the_last_one_whole(tmp_path, monkeypatch):
    def cut_off(row, _):
        if row.index:
            raise OSError(28, "No space left on device")
        return row

    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    out = tmp_path / "out"
    Cohort([EASY, EASY.to_dict() | {"target": "blue"}], out, model="m").seal()
    before = contents()
    monkeypatch.setattr("replaycert.protocols.cohort.report.with_outcome", cut_off)
    with pytest.raises(BadInput, match="No space left"):
        report_cohort(out)
    assert contents() == before
