import csv
import json
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import (
    Action,
    BadInput,
    Cell,
    EvidenceError,
    Rule,
    load_protocol,
    study_flip,
    verify_log,
)
from replaycert.audit.store import Store
from replaycert.protocols.flip.measure import FlipMeasure
from replaycert.protocols.flip.wire import Flip
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.methods.least_energy import Goal
from replaycert.protocols.methods.norms import with_norms
from replaycert.wire.codec import LATEST
from tests import tiny
from tests.cells import EASY, log_size

CELLS = [replace(EASY, prompt=f"the {word} sky is") for word in tiny.WORDS[:10]]
CEILING = with_norms(load_protocol("paper"), 10)


def rows_of(report):
    return [
        json.loads(line) for line in report.page.with_name("cells.jsonl").read_text().splitlines()
    ]


def energies(report):
    return np.array([row["energy"] for row in rows_of(report)], dtype=float)


def test_the_energy_is_the_least_in_fp32_and_its_witness_certifies(runtime, store):
    report = study_flip(CELLS[:3], model=runtime, scan=0)
    with closing(Store(store)) as opened:
        step = SealedStudy(opened, report.study_id).events()[0]
    searches = Flip((0, 1, 3)).read(step.found, LATEST)
    for cell, row, search in zip(CELLS, rows_of(report), searches, strict=False):
        flipped = replace(cell, target=row["flipped_to"], candidates=cell.answers)
        least, witness = (Action.from_blob(search[end].action) for end in (0, -1))

        def judged(action, flipped=flipped):
            return runtime.certify(flipped, action=action, protocol=CEILING)

        found = judged(least).certificate.fp32
        assert (
            row["unsteered_answer"] == cell.answers[np.argmax(found.unsteered)] != row["flipped_to"]
        )
        assert row["right"] == (row["unsteered_answer"] == cell.target)
        assert (row["energy"], row["certified_energy"]) == (least.energy, witness.energy)
        assert False not in found.gates.values()
        assert False in judged(Action(0.97 * least.values)).certificate.fp32.gates.values()
        assert judged(witness).status == "certified"
        shrunk = runtime.certify(flipped, protocol=CEILING.for_least_energy())
        assert row["energy"] < shrunk.action.energy


def test_a_margin_is_the_targets_and_the_lead_of_the_preferred_answer_is_the_gap(runtime):
    report = study_flip([EASY], model=runtime, scan=0)
    [row] = rows_of(report)
    target, *rivals = scores = runtime.certify(EASY).certificate.fp32.unsteered
    second, best = sorted(scores)[-2:]
    assert row["unsteered_margin"] == pytest.approx(target - max(rivals))
    assert row["unsteered_margin"] < 0 < row["gap"] == pytest.approx(best - second)
    assert "margin" not in row
    assert not [name for each in report.sections for name in each.header if "margin" in name]


def test_a_larger_budget_for_shrinking_never_certifies_a_larger_action(runtime):
    found = [
        runtime.certify(EASY, protocol=CEILING.for_least_energy().extend(shrink=updates))
        for updates in (16, 24, 48)
    ]
    least = [outcome.action.energy for outcome in found]
    assert least == sorted(least, reverse=True)


def test_seeds_start_elsewhere_and_agree_and_more_starts_never_find_more(runtime):
    first, other, longer = (
        energies(study_flip(CELLS[:4], model=runtime, scan=0, **changes))
        for changes in ({}, {"seed": 1}, {"starts": 3})
    )
    assert (first != other).all()
    assert other == pytest.approx(first, rel=0.05)
    assert (longer <= first).all()
    assert (longer < first).any()


@pytest.mark.plots
def test_an_answer_that_needs_more_than_the_limits_is_measured_and_past_the_ceiling_censored(
    runtime,
):
    [needed] = energies(study_flip([EASY], model=runtime, scan=0))

    def under(share):
        limits = {"prompt_energy": float(share * needed)}
        protocol = load_protocol("paper").extend(limits=limits)
        return study_flip([EASY], model=runtime, protocol=protocol)

    assert energies(under(1 / 20)) == pytest.approx([needed], rel=0.05)
    report = under(1 / 200)
    [row] = rows_of(report)
    assert (row["energy"], row["certified_energy"], row["flipped_to"]) == (None, None, None)
    assert row["censored"]
    assert "margin" in row["missed"]
    assert (report.status, report.detail) == ("measured", "0 of 1 answers flipped")
    assert (report.figures["energy_median"], report.figures["scan"]) == (None, [])


