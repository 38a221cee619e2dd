"""The names and shapes that docs/daemon.md promises, from `serve` as a process of its own."""

import base64

import pytest

from replaycert import Client, load_action, verify_log
from tests.cells import EASY, EASY_FLAGS, UNREACHABLE
from tests.daemon.serving import in_process

pytestmark = pytest.mark.slow

CELL = EASY.to_dict()
ROUTES = {
    "post /v1/certify": {"Idempotency-Key", "prefer"},
    "post /v1/run": {"Idempotency-Key", "prefer"},
    "post /v1/commit": {"Idempotency-Key"},
    "post /v1/chat/completions": {"Idempotency-Key"},
    "get /v1/models": set(),
    "get /v1/runs": {"limit", "before"},
    "get /v1/runs/{run_id}": set(),
    "post /v1/runs/{run_id}/cancel": set(),
    "get /v1/runs/{run_id}/action": set(),
    "get /v1/runs/{run_id}/proof": set(),
    "get /v1/runs/{run_id}/receipt": set(),
    "get /v1/checkpoint": set(),
    "get /v1/consistency": {"old", "new"},
    "get /healthz": set(),
    "get /readyz": set(),
    "get /metrics": set(),
}
METRICS = "requests_total", "request_seconds", "outcomes_total", "reloads_total", "queued", "ready"


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interface")
    flags = ["--host", "127.0.0.1", "--allow-host", "steering.test", "--device", "cpu"]
    flags += ["--key-file", folder / "signing.key", "--queue", "8", "--cache-mb", "64"]
    flags += ["--deadline", "300", "--max-deadline", "600", "--drain", "1", "--recheck", "3600"]
    with in_process(model, folder / "store", *flags) as connected:
        connected.store = folder / "store"
        yield connected


@pytest.fixture(scope="module")
def action_file(http):
    run_id = http.post("/v1/certify", json=CELL).json()["run_id"]
    path = http.store.with_name("a.safetensors")
    path.write_bytes(http.get(f"/v1/runs/{run_id}/action").content)
    return path


def test_the_routes_and_metrics_keep_their_names(http):
    paths, metrics = http.get("/openapi.json").json()["paths"], http.get("/metrics").text
    for route, wanted in ROUTES.items():
        method, path = route.split()
        assert wanted <= {each["name"] for each in paths[path][method].get("parameters", ())}
    for name in (*METRICS, "snapshot_bytes"):
        assert f"# TYPE replaycert_{name} " in metrics


def test_the_documents_keep_their_keys(http):
    assert http.get("/healthz").json() == {"status": "alive"}
    assert http.get("/readyz").json() == {"status": "ready"}
    missing = http.get(f"/v1/runs/{'0' * 32}")
    assert (missing.status_code, set(missing.json())) == (
        404,
        {"type", "title", "status", "detail"},
    )
    hopeless = UNREACHABLE.to_dict() | {"protocol": "endless"}
    running = http.post("/v1/run", json=hopeless, headers={"Prefer": "respond-async"})
    assert set(running.json()) == {"run_id", "status", "tier", "updates"}
    run, old = running.headers["Location"], http.get("/v1/checkpoint").json()
    http.post(f"{run}/cancel")
    new = http.get("/v1/checkpoint", headers={"Host": "steering.test"}).json()
    assert set(new) == {"checkpoint", "key", "size"}
    proof = http.get(f"{run}/proof").json()
    assert set(proof) == {"blobs", "checkpoint", "entries"}
    assert set(proof["entries"][0]) == {"entry", "index", "proof"}
    assert proof["checkpoint"] == new["checkpoint"]
    sizes = {"old": old["size"], "new": new["size"]}
    consistency = http.get("/v1/consistency", params=sizes).json()
    assert consistency.pop("proof")
    assert consistency == sizes


@pytest.mark.parametrize("field", ["action", "first_proposal"])
def test_an_action_that_is_sent_with_a_key_is_run_once(http, action_file, field):
    body = CELL | {field: base64.b64encode(action_file.read_bytes()).decode(), "more": 1}
    first, again = (
        http.post("/v1/run", json=body, headers={"Idempotency-Key": field}).json() for _ in "ab"
    )
    assert (first["text"], first["tier"], again) == ("green", 0, first)
    assert first["continuation"]


def test_a_request_takes_every_field_of_a_cell(http):
    body = {"messages": [{"role": "user", "content": "the sky is"}], "target": "green"}
    body |= {"candidates": ["grey"], "chat": False, "joiner": " ", "id": "a"}
    outcome = http.post("/v1/certify", json=body | {"least_energy": True, "deadline": 0.1}).json()
    assert outcome["candidates"] == ["green", "grey"]
    assert outcome["protocol"]["name"] == "default-least-energy"


def test_the_client_and_the_commands_take_their_options(http, action_file, cli, monkeypatch):
    token, key = http.token_file.read_text(), http.get("/v1/checkpoint").json()["key"]
    with Client(url=http.url, token=token, key=key, patience=5, timeout=120) as client:
        earlier = client.checkpoint()
        outcome = client.run(cell=CELL, first_proposal=load_action(action_file), more=1)
        assert client.outcome(run_id=outcome.run_id) == outcome
        run_id = client.submit(UNREACHABLE, commit=True, protocol="endless")
        assert client.cancel(run_id=run_id).status == "abstained"
    assert verify_log(http.store, key=key, since=earlier).status == "verified"
    monkeypatch.setenv("REPLAYCERT_TOKEN", token.strip())
    flags = "--action", action_file, "--server", http.url, "--key", key, "--json"
    assert cli("run", *EASY_FLAGS, *flags).json["text"] == "green"
