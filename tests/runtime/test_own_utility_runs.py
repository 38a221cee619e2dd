"""Runs and studies under a user's own Utility and finders."""

import html
import json
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import replaycert as rc
from replaycert import BadInput, Cohort, Condition, Runtime, verify_log
from replaycert.reading.assurance import CONDITIONS
from tests.cells import EASY, GIVEN, HASTY, PROMPT, gives_up
from tests.own_utilities import Band, InOrder, Likely, yielding
from tests.verify import second_verifier

EXAMPLE = Path(__file__).parents[2] / "examples/own_utility.py"
DEFAULT = rc.load_protocol("default")
BAND = DEFAULT.extend(name="band", utility=Band)
CELLS = [replace(EASY, prompt=f"the {word} sky is") for word in ("old", "red")]
ALWAYS = HASTY.extend(utility=yielding(Condition("always", 1)))


class EditedBand(Band):
    def conditions(self, observed):
        yield Condition("enough", 1.0, self.least)
        yield Condition("not too much", 1.0)


def test_the_example_runs_and_its_log_verifies_with_its_class(model, tmp_path, capsys, cli):
    example = runpy.run_path(str(EXAMPLE))
    example["main"](model, tmp_path)
    assert "cohort: " in capsys.readouterr().out
    found = cli("verify", tmp_path / "store", "--utility", f"{EXAMPLE}:NarrowWin", "--json").json
    assert found["runs"]["committed"] > 1
    assert found["utilities"][0]["checked"] == ["custom:enough", "custom:not too much"]
    assert found["protocols"][0]["protocol"]["tiers"][0]["finder"] == "custom:worst_first"


@pytest.mark.parametrize("base", ["default", "paper"])
@pytest.mark.parametrize("utility", [Band, Likely, InOrder])
def test_the_shipped_finders_solve_it(runtime, base, utility):
    outcome = runtime.run(EASY, protocol=rc.load_protocol(base).extend(utility=utility))
    assert (outcome.status, outcome.text, outcome.tier) == ("committed", "green", 1)
    for half in outcome.certificate.fp32, outcome.certificate.bf16:
        assert half.conditions
        assert all(half.gates[each.name] for each in half.conditions)
        assert half.gates["margin"] is (None if utility is Band else True)
        assert half.gates["emits"] is (True if utility is InOrder else None)
        if utility is Band:
            assert 0.5 <= half.scores[0] - max(half.scores[1:]) <= 1.5


def test_a_target_that_did_not_win_is_not_released(runtime, store, cli, tmp_path):
    outcome = runtime.run(EASY, protocol=ALWAYS)
    assert (outcome.status, outcome.reason, outcome.text) == ("committed", "unsteered", "")
    assert runtime.run(GIVEN, protocol=ALWAYS).text == "grey"
    assert runtime.run(replace(GIVEN, candidates=()), protocol=ALWAYS).text == ""
    with pytest.raises(BadInput, match="no `more`"):
        runtime.run(EASY, protocol=ALWAYS, more=2)
    assert "released only if it wins" in cli("log", "show", outcome.run_id).out
    assert cli("log", "export", tmp_path / "export").code == 0
    runs = second_verifier.verify(tmp_path / "export", cli("log", "key").out.strip())
    assert [run["text"] for run in runs.values()] == ["", "grey", ""]


def test_our_gates_and_its_own_each_reject_an_action(runtime):
    zero = rc.Action(np.zeros((3, 3, 256)))
    huge = rc.Action(np.ones((3, 3, 256)))
    assert runtime.run(GIVEN, action=huge, protocol=ALWAYS).reason == "limits"
    assert runtime.run(EASY, action=zero, protocol=BAND.extend(utility=Likely)).reason == "top1"
    outcome = runtime.run(EASY, action=zero, protocol=BAND)
    assert (outcome.status, outcome.reason, outcome.text) == ("rejected", "custom:enough", None)
    assert "does not hold (FP32 and BF16)" in outcome.detail


def test_broken_conditions_admit_nothing_and_leave_a_sound_log(runtime, store):
    outcome = runtime.run(GIVEN, protocol=HASTY.extend(utility=yielding(Condition("a", np.nan))))
    assert outcome.status == "abstained"
    assert "custom:a was not finite" in outcome.detail
    with pytest.raises(BadInput, match="1 to 32 conditions"):
        runtime.run(GIVEN, protocol=HASTY.extend(utility=yielding()))
    assert verify_log(store).runs == {"abstained": 1, "failed_closed": 1}


def test_a_rule_is_refused_since_it_has_no_scores(runtime):
    with pytest.raises(BadInput, match="takes no rule"):
        runtime.run(
            {"prompt": PROMPT, "rule": {"never": ["a"]}}, protocol=BAND.extend(utility=InOrder)
        )


