import json
import time

import pytest

from replaycert import BadInput, Cohort, Criteria, load_action, verify_log
from tests.cells import EASY, GRID, HASTY, UNREACHABLE


@pytest.fixture
def panel(model, tmp_path, store):
    def run(name, cells, protocol="paper"):
        summary = Cohort(cells, tmp_path, model=model, protocol=protocol, panel=name).run()
        found = verify_log(store)
        assert found.studies[0].status == summary.status == "measured"
        assert found.studies[0].kind == name
        assert "committed" not in found.runs
        return summary.figures

    return run


def test_restarts_end_apart(panel):
    figures = panel("restarts", [EASY])
    assert (figures["certified"], figures["pairs"], figures["distinct_pairs"]) == (8, 28, 28)
    assert 0 < figures["relative_distance"]["min"] < figures["relative_distance"]["max"] < 2
    assert figures["cosine"]["max"] < 1


@pytest.mark.slow
@pytest.mark.plots
def test_transfer_counts_what_replays_at_the_other_prompt(panel, tmp_path, runtime):
    figures = panel("transfer", GRID)
    matrix, survivors = [[0, 0], [0, 0]], 0
    for file in sorted((tmp_path / "actions").glob("00000[0-5].*")):
        source, utility = divmod(int(file.stem), 3)
        for prompt in (0, 1):
            outcome = runtime.certify(
                GRID[3 * prompt + utility], action=load_action(file), protocol="paper"
            )
            matrix[source][prompt] += outcome.status == "certified"
            survivors += prompt != source and not outcome.certificate.misses("top1")
    assert (figures["matrix"], figures["surviving"]["top1"]) == (matrix, survivors)
    assert figures["native"]["certified"] > figures["transferred"]["certified"]


@pytest.mark.slow
def test_a_cell_with_no_reference_stays_in_the_count(panel, tmp_path):
    figures = panel("rediscovery", [EASY, UNREACHABLE], HASTY)
    assert figures["reference"] == {"certified": 1, "of": 2}
    assert figures["replayed"] == {"certified": 1, "of": 1}
    assert figures["times_rediscovered"]["3"] == 1
    easy, unreachable = map(json.loads, (tmp_path / "cells.jsonl").read_text().splitlines()[:2])
    assert (easy["cost"] > 2 * 97, unreachable["cost"] > 2 * 388) == (True, True)  # a full solve


@pytest.mark.slow
def test_each_proposal_is_counted_under_one_gate(panel):
    figures = panel("proposals", [EASY, UNREACHABLE], HASTY)
    assert (figures["admitted"], figures["first_failed_gate"]["top1"]) == (1, 3)
    assert figures["proposals"] == 1 + sum(figures["first_failed_gate"].values())


@pytest.mark.slow
@pytest.mark.plots
def test_the_cascade_is_cheaper_than_the_full_solver(panel, tmp_path):
    began = time.time()
    figures = panel("cascade", GRID[:2])
    summary = json.loads((tmp_path / "summary.json").read_text())
    seconds = summary["seconds_by_arm"]
    assert 0 < summary["seconds_per_cell"] == seconds["cascade"] < seconds["full"]
    assert 2 * sum(seconds.values()) < time.time() - began
    assert list(figures["cost_against_full"]) == ["m=1", "m=2"]  # no cell is counted twice
    assert figures["coverage"]["cascade"] == figures["coverage"]["full"] == 2
    assert figures["cost_against_full"]["m=2"] < figures["cost_against_full"]["m=1"] < 1


@pytest.mark.parametrize(
    ("name", "cells"),
    [("transfer", GRID[:3]), ("transfer", GRID[:5]), ("cascade", GRID + GRID[:1])],
)
def test_a_panel_is_refused_without_its_grid(name, cells, tmp_path):
    with pytest.raises(BadInput, match="needs a grid"):
        Cohort(cells, tmp_path, panel=name)


def test_a_panel_exits_with_0_and_claims_no_pass(cli, model, tmp_path, store):
    cells, out = tmp_path / "cells.json", tmp_path / "out"
    cells.write_text(json.dumps([EASY.to_dict()]))
    done = cli("cohort", "panel", "proposals", cells, "--model", model, "--out", out)
    assert (done.code, done.out.split()[0]) == (0, "measured")
    study_id = json.loads((out / "study.json").read_text())["study_id"]
    shown = [cli("verify", store).out, cli("log", "show", study_id).out]
    for text in (*shown, (out / "report.html").read_text()):
        assert "It measures, and tests nothing" in text
        assert "Pass needs" not in text + done.out


def test_a_panel_that_is_given_criteria_is_held_to_them(model, tmp_path):
    criteria = Criteria(cost_median=0.5)
    summary = Cohort([EASY], tmp_path, model=model, panel="proposals", criteria=criteria).run()
    assert (summary.status, summary.reasons) == ("fail", ("cost_median",))
