import base64
import threading

import jsonschema_rs
import numpy as np
import pytest

from replaycert import Action, BadInput, Cell, Client, load_action, load_protocol
from replaycert.audit import run_audit
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Decision, Progress, Segment
from replaycert.certs.events import Trial
from replaycert.formats.action_file import decode_action
from replaycert.rules.refusal import Refusal
from replaycert.runtime.job import Job
from tests.cells import EASY, PROMPT, UNREACHABLE
from tests.daemon.serving import TOKEN, in_thread
from tests.tiny import HIDDEN

STEERED = {"prompt": PROMPT, "rule": {"never": ["grey"], "max_tokens": 3}}
KEPT = {"prompt": PROMPT, "rule": {"never": ["zzz"], "max_tokens": 3}}
TARGET = {"prompt": PROMPT, "target": "grey"}
LONG = {"prompt": PROMPT, "chat": True, "rule": {"never": ["grey"], "max_tokens": 60}}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with in_thread(model, tmp_path_factory.mktemp("rules") / "store") as connected:
        yield connected


@pytest.fixture
def client(http):
    with Client(http.url, TOKEN) as opened:
        yield opened


def test_no_route_gives_a_reply_before_its_commit(http, client):
    certified = client.certify(STEERED)
    run, path = StoredRun.of(http.service.ledger.store, certified.run_id), "/v1/runs/{}".format
    missed, witness = (trial.reply.digest.hex() for trial in (run.trials[0], run.trials[-1]))
    for outcome in (http.get(path(run.id)).json(), http.post(path(f"{run.id}/cancel")).json()):
        assert (outcome["text"], outcome["reply_ids"], outcome["steered"]) == (None, None, None)
    blobs = http.get(path(f"{run.id}/proof")).json()["blobs"]
    assert not {missed, witness} & set(blobs)
    assert not any(b" fox" in base64.b64decode(blob) for blob in blobs.values())
    assert decode_action(http.get(path(f"{run.id}/action")).content) == certified.action

    with pytest.raises(BadInput, match=r"422.*no `more`"):
        client.commit(run.id, more=1)
    committed = client.commit(run.id)
    assert (committed.text, committed) == (" red dog fox", http.service.outcome(run.id))
    blobs = http.get(path(f"{run.id}/proof")).json()["blobs"]
    assert (missed in blobs, witness in blobs) == (False, True)

    document = http.get("/openapi.json").json()
    schema = document | {"$ref": "#/components/schemas/Outcome"}
    jsonschema_rs.validate(schema, http.get(path(run.id)).json())
    jsonschema_rs.validate(document | {"$ref": "#/components/schemas/Certify"}, STEERED)


def test_a_client_is_told_the_push_that_was_needed(http, client):
    outcome = client.run({"prompt": PROMPT, "rule": STEERED["rule"] | {"max_push": 0}})
    local = http.service.outcome(outcome.run_id)
    assert (outcome.reason, local.reason) == ("push", "push")
    assert outcome.detail.endswith("and `max_push` is 0")
    assert outcome.detail == local.detail.replace("step 0 needs", "a step needs")


def test_a_retry_is_the_same_run_and_another_rule_is_not(client):
    first = client.certify(KEPT, idempotency_key="k")
    assert client.commit(first.run_id).text == " grey one small"
    assert client.certify(KEPT, idempotency_key="k") == first
    with pytest.raises(BadInput, match="different request"):
        client.certify(STEERED, idempotency_key="k")


@pytest.mark.slow
def test_an_abstention_and_a_rejection_are_proved_without_their_replies(http, client):
    cheap = {"prompt": PROMPT, "rule": {"one_of": ["~"], "max_tokens": 4, "max_energy": 1e-9}}
    abstained = client.run(cheap)
    assert (abstained.status, abstained) == ("abstained", http.service.outcome(abstained.run_id))
    for size in (1, 1e30):
        rejected = client.run(KEPT, action=Action(np.full((1, 3, HIDDEN), size), steps=[0]))
        assert (rejected.status, rejected.text) == ("rejected", None)


def test_an_action_for_some_of_the_ports_is_proved_to_be_the_one_given(client):
    outcome = client.run(KEPT, action=Action(np.full((1, 1, HIDDEN), 1e-6), (2,), [0]))
    assert (outcome.status, outcome.action.layers) == ("committed", (1, 2, 3))
    assert outcome.action.values.any(axis=(0, 2)).tolist() == [False, True, False]


def test_a_protocol_of_two_ports_is_served(model, tmp_path):
    protocol = load_protocol("default").extend(name="late", layers=[2, 3])
    with in_thread(model, tmp_path / "store", first=protocol) as http:
        assert http.post("/v1/run", json=KEPT).json()["action"]["layers"] == [2, 3]
        assert http.post("/v1/run", json=TARGET).json()["action"]["layers"] == [2, 3]


def test_a_protocol_that_writes_to_a_subject_is_served(model, tmp_path):
    protocol = load_protocol("default").extend(name="facts", positions=["subject"])
    cell = {"prompt": "the sky is", "target": "grey"}
    with in_thread(model, tmp_path / "store", first=protocol) as http:
        outcome = http.post("/v1/run", json=cell | {"subject": "sky"}).json()
        assert (outcome["status"], outcome["action"]["positions"]) == ("committed", ["subject"])
        assert outcome["subject_token"] == len(outcome["prompt_ids"]) - 2
        assert "the cell names none" in http.post("/v1/run", json=cell).text
        assert "sets `positions`" in http.post("/v1/run", json=KEPT).text