def test_a_commit_needs_the_class_as_it_was(runtime, model, store, cli):
    first, second = (runtime.certify(EASY, protocol=BAND).run_id for _ in range(2))
    assert runtime.commit(first).status == "committed"
    refused = cli("commit", second)
    assert (refused.code, "extend(utility=" in refused.err) == (2, True)
    with Runtime(model, store=store, protocol=BAND.extend(utility=EditedBand)) as edited:
        with pytest.raises(BadInput, match="no longer gives the conditions"):
            edited.commit(second)
        with pytest.raises(BadInput, match="no log or file holds its code"):
            edited.run(EASY, protocol=BAND.extend(utility={"name": "custom:other"}))
    with Runtime(model, store=store, protocol=BAND) as later:
        assert later.commit(second).text == "green"


def test_verify_lists_the_conditions_unless_it_has_the_class(runtime, store, cli, tmp_path):
    run_id = runtime.run(EASY, protocol=BAND.extend(utility=Band(0.4))).run_id
    listed = "the conditions custom:enough, custom:not too much of the Utility custom:band"
    for given, is_listed in ([], True), ([Likely], True), ([Band], False), (Band(0.4), False):
        found = verify_log(store, utilities=given, replay=True)
        assert found.replayed == {"exact": 1}
        assert any(listed in each for each in found.not_checked) == is_listed
    assert verify_log(store, replay=True, stock=True).replayed == {"tolerant": 1}
    shown = " ".join(cli("verify", store).out.split())
    assert listed in shown
    assert "LAXER THAN STANDARD: the Utility custom:band" in shown
    assert "derived again" in cli("verify", store, "--utility", "tests.own_utilities:Band").out
    for wrong in Band(0.5), EditedBand, type("Other", (Likely,), {"name": "band"}):
        with pytest.raises(rc.EvidenceError, match="`conditions`"):
            verify_log(store, utilities=[wrong])
    with pytest.raises(BadInput, match="no `name` to find"):
        verify_log(store, utilities=[type("Named", (Band,), {"name": property(lambda _: "band")})])
    assert cli("verify", store, "--protocol", "default").code == 4
    for bad in "Band", "absent.py:Band", "tests.own_utilities:Absent", "tests.cells:PROMPT":
        assert cli("verify", store, "--utility", bad).code == 2

    assert cli("log", "export", tmp_path / "redacted", "--redact").code == 0
    redacted = verify_log(
        tmp_path / "redacted",
        key=cli("log", "key").out.strip(),
        allow_redacted=True,
        utilities=[Band],
    )
    assert redacted.utilities[0].not_checked == ("custom:enough", "custom:not too much")
    assert "custom:band" in cli("log", "show", run_id).out
    assert cli("log", "list").code == cli("log", "report", "--out", tmp_path / "a.html").code == 0
    assert cli("log", "receipt", run_id, "--out", tmp_path / "receipt").code == 0


def test_every_reader_lists_the_conditions_as_not_checked(runtime, cli, tmp_path):
    def listed(*command):
        return CONDITIONS in cli("log", *command, "--json").json["verified"]["not_checked"]

    shipped = runtime.certify(GIVEN).run_id
    assert not listed("list")
    own = runtime.certify(EASY, protocol=BAND)
    study = rc.check(own.action, [EASY], model=runtime, protocol=BAND, controls=1, benign=["a b"])
    assert not listed("show", shipped)
    assert [listed("show", own.run_id), listed("show", study.study_id), listed("list")] == [
        True
    ] * 3
    assert cli("log", "report", "--out", tmp_path / "a.html").code == 0
    assert CONDITIONS.split("(")[0] in html.unescape((tmp_path / "a.html").read_text())


def test_a_cohort_is_continued_only_with_the_class_as_it_was(model, tmp_path, store):
    out = tmp_path / "out"
    summary = Cohort(CELLS, out, model=model, protocol=BAND).run()
    assert summary.committed == 2
    assert "custom:band" in summary.caveats[0]
    assert rc.report_cohort(out).committed == 2
    for row in map(json.loads, (out / "cells.jsonl").read_text().splitlines()):
        assert 0.5 <= row["margin_fp32"] <= 1.5
        assert 0.5 <= row["margin_bf16"] <= 1.5
        assert pytest.approx(row["margin_fp32"]) in row["conditions"].values()
        assert "subject" not in row
    with pytest.raises(BadInput, match="no log or file holds its code"):
        Cohort(CELLS, out, model=model).run()
    with pytest.raises(BadInput, match=r"Restore its code, or give it a new `name`"):
        Cohort(CELLS, out, model=model, protocol=BAND.extend(utility=EditedBand)).run()


