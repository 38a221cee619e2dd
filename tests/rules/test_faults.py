"""Planted faults. Each fails closed, or if the writer hides it, fails verification."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Action, EvidenceError, verify_log
from replaycert.audit import commit, reply_check, run_audit
from replaycert.audit.ledger import OpenRun
from replaycert.audit.tiles import blob_path
from replaycert.certs.obey import Obey
from replaycert.certs.reply import Token
from replaycert.engine import environment
from replaycert.engine.decoding import Decoding
from replaycert.engine.executor import Executor
from replaycert.engine.rows import Site, Write
from replaycert.engine.rule_executor import RuleExecutor
from replaycert.engine.state import State
from replaycert.model.masks.compiling import Grammars
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.runtime import final_replay
from replaycert.tiers.reply_finders import step_by_step
from tests.rules.asking import FLAG, NO_GREY, PET, ask, exported, last_trial
from tests.tiny import HIDDEN

NO_CAT = ask(never=["cat"], max_tokens=4)


@pytest.fixture
def fails_closed(runtime, store, tmp_path):
    def check(outcome, reason, is_whole=True):
        assert (outcome.status, outcome.reason) == ("failed_closed", reason)
        assert (outcome.text, outcome.reply_ids, outcome.steered, outcome.action) == (None,) * 4
        assert runtime.commit(outcome.run_id) == outcome
        if is_whole:  # an honest record of a failure verifies
            assert verify_log(store).runs["failed_closed"] == 1
            key = exported(store, tmp_path / "redacted", redact=True)
            found = verify_log(tmp_path / "redacted", key=key, allow_redacted=True)
            assert found.runs["failed_closed"] == 1

    return check


def open_the_masks(patch):
    patch.setattr(
        ReplyMatcher, "_compute_mask", lambda matcher: np.ones(matcher._token_bytes.size, bool)
    )
    patch.setattr(ReplyMatcher, "bans", lambda matcher, step: None)


def test_a_mask_that_lets_everything_through(runtime):
    with pytest.MonkeyPatch.context() as patch:
        open_the_masks(patch)
        outcome = runtime.run(NO_GREY)
    assert (outcome.status, outcome.reason, outcome.text) == ("abstained", "validator", None)
    assert runtime.run(NO_GREY).status == "committed"  # the model is not to blame


def test_an_open_mask_that_did_no_harm_shows_in_a_replay(runtime, store):
    with pytest.MonkeyPatch.context() as patch:
        open_the_masks(patch)
        assert (
            runtime.run(ask(stop=["dog"], any_text=True, joiner=" ", max_tokens=4)).status
            == "committed"
        )
    assert any("masks" in each for each in verify_log(store).not_checked)
    with pytest.raises(EvidenceError, match="fails `replay`"):
        verify_log(store, replay=True)
    with pytest.raises(EvidenceError, match="lead moved by"):
        verify_log(store, replay=True, stock=True)


@pytest.fixture
def broken_release(runtime):
    """A run by a writer that has switched off both judges."""
    with pytest.MonkeyPatch.context() as patch:
        open_the_masks(patch)
        patch.setattr(reply_check, "breach", lambda *_, **__: None)
        outcome = runtime.commit(runtime.certify(NO_GREY).run_id)
    assert outcome.text.startswith(" grey")
    return outcome


def test_released_text_that_breaks_the_rule(broken_release, store):
    with pytest.raises(EvidenceError, match=r"evidence gives abstained \(validator"):
        verify_log(store)


def test_a_released_segment_that_breaks_the_rule(runtime, store):
    with pytest.MonkeyPatch.context() as patch:
        open_the_masks(patch)
        patch.setattr(reply_check, "breach", lambda *_, **__: None)
        assert runtime.run(NO_GREY).text.startswith(" grey")
    with pytest.raises(EvidenceError, match="releases text that no segment certifies"):
        verify_log(store)


@pytest.mark.parametrize("withheld", ["action", "reply"])
def test_withholding_part_of_the_evidence_does_not_hide_it(
    withheld, broken_release, store, tmp_path
):
    key = exported(store, folder := tmp_path / "export")
    trial, reply = last_trial(store, broken_release.run_id)
    (folder / blob_path(trial.action if withheld == "action" else reply.digest)).unlink()
    with pytest.raises(EvidenceError, match=r"fails `blob`: .* is missing"):
        verify_log(folder, key=key, allow_redacted=True)


def test_a_text_other_than_the_reply_is_not_signed_or_does_not_verify(runtime, store):
    run_id = runtime.certify(NO_GREY).run_id
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(final_replay, "released_text", lambda *_: "grey")
        with pytest.raises(EvidenceError, match="`release`"):
            runtime.commit(run_id)
        assert runtime.outcome(run_id).status == "certified"
        patch.setattr(commit, "released_text", lambda *_: "grey")
        assert runtime.commit(run_id).text == "grey"
    with pytest.raises(EvidenceError, match="`release`"):
        verify_log(store)


def with_another_word(reply):
    return replace(reply, tokens=(Token(reply.ids[0], b" blue"), *reply.tokens[1:]))


def test_a_reply_swapped_in_the_store_after_certification(runtime, store, fails_closed):
    run_id = runtime.certify(PET).run_id
    _, reply = last_trial(store, run_id)
    with closing(sqlite3.connect(store / "log.sqlite3")) as db, db:
        swapped = with_another_word(reply).blob
        db.execute("UPDATE blobs SET data = ? WHERE digest = ?", (swapped, reply.digest))
    fails_closed(runtime.commit(run_id), "blob", is_whole=False)


def alter_replies(patch, change):
    """Of each whole reply, as it is made a trial."""
    trial = Executor._trial

    def altered(executor, source, tier, action, replayed, before):
        replayed = replayed._replace(reply=change(replayed.reply))
        return trial(executor, source, tier, action, replayed, before)

    patch.setattr(Executor, "_trial", altered)
    patch.setattr("replaycert.engine.rule_executor.segment_end", lambda *_: None)


def test_a_reply_swapped_in_the_final_replay(runtime, fails_closed, monkeypatch):
    run_id = runtime.certify(PET).run_id
    alter_replies(monkeypatch, with_another_word)
    fails_closed(runtime.commit(run_id), "final_replay")


@pytest.mark.parametrize(
    ("reason", "swap"),
    [
        ("reply", lambda logged: logged._replace(reply=with_another_word(logged.reply))),
        ("action", lambda logged: logged._replace(action=Action.of_steps(np.ones((1, 3, HIDDEN))))),
    ],
)
def test_evidence_swapped_on_its_way_to_the_ledger(reason, swap, runtime, monkeypatch):
    record = OpenRun.record

    def swapping(run, events):
        record(run, [swap(each) if each.reply else each for each in events])

    monkeypatch.setattr(OpenRun, "record", swapping)
    outcome = runtime.certify(NO_CAT)
    assert (outcome.status, outcome.reason) == ("failed_closed", reason)


def test_the_ledger_takes_no_trial_without_its_reply(runtime, monkeypatch):
    record = OpenRun.record
    monkeypatch.setattr(
        OpenRun, "record", lambda run, events: record(run, [e._replace(reply=None) for e in events])
    )
    with pytest.raises(EvidenceError, match="without the evidence"):
        runtime.run(NO_CAT)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("reply", lambda reply: replace(reply, ending="token")),
        ("reply", lambda reply: replace(reply, tokens=(Token(1, b" a"), *reply.tokens[1:]))),
        ("reply", lambda reply: replace(reply, tokens=reply.tokens[:-1])),
        ("reply", lambda reply: replace(reply, instead=reply.tokens[:1])),
        ("reply", lambda reply: replace(reply, ending="newline")),
        ("reply", lambda reply: replace(reply, tokens=(Token(5, b" \xff"), *reply.tokens[1:]))),
        ("reply", lambda reply: replace(reply, tokens=(Token(5, b"a"), *reply.tokens[1:]))),
    ],
    ids=["no end", "early end", "short", "not steered", "no newline", "not UTF-8", "no joiner"],
)
def test_a_reply_that_does_not_fit_its_record(reason, change, runtime, fails_closed, monkeypatch):
    alter_replies(monkeypatch, change)
    fails_closed(runtime.run(ask(never=["cat"], max_tokens=4, joiner=" ")), reason)


def test_tokens_that_are_misspelt_throughout_show_in_a_replay(runtime, store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TokenBytes, "token", lambda _, token: Token(token, b" dog"))
        assert runtime.run(NO_CAT).text == " dog dog dog dog"
    with pytest.raises(EvidenceError, match="not spelt as it was logged"):
        verify_log(store, replay=True)
    with pytest.raises(EvidenceError, match="not spelt as it was logged"):
        verify_log(store, replay=True, stock=True)


def test_an_allowed_token_that_the_model_did_not_choose_is_never_verified(
    runtime, store, monkeypatch
):
    with pytest.MonkeyPatch.context() as patch:
        dog = Token(300, b" dog")
        alter_replies(patch, lambda reply: replace(reply, tokens=(*reply.tokens[:-1], dog)))
        assert runtime.run(NO_CAT).text == " grey one small dog"
    with pytest.raises(EvidenceError, match="fails `replay`"):
        verify_log(store, replay=True)
    monkeypatch.setattr(environment.transformers, "__version__", "99.0")
    with pytest.raises(EvidenceError, match="fails `replay`"):  # portable bits hold under any
        verify_log(store, replay=True)


def write_in_secret(patch, site):
    """To every row of each pass that decodes."""
    run = State.run

    def with_secret(rows):
        secret = Write(site, range(len(rows.ids)), np.full(HIDDEN, 1e-3, np.float32))
        return rows.but(writes=[*rows.writes, secret]) if rows.keeps else rows

    def writing(state, *asked):
        done = run(state, *map(with_secret, asked))
        return [
            each._replace(fired=each.fired[: len(rows.writes)])
            for rows, each in zip(asked, done, strict=True)
        ]

    patch.setattr(State, "run", writing)


@pytest.mark.parametrize("layer", [1, 2, 3])
def test_a_write_at_a_step_that_is_not_recorded(layer, runtime, fails_closed, monkeypatch):
    write_in_secret(monkeypatch, Site(layer))
    fails_closed(runtime.run(NO_CAT), "ports")


def test_a_secret_write_away_from_the_ports_shows_in_a_replay(runtime, store):
    with pytest.MonkeyPatch.context() as patch:
        write_in_secret(patch, Site(3, "output"))
        assert runtime.run(ask(any_text=True, max_tokens=4)).status == "committed"
    with pytest.raises(EvidenceError, match="fails `replay`"):
        verify_log(store, replay=True)


def test_an_action_that_is_logged_with_a_step_left_out(runtime, fails_closed, monkeypatch):
    whole = runtime.certify(PET).action
    replay = RuleExecutor._replay
    monkeypatch.setattr(RuleExecutor, "_replay", lambda executor, _: replay(executor, whole))
    logged = Action(whole.values[1:], whole.layers, whole.steps[1:])
    fails_closed(runtime.run(PET, action=logged), "ports")


def solves_and_adds_a_nan(probe, budget):
    """The NaN is at a step that the reply never reaches."""
    search, answer = step_by_step(probe, budget), None
    while not hasattr(request := search.send(answer), "action"):
        answer = yield request
    values = request.action.spread(probe.shape[0])
    values[-1] = np.nan
    yield probe.propose(values)


def test_a_nan_cannot_hide_the_size_of_an_action(runtime, fails_closed):
    fails_closed(runtime.run(PET, finders=[solves_and_adds_a_nan]), "finite")


def test_nor_can_a_replay_that_overlooks_it(runtime, fails_closed, monkeypatch):
    monkeypatch.setattr(
        Decoding, "_replay", lambda own, p, steps: own.reply_sequences[p].replay(steps)
    )
    fails_closed(runtime.run(PET, finders=[solves_and_adds_a_nan]), "numbers")


def test_a_finder_that_writes_too_much(runtime, fails_closed):
    def finder(probe, budget):
        yield probe.propose(np.full(probe.shape, 0.1))

    fails_closed(runtime.run(NO_GREY, finders=[finder]), "limits")


def swap_the_subject(job):
    subject = job._run._executor.subject
    job._run._executor.subject = replace(subject, cell=ask(json_schema={}))


def edit_the_schema(job):
    job._run._executor.subject.rule.json_schema["type"] = "array"


@pytest.mark.parametrize("plant", [swap_the_subject, edit_the_schema])
def test_a_rule_swapped_in_the_middle_of_a_run(plant, runtime, fails_closed):
    def saboteur(probe, budget):
        plant(job)
        yield from step_by_step(probe, budget)

    job = runtime.start(ask(json_schema={"type": "null"}), finders=[saboteur], commit=True)
    fails_closed(job.result(), "binding")


def test_masks_of_another_rule(runtime, monkeypatch):
    job, of = runtime.start(ask(json_schema=FLAG), commit=True), Grammars.of
    monkeypatch.setattr(Grammars, "of", lambda kept, subject: of(kept, replace(subject, cell=PET)))
    assert (job.result().status, job.result().reason) == ("abstained", "validator")


def test_a_caller_cannot_edit_a_rule_once_its_run_has_started(runtime):
    schema = {"enum": [1]}
    job = runtime.start({"prompt": "the sky is", "rule": {"json_schema": schema}}, commit=True)
    schema["enum"][0] = 2
    assert job.result().text == "1"


def test_a_silenced_reply_that_replay_lets_by(runtime, store):
    silences = runtime.certify(ask(one_of=["grey"])).action
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Obey, "is_silenced", lambda *_: False)
        assert runtime.run(ask(never=["one"], max_push=99), action=silences).text == " grey"
    with pytest.raises(EvidenceError, match=r"evidence gives failed_closed \(reply"):
        verify_log(store)


def test_leads_that_miss_fail_verification_whatever_the_writer_made_of_them(runtime, store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Obey, "is_clear", lambda *_: True)
        patch.setattr(Obey, "has_ended", lambda *_: True)
        patch.setattr(run_audit, "is_well_formed", lambda *_: True)
        patch.setattr(run_audit, "why_refused", lambda *_: None)
        assert runtime.run(NO_GREY).text == " grey"
    with pytest.raises(EvidenceError, match="fails `verdict`"):
        verify_log(store)
