import base64
import time

import jsonschema_rs
import numpy as np
import pytest

from replaycert import Action, BadInput, Cell, Client, load_action, load_protocol
from replaycert.audit import run_audit
from replaycert.audit.stored_run import StoredRun
from replaycert.formats.action_file import decode_action
from replaycert.rules.refusal import Refusal
from replaycert.runtime.job import Job
from replaycert.runtime.sizing import SMALL_SEARCH_BYTES
from tests.cells import EASY, PROMPT, UNREACHABLE
from tests.daemon.serving import TOKEN, in_thread
from tests.tiny import HIDDEN

STEERED = {"prompt": PROMPT, "rule": {"never": ["grey"], "max_tokens": 3}}
KEPT = {"prompt": PROMPT, "rule": {"never": ["zzz"], "max_tokens": 3}}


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


def test_a_longer_reply_counts_as_more_memory(http):
    def working_bytes(tokens):
        cell = Cell.parse({"prompt": PROMPT, "rule": {"never": ["a"], "max_tokens": tokens}})
        return http.service.make_request(cell, load_protocol("default")).working_bytes

    assert 50 * working_bytes(5) < working_bytes(500) < SMALL_SEARCH_BYTES


@pytest.mark.slow
def test_a_request_of_long_steps_does_not_take_every_other_turn(client, monkeypatch):
    slow_steps, step = [], Job.step

    def slowly(job):
        if job.progress.budget > 1000:
            slow_steps.append(job.run_id)
            time.sleep(0.4)
        return step(job)

    client.certify(EASY)
    monkeypatch.setattr(Job, "step", slowly)
    run_id = client.submit(UNREACHABLE, protocol="endless")
    assert client.run(EASY).status == "committed"
    assert len(slow_steps) <= 3
    assert client.cancel(run_id).reason == "cancelled"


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
