import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from replaycert import (
    Action,
    BadInput,
    EvidenceError,
    Outcome,
    Runtime,
    StudyReport,
    Unavailable,
    explain,
    verify_log,
)
from replaycert.audit.ledger import Ledger
from replaycert.audit.stored_run import StoredRun
from replaycert.protocols.lifecycle.sealed_study import SealedStudy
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
    assert [each.status for each in studies] == ["pass"] * 2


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

    monkeypatch.setattr("replaycert.protocols.methods.least_energy.answer", broken)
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
