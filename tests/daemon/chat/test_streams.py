import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import openai
import pytest

from replaycert import StoreError, load_protocol
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.daemon.chat import delivery
from tests.daemon.serving import chat_client, in_process, in_thread, until

ASK = {"model": "any", "messages": [{"role": "user", "content": "the sky"}], "stream": True}
SHORT = ASK | {"max_tokens": 4}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    patient = load_protocol("default").extend(
        name="patient", tiers=[{"finder": "random-stride", "budget": 10_000}] * 3
    )
    with in_thread(model, tmp_path_factory.mktemp("streams") / "store", first=patient) as connected:
        yield connected


def test_only_comments_leave_until_the_commit_is_durable(http, monkeypatch):
    reached, may_commit, commit = threading.Event(), threading.Event(), Ledger.commit

    def held(*arguments):
        reached.set()
        assert may_commit.wait(60)
        commit(*arguments)

    monkeypatch.setattr(Ledger, "commit", held)
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    with http.stream("POST", "/v1/chat/completions", json=SHORT) as response:
        lines, waited = filter(None, response.iter_lines()), 0
        while waited < 20:
            assert next(lines) == ": certifying"
            waited += reached.is_set()
        may_commit.set()
        events = [line for line in lines if not line.startswith(":")]
    assert ('"content"' in events[1], events[-1]) == (True, "data: [DONE]")


def test_a_commit_that_cannot_be_written_is_an_error_and_no_text(http, monkeypatch):
    def fails(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr(Ledger, "commit", fails)
    with chat_client(http) as client, pytest.raises(openai.APIError, match="log cannot be"):
        next(client.chat.completions.create(**SHORT))


def test_a_deadline_that_passes_after_the_status_was_sent_is_an_error_event(http, monkeypatch):
    monkeypatch.setattr(delivery, "SHORT_DEADLINE_SECONDS", 0)
    with chat_client(http) as client:
        stream = client.chat.completions.create(**SHORT, extra_body={"deadline": 1e-9})
        with pytest.raises(openai.APIError, match="deadline"):
            next(stream)


def test_a_client_that_hangs_up_stops_its_run(http):
    store, endless = http.service.ledger.store, ASK | {"structured_outputs": {"regex": "~{200}"}}
    with http.stream("POST", "/v1/chat/completions", json=endless):
        [run_id] = until(store.open_runs)
    assert until(lambda: StoredRun.of(store, run_id).verdict).reason == "cancelled"


@pytest.mark.slow
def test_a_kill_leaves_no_client_with_text_that_the_log_lacks(model, store):
    heard = {}

    def keep_streaming(tokens):
        with chat_client(http) as client, suppress(openai.APIConnectionError):
            while True:
                for chunk in client.chat.completions.create(**ASK, max_tokens=tokens):
                    if text := chunk.choices[0].delta.content:
                        heard[chunk.id] = heard.get(chunk.id, "") + text

    with in_process(model, store) as http, ThreadPoolExecutor(4) as pool:
        streams = pool.map(keep_streaming, (1, 2, 5, 9))
        until(lambda: len(heard) > 10)
        with http.stream("POST", "/v1/chat/completions", json=ASK | {"max_tokens": 500}):
            until(lambda: http.get("/v1/runs?status=open").json()["runs"])
            http.process.kill()
        list(streams)
    with closing(Store(store)) as opened:
        assert {run_id: StoredRun.of(opened, run_id).release.text for run_id in heard} == heard
