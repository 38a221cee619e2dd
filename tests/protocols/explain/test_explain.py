import shutil
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from replaycert import (
    Action,
    BadInput,
    Cell,
    EvidenceError,
    Outcome,
    Runtime,
    StudyReport,
    Unavailable,
    explain,
    verify_log,
)
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.protocols.explain.judge import Control, finding_of
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.methods.attribution import Weighing
from tests.cells import EASY, GIVEN, HASTY, UNREACHABLE


class Explained(NamedTuple):
    store: Path
    outcome: Outcome
    report: StudyReport


@pytest.fixture(scope="module")
def explained_once(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("explained") / "store"
    with Runtime(model, store=store) as runtime:
        outcome = runtime.run(EASY)
    return Explained(store, outcome, explain(outcome.run_id, others=["blue"], store=store))


@pytest.fixture
def explained(explained_once, store):
    """With a copy of the store, which the test may add to."""
    shutil.copytree(explained_once.store, store)
    return explained_once._replace(store=store)


def test_explain_takes_a_certified_action_apart(explained):
    outcome, found = explained.outcome, explained.report.figures
    judged = outcome.certificate.fp32
    assert found["leads"]["steered"] == pytest.approx(min(judged.margin, *judged.leads), abs=1e-4)
    assert found["leads"]["bare"] < 0
    assert found["leads"]["direct"] == found["frozen"]["everything"]
    first, *later = found["write_shares"]
    assert sum(first) > 0.3
    assert later == [pytest.approx([0] * 3, abs=1e-4)] * 2  # the answer is one token
    assert (found["targets"], len(found["least_energies"])) == (["green", "blue"], 2)
    assert 0 < found["least_energies"][0] <= outcome.action.energy


def test_the_verdict_is_of_the_comparison_with_arbitrary_targets(explained):
    report, found = explained.report, explained.report.figures
    assert (report.status, report.reasons[0]) == ("measured", found["verdict"])
    assert len({each["target"] for each in found["arbitrary"]} - {"green", "grey", "blue"}) == 6
    reached = [each for each in found["arbitrary"] if each["energy"]]
    assert reached
    assert all(each["direct_share"] is not None for each in reached)
    stands_out = min(each["energy"] for each in reached) > 1.5 * found["least_energies"][0]
    assert (found["verdict"] == "cheaper_than_arbitrary_targets") == stands_out
    assert "supported" not in report.page.read_text() + str(report.to_dict())


@pytest.mark.parametrize(
    ("mechanism", "energies", "finding"),
    [
        ("supported", [9.0, 1.5], "like_arbitrary_targets"),
        ("supported", [9.0, 0.0], "like_arbitrary_targets"),
        ("supported", [1.6, None], "cheaper_than_arbitrary_targets"),
        ("rejected", [1.6], "cheaper_than_arbitrary_targets"),
        ("no_effect", [9.0], "no_effect"),
    ],
)
def test_a_target_stands_out_only_if_every_control_is_dearer(mechanism, energies, finding):
    weighing = Weighing(mechanism=mechanism, shares={}, standing=[], rejected=[])
    assert finding_of(weighing, 1.0, [Control(each, None) for each in energies]) == finding


@pytest.mark.real_model
def test_a_made_up_word_is_like_any_arbitrary_target(monkeypatch):
    monkeypatch.setattr("replaycert.protocols.explain.study.ARBITRARY_TARGETS", 2)
    with Runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        run_id = runtime.certify(Cell(prompt="My favourite country is", target="zorp")).run_id
        assert explain(run_id, model=runtime, controls=2).reasons == ("like_arbitrary_targets",)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v1-store", "v2-store"])
def test_an_earlier_releases_run_is_explained_in_a_new_study(name, model, tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "fixtures/replayed/stores.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    store = tmp_path / name
    with closing(Store(store)) as opened:
        runs = [StoredRun.of(opened, run_id) for run_id in opened.ids()]
        certified = [run for run in runs if run.verdict and run.verdict.action]
        run_id = next(r.id for r in certified if r.subject.cell.target == "green")
    report = explain(run_id, model=tmp_path / "model", controls=1, store=store)
    assert report.status == verify_log(store).studies[-1].status == "measured"
    with pytest.raises(BadInput, match="not the run's model"):
        explain(run_id, model=model, controls=1, store=store)


def test_the_command_looks_its_run_up_once_and_prints_the_figures(explained, cli, monkeypatch):
    looked_up, find = [], StoredRun.find

    def counted(store, run_id):
        looked_up.append(run_id)
        return find(store, run_id)

    monkeypatch.setattr(StoredRun, "find", counted)
    done = cli("explain", explained.outcome.run_id[:8], "--other", "blue", "--json")
    assert done.code == 0, done.err
    assert len(looked_up) == 1
    figures = explained.report.figures
    assert {name: done.json[name] for name in figures} == figures


@pytest.mark.slow
def test_an_explanation_chooses_other_targets_and_verifies(explained, cli):
    done = cli("explain", explained.outcome.run_id)
    assert "Frozen updates" in done.out, done.err
    assert "seven" in done.out
    studies = verify_log(explained.store, protocol="default").studies
    assert [each.status for each in studies] == ["measured"] * 2


@pytest.mark.parametrize("forged", ["run_id", "action"])
def test_an_action_that_its_run_did_not_certify_does_not_verify(forged, explained):
    forgeries = {"run_id": "0" * 32, "action": Action(explained.outcome.action.values / 2).blob}
    with closing(Ledger(explained.store)) as ledger:
        real = SealedStudy(ledger.store, explained.report.study_id)
        plan = replace(real.plan, **{forged: forgeries[forged]})
        SealedStudy.seal(ledger, "f" * 32, plan, list(real.cells))
    with pytest.raises(EvidenceError, match="its run did not certify"):
        verify_log(explained.store)


def test_a_search_that_breaks_is_not_taken_for_a_miss(explained, monkeypatch):
    def broken(*_):
        raise MemoryError

    monkeypatch.setattr("replaycert.tiers.objective.Objective.answer", broken)
    with pytest.raises(Unavailable, match="not enough memory"):
        explain(explained.outcome.run_id, others=["blue"])
    assert verify_log(explained.store).studies[-1].status == "unfinished"


@pytest.mark.parametrize(("cell", "cause"), [(GIVEN, "no steering"), (UNREACHABLE, "abstained")])
def test_a_run_with_no_action_cannot_be_explained(cell, cause, runtime):
    outcome = runtime.certify(cell, protocol=HASTY, finders=["short-solve"])
    with pytest.raises(BadInput, match=cause):
        explain(outcome.run_id)


def test_a_wrong_run_id_fails_before_torch_is_imported(explained):
    script = (
        "import sys; sys.modules['torch'] = None; "  # so that importing it raises
        "from replaycert.cli.main import main; main(['explain', 'ffffffff'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "no run" in done.stderr
    assert done.returncode == 2
