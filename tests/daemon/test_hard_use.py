"""Clients that are silent, slow or greedy, stores that fail, and what orchestrators do."""

import json
import resource
import shutil
import socket
import sqlite3
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest

from replaycert import verify_log
from replaycert.audit.store import DATABASE
from replaycert.daemon import store_watch
from tests.audit.test_damaged_stores import replace_by_rename
from tests.cells import EASY, GIVEN, log_size
from tests.daemon.serving import TOKEN, connect, in_process, in_thread, until
from tests.runtime.test_hard_use import LONG, OTHER, starve

CELL = GIVEN.to_dict()
CHAT = {"messages": [{"role": "user", "content": "the sky"}], "max_tokens": 2}


def connection(http, sent=b""):
    opened = socket.create_connection(("127.0.0.1", urlsplit(http.url).port), timeout=30)
    opened.sendall(sent)
    return opened


def until_closed(opened):
    received = b""
    try:
        while part := opened.recv(2**16):
            received += part
    except ConnectionResetError:
        pass
    return received


def test_a_connection_that_asks_nothing_is_closed_and_one_that_waits_is_not(http, monkeypatch):
    monkeypatch.setattr("replaycert.daemon.connections.SILENT_SECONDS", 0.2)
    whole = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    for sent in (b"", whole[:20], whole + whole[:20]):
        with connection(http, sent) as opened:
            assert (b"200 OK" in until_closed(opened)) == (whole in sent)
    slow = {"prompt": "a", "target": "~|^~|^", "protocol": "endless", "deadline": 0.6}
    assert http.post("/v1/run", json=slow, timeout=30).json()["reason"] == "deadline"


def test_stalled_bodies_are_few_and_keep_no_small_request_out(model, store):
    head = "POST /v1/run HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2000000\r\n"
    stalled = f"{head}Authorization: Bearer {TOKEN}\r\n\r\n".encode() + b" " * 100_000
    large = json.dumps(CELL) + " " * 100_000
    with in_thread(model, store, queue=2) as http:
        with connection(http, stalled), connection(http, stalled):
            until(lambda: http.post("/v1/run", content=large).status_code == 429)
            assert http.post("/v1/run", json=CELL).json()["status"] == "committed"
        until(lambda: http.post("/v1/run", content=large).status_code == 200)


def test_a_long_target_is_refused_before_it_is_logged(model, store):
    with in_thread(model, store, max_rows=512) as http:
        refused = http.post("/v1/run", json=LONG.to_dict())
    assert (refused.status_code, log_size(store)) == (422, 0)
    assert "--max-rows is 512" in refused.text


def test_running_out_of_memory_reloads_nothing(http, monkeypatch):
    certified = http.post("/v1/certify", json=EASY.to_dict()).json()
    starve(monkeypatch, len(certified["prompt_ids"]))
    assert http.post("/v1/run", json=CELL).json()["reason"] == "memory"
    assert http.post("/v1/commit", json={"run_id": certified["run_id"]}).status_code == 503
    assert http.post("/v1/run", json=OTHER.to_dict()).json()["status"] == "committed"
    assert "reloads_total 0.0" in http.get("/metrics").text


def test_it_follows_a_database_that_is_replaced_and_stops_at_one_that_was_put_back(
    http, store, tmp_path
):
    def readiness():
        return http.get("/readyz").status_code

    commit = {"run_id": http.post("/v1/certify", json=CELL).json()["run_id"]}
    shutil.copy(store / DATABASE, tmp_path / "before")
    replace_by_rename(tmp_path / "before", store)
    assert http.post("/v1/commit", json=commit).json()["status"] == "committed"
    shutil.copy(store / DATABASE, tmp_path / "after")

    replace_by_rename(tmp_path / "before", store)
    until(lambda: readiness() == 503)
    for route, body in (("commit", commit), ("run", CELL), ("chat/completions", CHAT)):
        refused = http.post(f"/v1/{route}", json=body)
        assert (refused.status_code, "lost entries" in refused.text) == (503, True)
    replace_by_rename(tmp_path / "after", store)
    until(lambda: readiness() == 200)
    assert http.post("/v1/run", json=CELL).json()["status"] == "committed"
    assert verify_log(store).runs == {"committed": 2}


