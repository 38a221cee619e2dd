import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Action, EvidenceError
from replaycert.audit.commit import audit_commit
from replaycert.audit.run_audit import RunAudit
from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.events import ProbeCall
from replaycert.certs.gates import Replay
from tests.records import (
    ACTION,
    CLEAN,
    FP32,
    SUBJECT,
    TERMS,
    closed,
    final,
    opened,
    restored,
    stamp,
    trial,
)

HUGE = Action(np.ones((3, 3, 4)))
ZERO = Action(np.zeros((3, 3, 4)))
NARROW = Action(np.zeros((3, 3, 2)))
ACTIONS = {SUBJECT.name_of(action): action for action in (ACTION, HUGE, ZERO, NARROW)}
MISS = {"leads": (0.1,)}


def audited(*events):
    audit = RunAudit(TERMS, TERMS.binding, SUBJECT)
    for event in events:
        audit.see(event, ACTIONS.get(getattr(event, "action", None)))
    return audit


def probe(call="read", tier=1, precision="bf16"):
    return ProbeCall(stamp(tier), call, precision)


def test_a_miss_escalates_and_a_pass_certifies():
    audit = audited(restored(), opened(1), trial(1, **MISS), closed(1), opened(2), trial(2))
    assert audit.verdict == Verdict("certified", None, 2, SUBJECT.name_of(ACTION))


def test_a_tier_may_spend_its_whole_budget_and_the_next_starts_afresh():
    spent = [probe("frame"), *[probe()] * 33, *[probe("gradient")] * 32, *[trial(**MISS)] * 8]
    audit = audited(restored(), opened(), *spent, closed(), opened(2), probe(tier=2), trial(2))
    assert audit.verdict.status == "certified"


@pytest.mark.parametrize(
    ("check", "events"),
    [
        ("order", [restored()]),
        ("order", [opened(2)]),
        ("order", [opened(1), opened(2)]),
        ("order", [opened(1), closed(2)]),
        ("order", [opened(1), closed(1), closed(1)]),
        ("order", [opened(1), closed(1), trial(1)]),
        ("order", [opened(1), closed(1), opened(2), closed(2), opened(3), closed(3), opened(4)]),
        ("order", [opened(1), *[trial(**MISS)] * 8, trial()]),
        ("order", [opened(1), trial(1, "offered")]),
        ("order", [trial(0, "offered", **MISS), trial(0, "offered")]),
        ("order", [trial(0, "final")]),
        ("order", [trial(0, "unsteered")]),
        ("probe_tier", [probe(tier=0)]),
        ("probe_tier", [opened(1), closed(1), opened(2), trial(1)]),
        ("probe_budget", [opened(), *[probe()] * 34]),
        ("probe_budget", [opened(), *[probe("gradient")] * 33]),
        ("probe_budget", [opened(), probe("frame"), probe("frame")]),
        ("numbers", [opened(), trial(scores=(0.0, -1.0, -2.0))]),
        ("numbers", [opened(), trial(unsteered=(0.0,))]),
        ("numbers", [opened(), trial(fp32=replace(FP32, reordered=()))]),
        ("numbers", [opened(), trial(leads=(1.0, 1.0))]),
        ("numbers", [opened(), trial(action=NARROW)]),
        ("ports", [opened(), trial(fired=(2, 2, 2, 1, 0, 0, 0, 0, 0))]),
        ("action", [opened(), replace(trial(), action=b"x" * 32)]),
        ("snapshot", [opened(), replace(trial(), after=replace(CLEAN, snapshot=b"x" * 32))]),
        ("hooks", [opened(), replace(trial(), before=replace(CLEAN, hooks=1))]),
        ("weights", [opened(), replace(closed(), after=replace(CLEAN, weights=1))]),
        ("weights", [opened(), replace(trial(), before=replace(CLEAN, weights=1))]),
        ("limits", [opened(), trial(action=HUGE)]),
        ("exact_zero", [trial(0, "supplied", HUGE, zero_differences=1)]),
    ],
)
def test_a_trajectory_outside_the_contract_fails_closed(check, events):
    verdict = audited(restored(), *events).verdict
    assert (verdict.status, verdict.reason, verdict.action) == ("failed_closed", check, None)


def test_a_run_begins_by_restoring_its_state():
    assert audited(opened()).verdict.reason == "order"


def test_a_supplied_action_is_rejected_where_an_offered_one_escalates():
    assert audited(restored(), trial(0, "supplied", HUGE)).verdict == Verdict("rejected", "limits")
    assert audited(restored(), trial(0, "offered", HUGE)).verdict is None


def test_nothing_may_follow_a_verdict():
    with pytest.raises(EvidenceError, match="went on after it was failed_closed"):
        audited(restored(), opened(), trial(action=HUGE), closed())


def test_a_run_is_exhausted_only_once_its_last_tier_has_closed():
    events = [restored(), opened(1), closed(1), opened(2), closed(2), opened(3), closed(3)]
    assert audited(*events).conclude("exhausted") == Verdict("abstained", "exhausted", 3)
    assert audited(*events[:-1]).conclude("exhausted") == INTERRUPTED
    assert audited(*events[:-2]).conclude("exhausted") == INTERRUPTED


@pytest.mark.parametrize(
    ("check", "repeated"),
    [
        (None, final()),
        ("order", trial(1, "finder")),
        ("action", final(ZERO)),
        ("final_replay", final(ending=1.0000001)),
        ("final_replay", replace(final(), fp32=FP32)),
        ("final_replay", replace(final(), bf16=Replay())),
        ("rows", replace(final(), borrowed=1)),
        ("binding", final(terms=replace(TERMS, subject=b"x" * 32))),
        ("snapshot", replace(final(), after=replace(CLEAN, snapshot=b"x" * 32))),
        ("hooks", replace(final(), before=replace(CLEAN, hooks=1))),
    ],
)
def test_a_commit_must_repeat_the_certified_replay(check, repeated):
    verdict = audit_commit(audited(restored(), opened(), trial()).certified, repeated)
    assert (verdict.status, verdict.reason) == ("failed_closed" if check else "committed", check)


def test_a_trial_is_judged_only_with_the_action_that_it_names():
    audit = audited(restored(), opened())
    audit.see(trial(action=HUGE), ACTION)
    assert audit.verdict == Verdict("failed_closed", "action", 1)


def test_the_first_restoration_is_measured_too():
    assert audited(replace(restored(), after=replace(CLEAN, hooks=1))).verdict.reason == "hooks"


def test_only_a_protocol_that_accepts_it_may_try_the_unsteered_model():
    terms = replace(TERMS, protocol=TERMS.protocol.extend(accept_unsteered=False))
    audit = RunAudit(terms, terms.binding, SUBJECT)
    audit.see(restored(terms))
    audit.see(trial(0, "unsteered", ZERO, terms), ZERO)
    assert audit.verdict == Verdict("failed_closed", "order")
