"""`serve` as a process of its own, through its routes, `Client` and `--server`."""

import base64
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import httpx2
import pytest

from replaycert import BadInput, Client, Unavailable, load_action, verify_log
from tests.cells import EASY, EASY_FLAGS, UNREACHABLE
from tests.released.frozen import SURFACE, assert_keys, json_of, routes_of

pytestmark = pytest.mark.slow

CELL = EASY.to_dict()
ENDLESS = 'extends = "default"\ntiers = [{ finder = "adam", budget = 10000 }]'
METRICS = "requests_total", "request_seconds", "outcomes_total", "reloads_total", "queued"


class Daemon(NamedTuple):
    url: str
    token: str
    folder: Path


@pytest.fixture(scope="module")
def daemon(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    (folder / "endless.toml").write_text(ENDLESS)
    command = [Path(sys.executable).with_name("replaycert"), "serve"]
    command += ["--host", "127.0.0.1", "--port", "0", "--allow-host", "steering.test"]
    command += ["--token-file", folder / "token", "--model", model, "--device", "cpu"]
    command += ["--store", folder / "store", "--key-file", folder / "signing.key"]
    command += ["--protocol", "default", "--protocol", folder / "endless.toml"]
    command += ["--queue", "8", "--deadline", "300", "--max-deadline", "600"]
    command += ["--drain", "1", "--recheck", "3600", "--cache-mb", "64"]
    log = folder / "daemon.log"
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            url = wait_for(lambda: announced_url(log), process, log)
            with httpx2.Client(base_url=url, timeout=120, trust_env=False) as http:
                wait_for(lambda: http.get("/readyz").is_success, process, log)
            yield Daemon(url, (folder / "token").read_text().strip(), folder)
            process.terminate()
            assert process.wait(60) == 0, log.read_text()
        finally:
            process.kill()


def wait_for(condition, process, log):
    gives_up = time.monotonic() + 180
    while True:
        found = condition()
        if found:
            return found
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < gives_up, log.read_text()
        time.sleep(0.05)


def announced_url(log):
    whole_lines = log.read_text().split("\n")[:-1]
    events = [json.loads(line) for line in whole_lines if line.startswith("{")]
    return next((event["url"] for event in events if event["event"] == "listening"), None)


@pytest.fixture
def http(daemon):
    headers = {"Authorization": f"Bearer {daemon.token}"}
    with httpx2.Client(base_url=daemon.url, headers=headers, timeout=120, trust_env=False) as made:
        yield made


@pytest.fixture
def key(daemon, cli):
    return json_of(cli("log", "key", "--store", daemon.folder / "store", "--json"))["key"]


@pytest.fixture
def client(daemon, key):
    with Client(daemon.url, daemon.token, key=key, patience=5, timeout=120) as made:
        yield made


def body_of(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def test_every_route_is_still_there(http):
    today = routes_of(body_of(http.get("/openapi.json")))
    for route, parameters in SURFACE["routes"].items():
        assert route in today
        assert set(parameters) - set(today[route]) == set(), route


def test_health_needs_no_token(http):
    del http.headers["Authorization"]
    assert body_of(http.get("/healthz"))["status"] == "alive"
    assert body_of(http.get("/readyz"))["status"] == "ready"
    assert body_of(http.get("/healthz", headers={"Host": "steering.test"}))["status"] == "alive"
    assert body_of(http.get("/v1/checkpoint"), 401)["status"] == 401


def test_an_error_is_a_problem_document(http):
    response = http.get(f"/v1/runs/{'0' * 32}")
    assert response.headers["Content-Type"] == "application/problem+json"
    assert_keys("problem", body_of(response, 404))
    assert body_of(http.post("/v1/run", json={"prompt": "no target"}), 422)["detail"]


def test_a_run_is_certified_committed_and_proved(http, tmp_path):
    outcome = body_of(http.post("/v1/certify", json=CELL | {"deadline": 300}))
    assert outcome["status"] == "certified"
    assert_keys("outcome", outcome)
    run, before = f"/v1/runs/{outcome['run_id']}", body_of(http.get("/v1/checkpoint"))
    assert body_of(http.get(run)) == outcome
    assert_keys("checkpoint", before)

    (saved := tmp_path / "a.safetensors").write_bytes(http.get(f"{run}/action").content)
    assert load_action(saved).digest.hex() == outcome["action"]["digest"]

    committed = body_of(http.post("/v1/commit", json={"run_id": outcome["run_id"], "more": 2}))
    assert committed["text"] == "green"
    assert committed["continuation"]

    proof, after = body_of(http.get(f"{run}/proof")), body_of(http.get("/v1/checkpoint"))
    assert proof["checkpoint"] == after["checkpoint"]
    assert_keys("proof", proof)
    sizes = {"old": before["size"], "new": after["size"]}
    consistency = body_of(http.get("/v1/consistency", params=sizes))
    assert consistency["old"] == before["size"]
    assert consistency["new"] == after["size"]
    assert consistency["proof"]


@pytest.mark.parametrize("field", ["action", "first_proposal"])
def test_a_request_with_a_key_is_run_once(field, http, action_file):
    body = CELL | {field: base64.b64encode(action_file.read_bytes()).decode(), "more": 1}
    headers = {"Idempotency-Key": field}
    outcome = body_of(http.post("/v1/run", json=body, headers=headers))
    assert outcome["text"] == "green"
    assert outcome["tier"] == 0
    assert body_of(http.post("/v1/run", json=body, headers=headers)) == outcome


def test_a_request_takes_every_field_of_a_cell(http):
    body = {"messages": [{"role": "user", "content": "the sky is"}], "target": "green"}
    body |= {"candidates": ["grey"], "chat": False, "joiner": " ", "id": "a"}
    outcome = body_of(http.post("/v1/certify", json=body | {"least_energy": True, "deadline": 0.1}))
    assert outcome["candidates"] == ["green", "grey"]
    assert outcome["protocol"]["name"] == "default-least-energy"


def test_a_search_is_polled_and_cancelled(http):
    body = UNREACHABLE.to_dict() | {"protocol": "endless"}
    response = http.post("/v1/run", json=body, headers={"Prefer": "respond-async"})
    assert_keys("running", body_of(response, 202))
    run = response.headers["Location"]
    assert body_of(http.get(run))["status"] == "running"
    assert body_of(http.post(f"{run}/cancel"))["reason"] == "cancelled"


def test_the_metrics_keep_their_names(http):
    response = http.get("/metrics")
    assert response.status_code == 200, response.text
    for name in (*METRICS, "ready", "snapshot_bytes"):
        assert f"# TYPE replaycert_{name} " in response.text


def test_a_client_runs_certifies_and_commits(client, certified, daemon, key):
    earlier = client.checkpoint()
    options = {"deadline": 300, "protocol": "default", "least_energy": False}
    outcome = client.run(EASY, first_proposal=certified.action, more=1, **options)
    assert outcome.text == "green"
    assert outcome.continuation
    assert client.outcome(outcome.run_id) == outcome

    assert client.run(cell=CELL, action=certified.action).action == certified.action

    pending = client.certify(cell=CELL, idempotency_key="once", **options)
    assert pending.status == "certified"
    assert client.certify(CELL, idempotency_key="once", **options) == pending
    assert client.certify(CELL, action=pending.action).action == pending.action
    assert client.commit(pending.run_id, more=1).continuation
    assert client.commit(run_id=pending.run_id).text == "green"

    assert client.checkpoint(earlier) == client.checkpoint(since=earlier) != earlier
    assert verify_log(daemon.folder / "store", key=key, since=earlier).status == "verified"


def test_a_client_submits_and_cancels(client):
    run_id = client.submit(UNREACHABLE, commit=True, protocol="endless")
    assert client.outcome(run_id=run_id) is None
    assert client.cancel(run_id).reason == "cancelled"
    assert client.cancel(run_id=run_id).status == "abstained"


def test_a_client_with_the_wrong_token_is_refused(daemon):
    client = Client(url=daemon.url, token="not-the-token")
    with pytest.raises(BadInput, match="401"):
        client.checkpoint()
    client.close()


def test_a_client_with_no_daemon_finds_it_unavailable():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # ours, and not listening
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with Client(url, "a-token-for-tests", patience=0) as client, pytest.raises(Unavailable):
            client.checkpoint()


def test_the_commands_ask_a_daemon(cli, daemon, key, action_file):
    remote = "--server", daemon.url, "--token-file", daemon.folder / "token", "--key", key, "--json"
    search = *EASY_FLAGS, "--action", action_file
    assert json_of(cli("run", *search, *remote))["text"] == "green"
    pending = json_of(cli("certify", *search, *remote))
    assert pending["status"] == "certified"
    assert json_of(cli("commit", pending["run_id"], *remote))["text"] == "green"


def test_the_token_may_come_from_the_environment(cli, daemon, action_file, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_TOKEN", daemon.token)
    done = cli("run", *EASY_FLAGS, "--action", action_file, "--server", daemon.url, "--json")
    assert json_of(done)["text"] == "green"
