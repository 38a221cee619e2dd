"""Committing, verifying and redacting runs under a rule."""

import json

import pytest
from msgspec.structs import replace

from replaycert import BadInput, EvidenceError, Runtime, load_action, save_action, verify_log
from replaycert.audit.start import check_start
from replaycert.audit.tiles import blob_path
from replaycert.certs.protocol import PAPER
from replaycert.runtime import final_replay
from replaycert.verify.verifier import NOT_CHECKED
from tests.cells import EASY, gives_up, logged
from tests.rules.asking import NO_GREY, PET, ask, exported, last_trial


@pytest.fixture
def mixed_log(runtime):
    runtime.run(PET)
    runtime.run(ask(never=["cat"], max_tokens=3))
    runtime.certify(NO_GREY)
    runtime.run(NO_GREY, finders=[gives_up])
    runtime.run(EASY)
    return {"committed": 3, "certified": 1, "abstained": 1}


def test_no_outcome_gives_the_reply_before_its_commit(runtime):
    outcome = runtime.certify(ask(never=["grey"], max_tokens=3))
    assert (outcome.status, outcome) == ("certified", runtime.outcome(outcome.run_id))
    assert (outcome.text, outcome.reply_ids, outcome.steered) == (None, None, None)
    committed = runtime.commit(outcome.run_id)
    document = json.dumps(outcome.to_dict())
    assert not any(f" {word}" in document for word in committed.text.split())
    assert committed.to_dict()["reply_ids"] == list(committed.reply_ids)


def test_another_runtime_commits_it_once(runtime, model, store):
    run_id = runtime.certify(PET).run_id
    with Runtime(model, store=store) as other:
        committed = other.commit(run_id)
    assert (committed.status, committed.text) == ("committed", "red dog")
    assert runtime.commit(run_id) == committed
    assert verify_log(store).runs == {"committed": 1}


def test_other_masks_leave_a_certificate_uncommitted(runtime):
    run_id = runtime.certify(PET).run_id
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(final_replay, "MASKS", "llguidance 99")
        with pytest.raises(BadInput, match=r"stays uncommitted: .* llguidance 99"):
            runtime.commit(run_id)
    assert runtime.commit(run_id).status == "committed"


def test_a_saved_action_is_a_witness_again(runtime, tmp_path):
    for cell in (PET, ask(never=["cat"], max_tokens=3)):
        first = runtime.run(cell)
        save_action(tmp_path / "action", first.action, first.model)
        again = runtime.run(cell, action=load_action(tmp_path / "action"))
        assert (again.text, again.certificate, again.tier) == (first.text, first.certificate, 0)


@pytest.mark.slow
def test_an_honest_log_verifies_offline_exactly_and_on_stock(mixed_log, store):
    offline = verify_log(store)
    assert (offline.status, offline.runs) == ("verified", mixed_log)
    assert NOT_CHECKED["masks"] in offline.not_checked
    assert NOT_CHECKED["rules"] not in offline.not_checked
    replayed = verify_log(store, replay=True)
    assert replayed.replayed == {"exact": 5}
    assert NOT_CHECKED["masks"] not in replayed.not_checked
    assert verify_log(store, replay=True, stock=True).replayed == {"tolerant": 5}


def test_a_redacted_export_holds_no_rule_reply_or_action(mixed_log, runtime, store, tmp_path):
    action = runtime.certify(PET).action
    key = exported(store, folder := tmp_path / "redacted", redact=True)
    data = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    for secret in (b"grey", b" dog", b"(red|blue)", action.values[0].tobytes(), action.digest):
        assert secret not in data
    with pytest.raises(EvidenceError, match="--allow-redacted"):
        verify_log(folder, key=key)
    found = verify_log(folder, key=key, allow_redacted=True)
    assert found.runs == mixed_log | {"certified": 2}
    assert NOT_CHECKED["gates"] in found.not_checked


@pytest.mark.parametrize("withheld", ["subject", "action", "reply"])
def test_a_missing_part_of_a_replys_evidence_is_damage(withheld, runtime, store, tmp_path):
    run_id = runtime.certify(NO_GREY, first_proposal=runtime.certify(NO_GREY).action).run_id
    [start, *_], _ = logged(store, run_id)
    trial, reply = last_trial(store, run_id)
    names = {"subject": start.terms.subject, "action": trial.action, "reply": reply.digest}
    key = exported(store, folder := tmp_path / "export")
    (folder / blob_path(names[withheld])).unlink()
    with pytest.raises(EvidenceError, match="is missing"):
        verify_log(folder, key=key, allow_redacted=True)


def test_the_same_run_twice_shares_no_private_digest(runtime, store):
    first, second = (last_trial(store, runtime.certify(NO_GREY).run_id)[0] for _ in range(2))
    assert first.bf16 == second.bf16
    assert first.action != second.action
    assert first.reply.digest != second.reply.digest


def test_public_terms_must_be_those_of_the_rule(runtime):
    run = runtime.start(PET)._run
    terms, subject = run.terms, run.request.subject
    assert terms.rule.masks.startswith("llguidance ")
    check_start(terms, subject)
    laxer = {"may_be_cut": True}, {"max_tokens": 99}, {"max_energy": 1.0}
    forged = [replace(terms, rule=replace(terms.rule, **each)) for each in laxer]
    forged += [replace(terms, rule=None), replace(terms, protocol=PAPER)]
    forged.append(replace(terms, shape=runtime.start(EASY)._run.terms.shape))
    for each in forged:
        with pytest.raises(EvidenceError, match="`binding`"):
            check_start(each, subject)


def test_masks_that_leave_bounds_to_the_validator_say_so(runtime, store):
    def masks(schema):
        outcome = runtime.run(ask(json_schema=schema))
        assert outcome.text == "7"
        return logged(store, outcome.run_id)[0][0].terms.rule.masks

    assert masks({"const": 7, "maximum": 9}) == masks({"const": 7}) + ", without bounds"