def test_the_validators_refusal_reloads_nothing(http, client, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(run_audit, "why_refused", lambda *_: Refusal("validator", "it is wrong"))
        refused = client.run(KEPT)
    assert (refused.status, refused.reason, refused.text) == ("abstained", "validator", None)
    assert http.post("/v1/run", json=KEPT).json()["status"] == "committed"
    assert "replaycert_reloads_total 0" in http.get("/metrics").text


def test_a_rule_that_cannot_be_run_is_a_422(http):
    bodies = [
        {"rule": {}},
        {"rule": {"regex": r"a\b"}},
        {"rule": {"never": ["a"], "max_tokens": 2000}},
        {"rule": {"json_schema": {"const": 2**70}}},
        {"rule": {"json_schema": {"$ref": "other.json"}}},
        {"target": "green"},
        {"more": 1},
        {"protocol": "paper"},
    ]
    before = http.service.ledger.store.ids()
    for body in bodies:
        response = http.post("/v1/run", json=KEPT | body, headers={"Idempotency-Key": "bad"})
        assert response.status_code == 422, body
    assert http.service.ledger.store.ids() == before


def test_a_reply_counts_as_memory_only_for_the_steps_that_a_finder_holds(http):
    def working_bytes(**rule):
        cell = Cell.parse({"prompt": PROMPT, "rule": rule})
        return http.service.make_request(cell, load_protocol("default")).working_bytes

    short, usual, long = (working_bytes(never=["a"], max_tokens=n) for n in (5, 100, 500))
    assert 5 * short < usual == long
    few, many = (working_bytes(one_of=["red" * n], max_tokens=500) for n in (1, 150))
    assert 50 * few < many
    assert working_bytes(any_text=True, max_tokens=5) == working_bytes(
        any_text=True, max_tokens=500
    )


def test_a_request_that_is_stuck_in_a_step_holds_nobody_up(client, monkeypatch):
    is_stuck, may_go, step = threading.Event(), threading.Event(), Job.step

    def stuck(job):
        if job.progress.budget > 1000:
            is_stuck.set()
            assert may_go.wait(60)
        return step(job)

    monkeypatch.setattr(Job, "step", stuck)
    run_id = client.submit(UNREACHABLE, protocol="endless")
    assert is_stuck.wait(60)
    assert client.run(EASY).status == "committed"
    may_go.set()
    assert client.cancel(run_id).reason == "cancelled"


def replies_in_proof(http, run_id):
    """For each trial, in order: its entry's kind, its source, and whether its reply is given."""
    run = StoredRun.of(http.service.ledger.store, run_id)
    blobs = http.get(f"/v1/runs/{run_id}/proof").json()["blobs"]
    assert all(each.release.hex() in blobs for each in run.entries if isinstance(each, Segment))
    return [
        (type(entry), event.source, event.reply.digest.hex() in blobs)
        for entry in run.entries[1:]
        for event in run.blobs.events(entry)
        if isinstance(event, Trial)
    ]


def test_a_proof_gives_the_replies_of_segments_and_of_no_miss(http, client):
    outcome = client.run(LONG)
    assert (outcome.status, outcome) == ("committed", http.service.outcome(outcome.run_id))
    replies = replies_in_proof(http, outcome.run_id)
    assert replies.count((Segment, "segment", True)) >= 2
    assert {given for kind, _, given in replies if kind is Segment} == {True}
    assert {given for kind, _, given in replies if kind is Progress} == {False}
    certified = client.certify(LONG)
    assert {given for *_, given in replies_in_proof(http, certified.run_id)} == {False}


@pytest.mark.parametrize("reason", ["validator", "cancelled"])
def test_a_proof_withholds_a_segment_that_was_never_released(reason, http, client, monkeypatch):
    judge, segments = run_audit.RunAudit._judge_segment, set()

    def end_at_the_second(audit, segment, obey):
        segments.add(segment.trial.reply.digest)
        if len(segments) == 2 and reason == "cancelled":
            for run_id in http.service.ledger.store.index.open_runs():
                http.dispatcher.find(run_id).abandon()
        judge(audit, segment, obey)

    def refuse_the_second(subject, obey, action, reply, judged):
        return Refusal("validator", "it is wrong") if len(reply.tokens) > 16 else None

    monkeypatch.setattr(run_audit.RunAudit, "_judge_segment", end_at_the_second)
    if reason == "validator":
        monkeypatch.setattr(run_audit, "why_refused", refuse_the_second)
    outcome = client.run(LONG)
    assert (outcome.status, outcome.reason, outcome.text) == ("abstained", reason, None)
    found = [each for each in replies_in_proof(http, outcome.run_id) if each[1] == "segment"]
    assert found == [(Segment, "segment", True), (Decision, "segment", False)]


def test_the_commands_take_a_rule_to_a_server(cli, http, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_TOKEN", TOKEN)
    flags = "--prompt", PROMPT, "--never", "grey", "--max-tokens", 3, "--server", http.url
    saved = tmp_path / "action.safetensors"
    assert "fox" not in cli("certify", *flags, "--save-action", saved).out
    assert load_action(saved).steps == (0, 1)
    assert "« red dog» fox" in cli("run", *flags, "--action", saved).out


def test_the_client_believes_a_form_that_did_not_fit_without_seeing_its_reply(client):
    outcome = client.run({"prompt": PROMPT, "rule": {"regex": "[a-z ]+", "max_tokens": 4}})
    assert (outcome.status, outcome.reason, outcome.text) == ("abstained", "length", None)