@pytest.mark.plots
def test_the_command_scans_compares_and_leaves_a_log_that_verifies(
    cli, model, model_of, store, tmp_path
):
    file = tmp_path / "questions.jsonl"
    file.write_text("\n".join(json.dumps(cell.to_dict()) for cell in CELLS))
    first = cli(
        "study", "flip", file, "--model", model, "--out", tmp_path / "a", "--scan", 2, "--json"
    )
    assert (first.code, first.json["status"]) == (0, "measured")
    assert [each["layer"] for each in first.json["scan"]] == [0, 1, 2, 3]
    ours = [
        json.loads(line)["energy"] for line in (tmp_path / "a/cells.jsonl").read_text().splitlines()
    ]
    for port in first.json["scan"][1:]:  # one of three ports can do no better than all of them
        assert (np.array(port["energies"]) > [ours[0], ours[5]]).all()

    command = (
        "study",
        "flip",
        file,
        "--model",
        model_of(seed=1),
        "--out",
        tmp_path / "b",
        "--scan",
        0,
    )
    assert cli(*command).code == 0
    entries = log_size(store)
    second = cli(*command, "--compare", tmp_path / "a", "--json").json
    assert log_size(store) == entries
    with (tmp_path / "b/cells.csv").open(encoding="utf-8-sig") as table:
        theirs = [float(row["energy"]) for row in csv.DictReader(table)]
    ratio = second["comparison"]["ratio"]
    assert ratio["geometric_mean"] == pytest.approx(np.exp(np.log(np.divide(theirs, ours)).mean()))
    assert ratio["interval"][0] < ratio["geometric_mean"] < ratio["interval"][1]

    page = (tmp_path / "b/report.html").read_text()
    assert all(text in page for text in ("questions.jsonl", "upper bound", f"Against {model}"))
    drawn = [ElementTree.parse(path).getroot().tag for path in (tmp_path / "b/plots").iterdir()]
    assert drawn == ["{http://www.w3.org/2000/svg}svg"] * 3
    assert [(each.kind, each.status) for each in verify_log(store).studies] == [
        ("flip", "measured")
    ] * 2


def test_an_interrupted_study_goes_on_from_its_last_step(runtime, tmp_path):
    def interrupt(done, total, label):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study_flip(CELLS, tmp_path / "a", model=runtime, scan=0, on_progress=interrupt)
    with pytest.raises(BadInput, match="is unfinished"):
        study_flip(CELLS, model=runtime, compare=tmp_path / "a")
    seen = []
    report = study_flip(
        CELLS, tmp_path / "a", model=runtime, scan=0, on_progress=lambda *p: seen.append(p)
    )
    assert seen == [(8, 10, "Flipping")]
    assert report.figures["flipped"] == 10
    with pytest.raises(BadInput, match="has none of these cells"):
        study_flip([EASY], model=runtime, compare=tmp_path / "a")


def test_a_rules_list_has_no_right_answer_and_pairs_borrow_their_rivals(runtime):
    listed = Cell(prompt="the sky is", rule=Rule(one_of=["red", "grey"]))
    [row] = rows_of(study_flip([listed], model=runtime, scan=0))
    assert (row["target"], row["right"], row["flipped_to"]) == (None, None, "red")

    pairs = [Cell(prompt=f"the {word} is", target=word) for word in ("cat", "dog", "fox")]
    report = study_flip(pairs, model=runtime, scan=0)
    assert [sorted(row["candidates"]) for row in rows_of(report)] == [["cat", "dog", "fox"]] * 3
    assert "the targets of other cells" in report.page.read_text()


@pytest.mark.parametrize(
    ("cells", "options", "cause"),
    [
        ([EASY, Cell(prompt="a", target="cat")], {}, "row 2: it has no rival"),
        ([Cell(prompt="a", rule=Rule(regex="a+"))], {}, "no `one_of`"),
        ([EASY], {"layers": [4]}, "blocks are 0 to 3"),
        ([EASY], {"starts": 0}, "starts"),
        ([EASY], {"compare": "nowhere"}, "not a study's folder"),
    ],
)
def test_what_cannot_be_flipped_is_refused_before_sealing(cells, options, cause, model, store):
    with pytest.raises(BadInput, match=cause):
        study_flip(cells, model=model, **options)
    assert not store.exists()


def test_a_flip_to_the_preferred_answer_is_not_logged(runtime, monkeypatch):
    monkeypatch.setattr(FlipMeasure, "_nearest_first", lambda _, goal: [goal])
    with pytest.raises(EvidenceError, match="the one that the model prefers"):
        study_flip([replace(EASY, target="grey", candidates=EASY.answers)], model=runtime)


def test_a_scan_that_writes_to_other_blocks_is_not_logged(runtime, monkeypatch):
    monkeypatch.setattr(Goal, "writable", property(lambda goal: np.ones(goal.state.abi.shape)))
    with pytest.raises(EvidenceError, match="writes to another block"):
        study_flip([EASY], model=runtime)
