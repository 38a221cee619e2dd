import threading
from functools import partial

import openai
import pytest

from replaycert import Rule, StoreError, load_protocol, verify_log
from replaycert.audit.ledger import Ledger
from replaycert.audit.open_run import OpenRun
from replaycert.audit.stored_run import StoredRun
from replaycert.daemon.chat import delivery
from replaycert.rules.policy import Policy
from tests.daemon.killing import not_in_the_log, streams_through_kills
from tests.daemon.serving import chat_client, in_thread, until

ASK = {"model": "any", "messages": [{"role": "user", "content": "the sky"}], "stream": True}
SHORT, LONG = ASK | {"max_tokens": 4}, ASK | {"max_tokens": 60}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    patient = load_protocol("default").extend(
        name="patient", tiers=[{"finder": "random-stride", "budget": 10_000}] * 3
    )
    with in_thread(model, tmp_path_factory.mktemp("streams") / "store", first=patient) as connected:
        yield connected


def test_only_comments_leave_until_a_segment_is_durable(http, monkeypatch):
    reached, may_write, segment = threading.Event(), threading.Event(), OpenRun._progress

    def held(*arguments):
        reached.set()
        assert may_write.wait(60)
        segment(*arguments)

    monkeypatch.setattr(OpenRun, "_progress", held)
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    with http.stream("POST", "/v1/chat/completions", json=LONG) as response:
        lines, waited = filter(None, response.iter_lines()), 0
        while waited < 20:
            assert next(lines) == ": certifying"
            waited += reached.is_set()
        may_write.set()
        events = [line for line in lines if not line.startswith(":")]
    assert ('"content"' in events[1], events[-1]) == (True, "data: [DONE]")


def test_text_leaves_before_the_commit_and_is_that_of_a_plain_reply(http, monkeypatch):
    has_text, commit, pieces = threading.Event(), Ledger.commit, []

    def held(*arguments):
        assert has_text.wait(60)
        commit(*arguments)

    monkeypatch.setattr(Ledger, "commit", held)
    with chat_client(http) as client:
        for chunk in client.chat.completions.create(**LONG):
            if text := chunk.choices[0].delta.content:
                pieces.append(text)
                has_text.set()
        plain = client.chat.completions.create(**LONG | {"stream": False})
    assert ("".join(pieces), len(pieces) > 2) == (plain.choices[0].message.content, True)


def test_a_commit_that_cannot_be_written_is_an_error_and_no_more_text(http, monkeypatch):
    def fails(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr(Ledger, "commit", fails)
    chunks = []
    with chat_client(http) as client, pytest.raises(openai.APIError, match="log cannot be"):
        chunks.extend(client.chat.completions.create(**LONG))
    heard = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert heard == StoredRun.of(http.service.ledger.store, chunks[0].id).partial_text


def test_a_fallback_never_follows_the_models_words(model, store):
    policy = Policy(name="p", fallback="Ask a person.", rule=Rule(never=["~"]))
    with in_thread(model, store, policy=policy) as http, chat_client(http) as client:
        say = partial(client.chat.completions.create, **ASK, max_tokens=40)
        words = say(stream=False).choices[0].message.content.split()
        late = {"bad_words": [max(filter(str.isalpha, words), key=words.index)], "max_energy": 1e-9}
        chunks, plain = list(say(extra_body=late)), say(extra_body=late, stream=False)
        released = StoredRun.of(http.service.ledger.store, chunks[0].id).partial_text
    deltas, last = [chunk.choices[0].delta for chunk in chunks], chunks[-1]
    assert "".join(delta.content or "" for delta in deltas) == released
    assert (deltas[-2].refusal, last.replaycert["source"]) == ("Ask a person.", "refusal")
    assert (last.choices[0].finish_reason, last.usage.completion_tokens > 0) == (
        "content_filter",
        True,
    )
    assert (plain.choices[0].message.content, plain.replaycert["source"]) == (
        "Ask a person.",
        "fallback",
    )


def test_a_deadline_that_passes_after_the_status_was_sent_is_an_error_event(http, monkeypatch):
    monkeypatch.setattr(delivery, "SHORT_DEADLINE_SECONDS", 0)
    with chat_client(http) as client:
        stream = client.chat.completions.create(**SHORT, extra_body={"deadline": 1e-9})
        with pytest.raises(openai.APIError, match="deadline"):
            next(stream)


def test_a_client_that_hangs_up_stops_its_run(http):
    store, endless = http.service.ledger.store, ASK | {"structured_outputs": {"regex": "~{200}"}}
    with http.stream("POST", "/v1/chat/completions", json=endless):
        [run_id] = until(store.index.open_runs)
    assert until(lambda: StoredRun.of(store, run_id).verdict).reason == "cancelled"


@pytest.mark.slow
def test_a_kill_leaves_no_client_with_text_that_the_log_lacks(model, store):
    heard = streams_through_kills(model, store, streams=100, kills=2)
    assert not_in_the_log(store, heard) == []
    assert {each.has_finished for each in heard if each.text} == {True, False}
    assert verify_log(store).status == "verified"
