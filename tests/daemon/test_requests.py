import base64
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from replaycert import EvidenceError, verify_log
from replaycert.errors import StoreError
from replaycert.runtime.service import Service
from replaycert.tiers.objective import Objective
from tests.cells import EASY, GIVEN, PROMPT, UNREACHABLE, log_size
from tests.daemon.serving import BRIEF, in_thread, until
from tests.tiny import WORDS

CELL = EASY.to_dict()
HOPELESS = UNREACHABLE.to_dict() | {"protocol": "endless"}
LATER = {"Prefer": "respond-async"}


def problem(response):
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code


@pytest.mark.slow
def test_sixteen_clients_get_the_certificates_that_they_get_alone(http, runtime):
    cells = [
        {"prompt": f"{PROMPT} {WORDS[n % 3]}", "target": WORDS[n], "candidates": ["no"]}
        for n in range(16)
    ]
    bodies = [cell | {"protocol": "brief"} for cell in cells]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda body: http.post("/v1/certify", json=body).json(), bodies))
    assert sum(outcome["status"] == "certified" for outcome in together) >= 8
    for cell, outcome in zip(cells, together, strict=True):
        assert outcome | {"run_id": ""} == runtime.certify(cell, protocol=BRIEF).to_dict() | {
            "run_id": ""
        }


def test_of_sixteen_racing_commits_one_is_logged(http, store):
    body = {"run_id": http.post("/v1/certify", json=CELL).json()["run_id"]}
    size = log_size(store)
    with ThreadPoolExecutor(16) as pool:
        first, *others = pool.map(lambda _: http.post("/v1/commit", json=body).json(), range(16))
    assert (first["text"], others, log_size(store)) == ("green", [first] * 15, size + 1)
    assert http.get(f"/v1/runs/{body['run_id']}").json() == first
    assert 'outcomes_total{reason="",status="committed",tier="1"} 1.0' in http.get("/metrics").text


def test_an_action_goes_out_and_comes_back(http):
    found = http.post("/v1/certify", json=CELL).json()
    action = base64.b64encode(http.get(f"/v1/runs/{found['run_id']}/action").content).decode()
    assert http.post("/v1/run", json=CELL | {"action": action}).json()["action"] == found["action"]
    missed = http.post("/v1/run", json=UNREACHABLE.to_dict() | {"action": action})
    assert (missed.status_code, missed.json()["status"]) == (200, "rejected")
    assert problem(http.get(f"/v1/runs/{missed.json()['run_id']}/action")) == 404


def test_a_hopeless_search_holds_nobody_up_and_can_be_cancelled(http):
    submitted = http.post("/v1/run", json=HOPELESS, headers=LATER)
    assert submitted.status_code == 202
    where, run_id = submitted.headers["Location"], submitted.json()["run_id"]
    until(lambda: http.get(where).json()["updates"])
    assert http.post("/v1/run", json=CELL).json()["status"] == "committed"
    assert http.get(where).json()["status"] == "running"
    assert problem(http.post("/v1/commit", json={"run_id": run_id})) == 409
    cancelled = http.post(f"{where}/cancel").json()
    assert (cancelled["status"], cancelled["reason"]) == ("abstained", "cancelled")
    assert http.get(where).json() == http.post(f"{where}/cancel").json() == cancelled


@pytest.mark.slow
def test_every_request_has_a_deadline(model, store):
    with in_thread(model, store, deadline=0.2, max_deadline=5) as http:
        for body in (HOPELESS, HOPELESS | {"deadline": 1e-6}):
            late = http.post("/v1/run", json=body)
            assert (late.status_code, late.json()["reason"]) == (200, "deadline")
        assert problem(http.post("/v1/run", json=CELL | {"deadline": 6})) == 422


def test_an_idempotency_key(http, store):
    def post(path, body, key, **headers):
        return http.post(path, json=body, headers={"Idempotency-Key": key, **headers})

    first = post("/v1/certify", CELL, "a").json()
    post("/v1/commit", {"run_id": first["run_id"]}, "c")
    size = log_size(store)
    assert (post("/v1/certify", CELL, "a").json(), log_size(store)) == (first, size)
    assert problem(post("/v1/certify", GIVEN.to_dict(), "a")) == 422
    assert problem(post("/v1/run", CELL, "a")) == 422
    running = post("/v1/run", HOPELESS, "b", **LATER).json()
    assert problem(post("/v1/run", CELL, "b")) == 422
    assert problem(post("/v1/commit", {"run_id": running["run_id"]}, "c")) == 422
    with ThreadPoolExecutor(8) as pool:
        raced = list(pool.map(lambda _: post("/v1/run", CELL, "d"), range(8)))
    assert {(reply.status_code, reply.text) for reply in raced} == {(200, raced[0].text)}


def test_a_full_queue_answers_429_and_logs_nothing(model, store):
    with in_thread(model, store, queue=2) as http:
        places = [
            http.post("/v1/run", json=HOPELESS, headers=LATER).headers["Location"] for _ in "ab"
        ]
        refused = http.post("/v1/run", json=CELL)
        assert (problem(refused), refused.headers["Retry-After"]) == (429, "1")
        http.post(f"{places[0]}/cancel")
        assert http.post("/v1/run", json=CELL).status_code == 200
    assert verify_log(store).runs == {"abstained": 2, "committed": 1}