def test_health_is_asked_by_any_address_and_by_head(http):
    for path in ("/healthz", "/readyz"):
        assert http.get(path, headers={"Host": "10.1.2.3:8765"}).status_code == 200
        assert (http.head(path).status_code, http.head(path).content) == (200, b"")
    assert http.get("/metrics", headers={"Host": "10.1.2.3:8765"}).status_code == 403
    assert http.head("/v1/checkpoint", headers={"Authorization": ""}).status_code == 401


def test_one_key_serves_one_route(http):
    commit = {"run_id": http.post("/v1/certify", json=CELL).json()["run_id"]}
    as_chat = {"messages": CHAT["messages"], "rule": {"max_tokens": 2, "any_text": True}}
    bodies = {"certify": as_chat, "run": as_chat, "commit": commit, "chat/completions": CHAT}
    for first in bodies:
        key = {"Idempotency-Key": first}
        assert http.post(f"/v1/{first}", json=bodies[first], headers=key).status_code == 200
        for route, body in bodies.items():
            again = http.post(f"/v1/{route}", json=body, headers=key)
            assert ("Idempotency-Key was used" in again.text) == (route != first), (first, route)


def test_an_error_does_not_echo_a_huge_key(http):
    for route in ("run", "chat/completions"):
        assert len(http.post(f"/v1/{route}", json={"k" * 2_000_000: 1}).content) < 2000


@pytest.mark.slow
def test_a_flood_of_connections_and_a_full_disk_leave_it_honest(model, store):
    own = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(own[0], 2048), own[1]))
    with in_process(model, store) as http:
        resource.prlimit(http.process.pid, resource.RLIMIT_NOFILE, (1256, 1256))
        with ExitStack() as stack:
            asked = stack.enter_context(
                connection(http, b"HEAD /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
            )
            assert asked.recv(2**16).endswith(b"\r\n\r\n")
            flood = [stack.enter_context(connection(http)) for _ in range(1500)]
            assert until_closed(flood[0]) == b""
            asked.sendall(b"HEAD /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
            assert asked.recv(2**16).startswith(b"HTTP/1.1 200")
            with closing(connect(http.url, http.token_file.read_text().strip())) as newcomer:
                assert newcomer.post("/v1/run", json=CELL).json()["status"] == "committed"

        full = (store / DATABASE).stat().st_size, resource.RLIM_INFINITY
        resource.prlimit(http.process.pid, resource.RLIMIT_FSIZE, full)
        assert http.post("/v1/run", json=EASY.to_dict()).status_code == 503
        assert http.get("/readyz").status_code == 503
        resource.prlimit(http.process.pid, resource.RLIMIT_FSIZE, (full[1], full[1]))
        until(lambda: http.get("/readyz").status_code == 200)
        events = [json.loads(line)["event"] for line in http.log.read_text().splitlines()]
    assert (events.count("store_failed"), events.count("store_recovered")) == (1, 1)
    assert "library_message" not in events


def test_a_busy_store_is_a_fault_only_once_that_has_lasted(ledger, store, monkeypatch):
    watch = store_watch.StoreWatch(ledger)
    monkeypatch.setattr(store_watch, "SECONDS_BETWEEN_TRIALS", 0)
    with closing(sqlite3.connect(store / DATABASE)) as other:
        other.execute("BEGIN EXCLUSIVE")
        watch.look()
        assert watch.fault is None
        monkeypatch.setattr(store_watch, "BUSY_SECONDS", 0)
        watch.look()
        assert watch.fault
    watch.look()
    assert watch.fault is None
