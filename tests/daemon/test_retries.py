"""Clients that hang up and ask again, of one daemon or of two on a store."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from replaycert.audit.ledger import Ledger
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.chat import Conversation
from replaycert.daemon.queued_request import QueuedRequest
from replaycert.daemon.request_handler import RequestHandler
from replaycert.engine.decoding import Decoding
from replaycert.engine.executor import Executor
from replaycert.runtime.service import Service
from replaycert.wire.encoding import encode
from tests.cells import GIVEN, UNREACHABLE
from tests.daemon.serving import TOKEN, in_thread, until
from tests.daemon.test_hard_use import connection

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "the sky"}], "max_tokens": 3}
CELL = GIVEN.to_dict()
HOPELESS = UNREACHABLE.to_dict() | {"protocol": "endless"}
KEY = {"Idempotency-Key": "k"}
LATER = {"Prefer": "respond-async"}
STAGES = {
    "queued": (Service, "begin"),
    "searching": (Decoding, "advance"),
    "committing": (Executor, "repeat"),
}


@pytest.fixture
def second(http, model, store):
    with in_thread(model, store) as connected:
        yield connected


def sent(http, body, *headers):
    data = json.dumps(body)
    head = [f"POST {CHAT} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {TOKEN}", *headers]
    return connection(http, "\r\n".join([*head, f"Content-Length: {len(data)}", "", data]).encode())


def verdicts(http):
    store = http.service.ledger.store
    return [StoredRun.of(store, run_id).verdict for run_id in reversed(store.ids())]


def until_idle(http):
    until(lambda: "replaycert_queued 0" in http.get("/metrics").text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_nothing_is_committed_for_a_client_that_has_hung_up(http, hold, stage, stream):
    gate, abandoned = hold(*STAGES[stage]), hold(QueuedRequest, "abandon", may_go=True)
    with sent(http, ASK | {"stream": stream}):
        until(lambda: gate.calls)
    until(lambda: abandoned.calls and abandoned.calls[0][0].is_cancelled)
    gate.set()
    until_idle(http)
    [verdict] = verdicts(http)
    expected = {"queued": ["abstained"], "committing": ["certified"]}
    assert verdict.status in expected.get(stage, ["abstained", "certified"])
    assert f'status="{verdict.status}",tier="0"}} 1.0' in http.get("/metrics").text


def test_a_retry_waits_for_the_run_of_a_client_that_hung_up_with_a_key(http, hold):
    gate, repeats = hold(Executor, "_restore"), hold(RequestHandler, "_repeat", may_go=True)
    with sent(http, ASK, "Idempotency-Key: k"):
        until(lambda: gate.calls)
    until(lambda: 'code="499"' in http.get("/metrics").text)
    with ThreadPoolExecutor(1) as pool:
        retry = pool.submit(http.post, CHAT, json=ASK, headers=KEY)
        until(lambda: repeats.calls)
        gate.set()
        assert retry.result().json()["replaycert"]["status"] == "committed"
    assert len(verdicts(http)) == 1


@pytest.mark.parametrize(("route", "body"), [(CHAT, ASK), ("/v1/run", CELL)])
def test_a_second_daemon_waits_for_the_first(http, second, hold, route, body):
    gate, polls = hold(Executor, "_restore"), hold(RequestHandler, "follow", may_go=True)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(http.post, route, json=body, headers=KEY)
        until(lambda: gate.calls)
        repeat = pool.submit(second.post, route, json=body, headers=KEY)
        until(lambda: polls.calls)
        gate.set()
        assert repeat.result().json() == first.result().json()
    assert [verdict.status for verdict in verdicts(http)] == ["committed"]


def test_two_daemons_that_take_one_key_at_once_make_one_run(http, second, hold):
    gate = hold(Ledger, "start")
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(each.post, CHAT, json=ASK, headers=KEY) for each in (http, second)]
        until(lambda: len(gate.calls) == 2)
        gate.set()
        assert both[0].result().json() == both[1].result().json()
    assert [verdict.status for verdict in verdicts(http)] == ["committed"]
    assert [each.dispatcher.why_not_ready for each in (http, second)] == [None, None]


def test_a_repeat_shares_the_first_runs_cancel_and_a_later_one_begins_anew(http, second, hold):
    polls = hold(RequestHandler, "follow", may_go=True)
    first = http.post("/v1/run", json=HOPELESS, headers=KEY | LATER)
    for daemon in (http, second):
        again = daemon.post("/v1/run", json=HOPELESS, headers=KEY | LATER)
        assert (again.status_code, again.json()) == (202, first.json())
    late = second.post("/v1/run", json=HOPELESS | {"deadline": 0.01}, headers=KEY)
    assert (late.status_code, "another daemon" in late.text) == (503, True)
    polls.calls.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(second.post, "/v1/run", json=HOPELESS, headers=KEY)
        until(lambda: polls.calls)
        cancelled = http.post(f"{first.headers['Location']}/cancel")
        assert waiting.result().json() == cancelled.json()
    anew = second.post("/v1/run", json=HOPELESS, headers=KEY | LATER)
    assert (anew.status_code, anew.json() != first.json()) == (202, True)


def test_a_repeat_takes_over_when_the_first_runs_process_ends(http, model, store, hold):
    begun = hold(Service, "begin", may_go=True)
    run_id = http.post(CHAT, json=ASK, headers=KEY).json()["id"]
    [(_, request, _, _)] = begun.calls
    with (
        Service(model, store=store.with_name("b"), key_file=store / "signing.key") as first,
        in_thread(model, store.with_name("b"), key_file=store / "signing.key") as other,
        ThreadPoolExecutor(1) as pool,
    ):
        first.begin(request, run_id, 60)
        polls = hold(RequestHandler, "follow", may_go=True)
        waiting = pool.submit(other.post, CHAT, json=ASK, headers=KEY)
        until(lambda: polls.calls)
        first.ledger._owner._lock.release()  # as the system does for a process that is killed
        assert waiting.result().status_code == 200
        assert [each.reason for each in verdicts(other)] == ["interrupted", "unsteered"]


def test_a_key_whose_run_missed_its_deadline_begins_a_new_run_once(http):
    late = http.post(CHAT, json=ASK | {"deadline": 1e-9}, headers=KEY)
    assert (late.status_code, late.headers["Retry-After"]) == (503, "2")
    first, again = (http.post(CHAT, json=ASK, headers=KEY).json() for _ in "ab")
    assert first == again
    assert [verdict.reason for verdict in verdicts(http)] == ["deadline", "unsteered"]


def copy_from_format_2(ledger, prefix, key):
    """Logs a stored run again, under the id that its release gave to the first run of a key."""
    run_id = ledger.derive(encode(("run", key, 0)))[:16].hex()
    with closing(Store(Path(__file__).parents[1] / "fixtures/v2/store")) as old:
        entries = [replace(each, run_id=run_id) for each in StoredRun.find(old, prefix).entries]
        blobs = dict(old.select("SELECT digest, data FROM blobs"))
    with ledger.store.transaction():
        ledger.store.append(ledger._signer, entries, blobs)
    return run_id


def test_a_key_from_an_earlier_release_names_its_run_and_begins_no_other(http):
    run_id = copy_from_format_2(http.service.ledger, "acf83836", "k")
    for route, body, status in (("/v1/run", CELL, 422), (CHAT, ASK, 400)):
        refused = http.post(route, json=body, headers=KEY)
        assert (refused.status_code, f"GET /v1/runs/{run_id}" in refused.text) == (status, True)
    assert http.get(f"/v1/runs/{run_id}").json()["text"] == "green"
    assert len(verdicts(http)) == 1


def test_a_certificate_from_an_earlier_release_is_refused_with_the_way_on(http):
    run_id = copy_from_format_2(http.service.ledger, "c36e885a", "k")
    refused = http.post("/v1/commit", json={"run_id": run_id})
    assert (refused.status_code, "Certify its action afresh" in refused.text) == (422, True)


@pytest.mark.parametrize("route", ["/v1/run", "/v1/certify"])
def test_health_is_answered_while_a_body_is_checked(http, hold, route):
    gate = hold(Conversation, "check")
    with ThreadPoolExecutor(1) as pool:
        body = {"messages": ASK["messages"], "rule": {"any_text": True, "max_tokens": 1}}
        answer = pool.submit(http.post, route, json=body)
        until(lambda: gate.calls)
        assert http.get("/healthz", timeout=5).status_code == 200
        gate.set()
        assert answer.result().status_code == 200