def test_a_finders_first_mistakes_are_named(runtime):
    def forgets_to_yield(probe, budget):
        yield probe.gradient(probe.read(np.zeros(probe.shape)).slacks)

    def only_reads(probe, budget):
        yield probe.read(np.zeros(probe.shape))

    with pytest.raises(AttributeError, match="`reading = yield probe"):
        runtime.run(EASY, finders=[forgets_to_yield])
    assert "No finder yielded" in runtime.run(EASY, finders=[only_reads]).detail
    missed = runtime.run(EASY, protocol="paper", finders=[gives_up]).detail
    assert "No finder yielded" not in missed
    assert "At its closest, margin was -" in missed
    with pytest.raises(BadInput, match="a list of one finder"):
        DEFAULT.with_finders(["stride"]).with_finders(["stride", "stride"])


def test_a_cohorts_finders_are_those_that_search(model, tmp_path, store):
    summary = Cohort(CELLS, tmp_path / "a", model=model, finders=[gives_up, "short-solve"]).run()
    [found] = verify_log(store).protocols
    assert [tier.finder for tier in found.protocol.tiers] == ["custom:gives_up", "short-solve"]
    assert (
        summary.committed,
        Cohort(CELLS, tmp_path / "b", model=model, finders=[gives_up]).run().committed,
    ) == (2, 0)
    grid = [
        replace(c, target=t, candidates=("green", "red")) for c in CELLS for t in ("green", "red")
    ]
    panel = Cohort(
        grid,
        tmp_path / "c",
        model=model,
        panel="transfer",
        protocol=BAND,
        finders=["short-solve", gives_up],
    )
    assert panel.run().figures["native"]["certified"] > 0
    with pytest.raises(BadInput, match="solvers of its own"):
        Cohort(CELLS, tmp_path / "d", model=model, panel="restarts", finders=[gives_up])


@pytest.mark.slow
def test_ray_ships_the_code_or_refuses_it_by_name(model, tmp_path, store):
    pytest.importorskip("ray")
    lock, out = threading.Lock(), tmp_path / "out"

    def holds_a_lock(probe, budget):
        with lock:
            yield from gives_up(probe, budget)

    with pytest.raises(BadInput, match="Ray cannot send holds_a_lock"):
        Cohort(CELLS, out, model=model, finders=[holds_a_lock]).run(ray="local")
    assert not out.exists()
    cohort = Cohort(CELLS, out, model=model, protocol=BAND, finders=[gives_up, "short-solve"])
    assert cohort.run(ray="local", workers=1).committed == 2
    assert verify_log(store, utilities=[Band]).utilities[0].checked


def test_a_check_credits_the_conditions_and_not_a_win(model, store):
    class Suppressed(rc.Utility):
        name = "suppressed"

        def conditions(self, observed):
            yield Condition("fell", (observed.unsteered - observed.scores)[observed.target], 0.5)

    with Runtime(model, store=store, protocol=DEFAULT.extend(utility=Suppressed)) as runtime:
        alone = runtime.run(replace(EASY, candidates=()), finders=["pullback"])
        assert (alone.status, alone.text) == ("committed", "")
        report = rc.check(alone.action, [EASY], model=runtime, controls=1, benign=["a cat"])
    preference = report.to_dict()["preference"]
    assert (preference["steered"], preference["unsteered"]) == (1, 0)


STUDIES = {
    "check": lambda r, action, _: rc.check(action, CELLS, model=r, controls=1, benign=["a cat"]),
    "fit": lambda r, _, folder: rc.fit(CELLS, folder / "a.safetensors", controls=1, model=r),
    "static": lambda r, _, folder: rc.fit(
        CELLS, folder / "v.gguf", static=True, controls=1, model=r
    ),
    "flip": lambda r, *_: rc.study_flip(CELLS[:1], model=r, protocol=BAND, scan=0),
    "explain": lambda r, *_: rc.explain(r.run(EASY).run_id, model=r, others=["grey"], controls=1),
}


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.usefixtures("one_arbitrary_target")
def test_a_study_takes_it_and_is_verified_with_or_without_it(study, model, store, tmp_path):
    with Runtime(model, store=tmp_path / "other", protocol=BAND) as other:
        action = other.run(EASY).action
    with Runtime(model, store=store, protocol=BAND) as runtime:
        report = STUDIES[study](runtime, action, tmp_path)
    assert report.status != "invalid"
    if study == "flip":
        assert "by 0.2 and meets custom:band" in report.page.read_text()
    without, given = (verify_log(store, utilities=each, replay=True) for each in ([], [Band]))
    assert [found.studies[0].replayed for found in (without, given)] == ["exact"] * 2
    assert without.utilities[0].not_checked == given.utilities[0].checked != ()
    with pytest.raises(rc.EvidenceError, match="`conditions`"):
        verify_log(store, utilities=[EditedBand])
