"""The ledger derives a commit's verdict and text, whatever it is handed."""

import pytest
from msgspec.structs import replace

from replaycert import Cell, EvidenceError, Rule, load_protocol, verify_log
from replaycert.audit.commit import FinalReplay, derive_commit, released_text
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.events import Logged
from replaycert.certs.reply import Reply, Token
from replaycert.certs.terms import SaltedPolicy
from replaycert.rules.policy import Policy
from tests import records
from tests.records import ACTION, FINAL, RELEASE, SUBJECT, TERMS
from tests.verify import forging

FAULTS = [
    pytest.param("final_replay", None, id="no final replay"),
    pytest.param("release", FINAL._replace(release=replace(RELEASE, text="b")), id="other text"),
    pytest.param("release", FINAL._replace(release=replace(RELEASE, salt=bytes(32))), id="salt"),
]
SECOND = replace(SUBJECT, cell=Cell(prompt="p", target="b", candidates=["a", "b"]))
ALONE = replace(SUBJECT, cell=Cell(prompt="p", target="a"), candidate_ids=((2,),))
UNOPPOSED = replace(TERMS, protocol=load_protocol("paper"), subject=ALONE.digest, shape=ALONE.shape)
STARTS = {
    "not that of the run's subject": (replace(TERMS, subject=SECOND.digest), SECOND),
    "give a rival candidate": (UNOPPOSED, ALONE),
    "name another subject": (TERMS, replace(SUBJECT, salt=bytes(32))),
    "format version": (TERMS, replace(SUBJECT, version=2)),
    "do not fit a model": (replace(TERMS, model=replace(TERMS.model, depth=2)), SUBJECT),
}


@pytest.mark.parametrize("cause", STARTS)
def test_a_faulty_start_is_refused_before_anything_is_signed(cause, ledger):
    signed = ledger.store.checkpoint()
    with pytest.raises(EvidenceError, match=cause):
        ledger.start(*STARTS[cause])
    assert ledger.store.checkpoint() == signed


@pytest.mark.parametrize(("check", "final"), FAULTS)
def test_a_faulty_commit_is_refused_before_anything_is_signed(check, final, ledger):
    run_id = records.certified(ledger)
    signed = ledger.store.checkpoint()
    with pytest.raises(EvidenceError, match=check):
        ledger.commit(run_id, final)
    assert ledger.store.checkpoint() == signed
    ledger.commit(run_id, FINAL)
    assert StoredRun.of(ledger.store, run_id).outcome().text == "a"


@pytest.mark.parametrize(("check", "final"), FAULTS)
def test_so_is_one_that_comes_with_its_decision(check, final, ledger):
    run = ledger.start(TERMS, SUBJECT)
    run.record([Logged(records.restored()), Logged(records.opened())])
    run.record([Logged(records.trial(), ACTION)])
    signed = ledger.store.checkpoint()
    with pytest.raises(EvidenceError, match=check):
        run.decide_and_commit("exhausted", final)
    assert ledger.store.checkpoint() == signed


def test_the_text_comes_from_the_stored_subject(ledger):
    run_id = records.certified(ledger)
    ledger.commit(run_id, FINAL._replace(release=None))
    assert StoredRun.of(ledger.store, run_id).outcome().text == "a"


@pytest.mark.parametrize("more", [{"continuation": "!"}, {"continuation_ids": (5,)}])
def test_uncertified_text_follows_a_target_only_where_no_policy_binds_it(more, ledger):
    certified = StoredRun.of(ledger.store, records.certified(ledger)).certified()
    policy = SaltedPolicy(bytes(32), Policy(name="plain", rule=Rule(never=["x"])))
    bound, longer = (
        replace(SUBJECT, policy=policy),
        FINAL._replace(release=replace(RELEASE, **more)),
    )
    assert derive_commit(certified, SUBJECT, longer)[1] == longer.release
    assert derive_commit(certified, bound, FINAL)[1] == RELEASE
    with pytest.raises(EvidenceError, match="nothing certifies"):
        derive_commit(certified, bound, longer)


def test_under_a_rule_the_text_is_the_certified_replys(ledger):
    certified = StoredRun.of(ledger.store, records.certified(ledger)).certified()
    ruled = replace(SUBJECT, cell=Cell(prompt="p", rule=Rule(never=["x"])))
    reply = Reply(SUBJECT.salt, (Token(2, b"cat"),), "limit", ())
    assert released_text(certified._replace(reply=reply), ruled) == "cat"
    with pytest.raises(EvidenceError, match="its reply or its action is missing"):
        released_text(certified, ruled)


def test_a_later_run_that_only_mentions_this_one_does_not_stop_its_commit(ledger, store):
    run_id = records.certified(ledger)
    ledger.start(replace(TERMS, model=replace(TERMS.model, name=run_id)), SUBJECT).decide(
        "deadline"
    )
    ledger.commit(run_id, FINAL)
    assert verify_log(store).runs == {"committed": 1, "abstained": 1}


def test_a_final_replay_that_differs_releases_nothing(ledger, store):
    run_id = records.certified(ledger)
    ledger.commit(run_id, FinalReplay(records.final(ending=2.0), RELEASE))
    outcome = StoredRun.of(ledger.store, run_id).outcome()
    assert (outcome.status, outcome.reason, outcome.text) == ("failed_closed", "final_replay", None)
    assert verify_log(store).runs == {"failed_closed": 1}


def test_a_run_with_no_certificate_is_not_committed(ledger, store):
    run = ledger.start(TERMS, SUBJECT)
    ledger.commit(run.id, FINAL)
    run.decide("deadline")
    ledger.commit(run.id, FINAL)
    assert verify_log(store).runs == {"abstained": 1}


@pytest.mark.parametrize("make", [forging.start(), forging.decision(), forging.commit()])
def test_a_run_entry_that_is_handed_to_the_ledger_is_not_signed(make, ledger):
    signed = ledger.store.checkpoint()
    with pytest.raises(EvidenceError, match="only the ledger"), ledger.writing() as batch:
        batch.entries.append(make(batch))
    assert ledger.store.checkpoint() == signed
