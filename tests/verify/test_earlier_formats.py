"""Forged runs of formats 1 and 2, whose actions and numbers are public and unsalted."""

import pytest
from msgspec.structs import replace

from replaycert import EvidenceError, verify_log
from replaycert.audit.tiles import blob_path
from replaycert.certs.entries import INTERRUPTED, Decision, Start, Verdict
from replaycert.certs.events import TRAJECTORY
from tests import records
from tests.records import ACTION
from tests.verify import second_verifier
from tests.verify.forging import PASSED, RUN, decision, forge, refusals

CERTIFIED = replace(records.CERTIFIED, action=ACTION.digest)


class EarlierRun:
    def __init__(self, version):
        self.version = version
        self.subject = replace(records.SUBJECT, version=version)
        self.terms = replace(records.TERMS, subject=self.subject.digest, version=version)

    def start(self, batch):
        batch.keep("subject", self.subject.blob)
        return Start(**RUN, version=self.version, step=0, terms=self.terms, attempt=None)

    def decision(self, verdict=CERTIFIED, **numbers):
        trial = replace(records.trial(terms=self.terms, **numbers), action=ACTION.digest)
        events = records.restored(self.terms), records.opened(1, self.terms), trial

        def make(batch):
            batch.keep("action", ACTION.blob)
            name = batch.keep("trajectory", TRAJECTORY.write(events, self.version))
            return Decision(**RUN, version=self.version, step=1, trajectory=name, verdict=verdict)

        return make


@pytest.fixture(params=[1, 2])
def run(request):
    return EarlierRun(request.param)


def closing(verdict=INTERRUPTED, trials=()):
    return lambda _: Decision(**RUN, step=1, trajectory=None, verdict=verdict, trials=trials)


def test_its_gates_are_checked_even_when_it_is_redacted(run, tmp_path):
    honest, forged = tmp_path / "honest", tmp_path / "forged"
    key = forge(honest, run.start, run.decision())
    assert refusals(forged, run.start, run.decision(leads=(0.1,))) == {"verdict"}
    for folder in (honest, forged):
        (folder / blob_path(run.subject.digest)).unlink()
    found = verify_log(honest, key=key, allow_redacted=True)
    assert found.runs == {"certified": 1}
    assert not any(what.startswith("the gates") for what in found.not_checked)
    with pytest.raises(EvidenceError, match="`verdict`"):
        verify_log(forged, key=key, allow_redacted=True)


def test_only_format_2_abstains_for_memory(tmp_path):
    first, second, verdict = EarlierRun(1), EarlierRun(2), Verdict("abstained", "memory", 1)
    key = forge(tmp_path / "2", second.start, second.decision(verdict, leads=(0.1,)))
    assert verify_log(tmp_path / "2", key=key).runs == {"abstained": 1}
    forged = first.start, first.decision(verdict, leads=(0.1,))
    assert refusals(tmp_path / "1", *forged) == {"verdict"}


def test_a_decision_of_format_3_may_close_it(run, tmp_path):
    key = forge(tmp_path, run.start, closing())
    assert verify_log(tmp_path, key=key).interrupted == 1
    [derived] = second_verifier.verify(tmp_path, key).values()
    assert derived["decision"]["reason"] == "interrupted"


def test_and_may_do_no_more(run, tmp_path):
    assert refusals(tmp_path / "a", run.start, closing(CERTIFIED)) == {"verdict"}
    assert refusals(tmp_path / "b", run.start, closing(trials=(PASSED,))) == {"verdict"}
    assert refusals(tmp_path / "c", run.start, decision()) == {"order"}
