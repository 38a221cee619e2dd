"""What every study's results have."""

import csv
import html
import json

import numpy as np
import pytest

from replaycert import Cohort, Criteria, Vector, check, explain, load_protocol
from replaycert.protocols.check.report import _share
from replaycert.protocols.frame.session import Session
from replaycert.report.tables import write_tables
from tests.cells import EASY, GIVEN, HASTY, UNREACHABLE

LAX = load_protocol("default").extend(name="strict", limits={"energy": 1000})
VECTOR = Vector({1: np.full(256, 0.01)})


@pytest.mark.plots
def test_a_cohorts_rows_say_what_the_model_would_have_answered_and_what_missed(runtime, tmp_path):
    summary = Cohort([EASY, GIVEN, UNREACHABLE], tmp_path, model=runtime, protocol=HASTY).run()
    rows = list(map(json.loads, (tmp_path / "cells.jsonl").read_text().splitlines()))
    assert {(row["model"], row["protocol"]) for row in rows} == {(summary.model, "hasty")}
    assert [row["unsteered_answer"] for row in rows] == ["grey"] * 3
    assert rows[0]["unsteered_margin"] == -rows[1]["unsteered_margin"] < 0
    assert rows[1]["missed"] == []
    assert "emits" in rows[2]["missed"]
    assert len(list((tmp_path / "plots").glob("*.svg"))) == 4
    assert "3 cells" in html.unescape(summary._repr_html_())


def test_three_cells_of_three_do_not_show_that_all_would_pass(runtime, tmp_path):
    summary = Cohort(
        [GIVEN] * 3, tmp_path, model=runtime, criteria=Criteria(coverage_lower=0.9)
    ).run()
    assert summary.bounds.coverage == pytest.approx((0.025 ** (1 / 3), 1))
    assert summary.reasons == ("coverage_lower",)
    assert "29.2% to 100.0%" in (tmp_path / "report.html").read_text()


def test_loosened_limits_stand_beside_a_verdict(runtime, tmp_path):
    plain, lax = (
        Cohort([GIVEN], tmp_path / each.name, model=runtime, protocol=each).run()
        for each in (HASTY, LAX)
    )
    assert (plain.caveats, lax.status) == ((), "pass")
    page = (tmp_path / "strict/report.html").read_text()
    assert "Pass, with caveats" in page
    assert "limits.energy is 1000, not 0.021" in page


def test_so_do_weights_that_were_not_rehashed(runtime, monkeypatch):
    log = Session.log
    monkeypatch.setattr(  # as if the process had been killed after its last step
        Session,
        "log",
        lambda self, event, *guard: hasattr(event, "ask") and log(self, event, *guard),
    )
    report = check(VECTOR, [EASY], model=runtime, controls=1)
    assert report.to_dict()["caveats"] == [
        "The weights were not rehashed after 9 run(s) or step(s)"
    ]
    assert "not rehashed" in report.page.read_text()


@pytest.mark.usefixtures("one_arbitrary_target")
def test_a_page_names_its_prompt_and_shows_in_a_notebook(runtime):
    report = explain(runtime.run(EASY).run_id, others=["blue"], controls=1, model=runtime)
    page = report.page.read_text()
    assert EASY.prompt in page
    assert html.escape(page) in report._repr_html_()


def test_a_count_is_written_in_full():
    assert _share(12340, 20000) == "12,340 of 20,000 (62%)"
    assert _share(4 / 3, 4) == "1.3 of 4 (33%)"


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_field_is_a_formula_whatever_parts_them(delimiter, tmp_path):
    texts = ["=1+1", " -1", "x;=1+1;", "x\t@a", 'x;"=1', "a\u2028b\x85c"]
    write_tables(tmp_path, ({"=name": text, "number": -1.5} for text in texts))
    with (tmp_path / "cells.csv").open(encoding="utf-8-sig", newline="") as table:
        fields = [field for row in csv.reader(table, delimiter=delimiter) for field in row]
    assert {field for field in fields if field.lstrip().startswith(tuple("=+-@"))} <= {"-1.5"}
    lines = (tmp_path / "cells.jsonl").read_text("utf-8").splitlines()
    assert [json.loads(line)["=name"] for line in lines] == texts