@pytest.mark.slow
@pytest.mark.parametrize("seen_by", ["a run", "the periodic rehash"])
def test_after_an_integrity_failure_it_is_not_ready_until_it_has_reloaded(
    seen_by, model, store, monkeypatch
):
    with in_thread(model, store, recheck=600 if seen_by == "a run" else 0.05) as http:
        pending = http.post("/v1/certify", json=CELL).json()["run_id"]
        reload, may_reload = http.service.reload, threading.Event()
        monkeypatch.setattr(http.service, "reload", lambda: may_reload.wait(60) and reload())
        weight = http.service._engine.backend.panels[0].bf16
        if seen_by == "a run":
            weight.mul_(2)
            assert http.post("/v1/run", json=CELL).json()["status"] == "failed_closed"
        else:
            weight.data.mul_(2)
        until(lambda: http.get("/readyz").status_code == 503)
        assert problem(http.post("/v1/commit", json={"run_id": pending})) == 503
        assert http.get("/healthz").status_code == 200
        may_reload.set()
        until(lambda: http.get("/readyz").status_code == 200)
        assert http.post("/v1/commit", json={"run_id": pending}).json()["status"] == "committed"


@pytest.mark.slow
def test_the_cache_keeps_its_budget_when_requests_arrive_together(model, store):
    with in_thread(model, store, cache_bytes=20_000) as http, ThreadPoolExecutor(8) as pool:
        cells = [{"prompt": f"{word} {PROMPT}", "target": "grey"} for word in WORDS[:8]]
        list(pool.map(lambda cell: http.post("/v1/certify", json=cell | {"deadline": 1}), cells))
        assert 0 < http.service.cached_bytes() <= 20_000


def test_a_reload_frees_the_model_first_and_one_that_fails_is_tried_again(
    http, monkeypatch, caplog
):
    def crash(*_):
        raise ZeroDivisionError(PROMPT)

    old = weakref.ref(http.service._engine.backend)
    with monkeypatch.context() as patch:
        patch.setattr(Objective, "answer", crash)
        patch.setattr("replaycert.daemon.dispatcher.UPKEEP_PAUSE_SECONDS", 0.05)
        patch.setattr("replaycert.runtime.runtime.load", lambda *_, **__: crash())
        assert problem(http.post("/v1/run", json=CELL)) == 500
        old().panels[0].bf16.mul_(2)
        assert http.post("/v1/run", json=CELL).json()["status"] == "failed_closed"
        until(lambda: "upkeep_failed" in caplog.text)
        assert (old(), PROMPT in caplog.text) == (None, False)
    until(lambda: http.get("/readyz").status_code == 200)
    assert http.post("/v1/run", json=CELL).json()["status"] == "committed"


def test_a_reload_refuses_other_weights(model, model_of, store, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with Service(folder, store=store) as service:
        service.reload()
        shutil.copy(f"{model_of(seed=1)}/model.safetensors", folder)
        with pytest.raises(EvidenceError, match="first loaded"):
            service.reload()


def test_a_run_whose_end_the_store_refused_is_closed_later(http, store, monkeypatch):
    def refuse(*_):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("replaycert.audit.open_run._close", refuse)
        assert problem(http.post("/v1/certify", json=CELL)) == 503
    until(lambda: verify_log(store).runs == {"certified": 1})


def test_a_run_whose_client_was_told_of_an_error_is_not_committed_later(model, store, monkeypatch):
    def refuse(*_):
        raise StoreError("the disk is full")

    with in_thread(model, store) as http:
        with monkeypatch.context() as patch:
            patch.setattr("replaycert.audit.open_run._close", refuse)
            assert problem(http.post("/v1/run", json=CELL)) == 503
        until(lambda: not http.service.ledger.store.index.open_runs())
        until(lambda: not http.dispatcher._unclosed)
    assert verify_log(store).runs == {"certified": 1}


@pytest.mark.parametrize(
    ("status", "request_parts"),
    [
        (401, {"headers": {"Authorization": ""}}),
        (401, {"headers": {"Authorization": "Bearer wrong"}}),
        (403, {"headers": {"Host": "evil.example"}}),
        (403, {"headers": {"Host": "evil.example@localhost"}}),
        (403, {"headers": {"Origin": "http://evil.example"}}),
        (413, {"content": b" " * (2**23 + 1)}),
        (413, {"content": iter([b" " * 2**20] * 9)}),
        (400, {"content": b'{"prompt": '}),
        (400, {"content": b'{"prompt": "\xff"}'}),
        (422, {"content": b"[" * 100_000}),
        (422, {"json": CELL | {"model": "gpt2"}}),
        (422, {"json": CELL | {"protocol": "/etc/hostname"}}),
        (422, {"json": CELL | {"action": "AAAA"}}),
        (422, {"json": CELL | {"target": ""}}),
    ],
)
def test_a_bad_request_gets_its_4xx_and_logs_nothing(status, request_parts, http, store):
    parts = request_parts if "headers" not in request_parts else request_parts | {"json": CELL}
    assert (problem(http.post("/v1/run", **parts)), log_size(store)) == (status, 0)


def test_only_the_health_routes_need_no_token(http):
    paths = [*http.get("/openapi.json").json()["paths"], "/openapi.json", "/nowhere"]
    codes = {path: http.get(path, headers={"Authorization": ""}).status_code for path in paths}
    assert {path: code for path, code in codes.items() if code != 401} == {
        "/healthz": 200,
        "/readyz": 200,
    }
