"""Each segment gets from the log to whoever waits for it."""

import asyncio
import threading
import time
from functools import partial

import pytest

from replaycert import Rule, Sampling
from replaycert.audit.ledger import Ledger
from replaycert.audit.stored_run import StoredRun
from replaycert.client.messages import CertifyAndCommit
from replaycert.daemon.waiting import PendingOutcome
from tests.daemon.serving import SENT, in_thread

LONG = {"prompt": "the sky", "rule": Rule(never=("~",), max_tokens=60)}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with in_thread(model, tmp_path_factory.mktemp("pieces") / "store") as connected:
        yield connected


def pending(http, key=None, **fields):
    submit = partial(
        http.handler.certify, CertifyAndCommit(**fields), key, time.monotonic(), http.operator, SENT
    )
    return PendingOutcome(http.handler, submit)


def streamed(waiting, on_piece=lambda piece: None):
    async def follow():
        pieces = []
        async for piece in waiting.pieces():
            pieces.append(piece)
            on_piece(piece)
        return pieces, await waiting.outcome()

    return asyncio.run(follow())


def test_pieces_come_before_the_commit_and_join_into_the_outcome(http, monkeypatch):
    has_a_piece, commit = threading.Event(), Ledger.commit

    def held(*arguments):
        assert has_a_piece.wait(60)
        commit(*arguments)

    monkeypatch.setattr(Ledger, "commit", held)
    waiting = pending(http, **LONG, sampling=Sampling(top_logprobs=2))
    pieces, outcome = streamed(waiting, lambda _: has_a_piece.set())
    assert (outcome.status, outcome.released, len(pieces) > 2) == ("committed", None, True)
    assert "".join(piece.text for piece in pieces) == outcome.text
    assert tuple(token.id for piece in pieces for token in piece.tokens) == outcome.reply_ids
    assert tuple(each for piece in pieces for each in piece.logprobs) == outcome.logprobs
    sizes = [len(step) for piece in pieces for step in piece.alternatives]
    assert sizes == [2] * len(outcome.reply_ids)


def test_a_retry_gets_the_same_pieces_from_a_live_run_and_a_stored_one(http):
    first, live = pending(http, "again", **LONG), pending(http, "again", **LONG)
    found = streamed(first)
    assert streamed(live) == found == streamed(pending(http, "again", **LONG))


def test_a_target_is_one_piece(http):
    pieces, outcome = streamed(pending(http, prompt="the sky", target="red"))
    assert [piece.text for piece in pieces] == [outcome.text] == ["red"]


def test_a_run_that_is_cut_off_says_what_it_had_released(http):
    waiting = pending(http, prompt="the sky", rule=Rule(never=("~",), max_tokens=200))
    pieces, outcome = streamed(waiting, lambda _: waiting.abandon())
    assert (outcome.status, outcome.text) == ("abstained", None)
    logged = StoredRun.of(http.handler.store, outcome.run_id).partial_text
    assert "".join(piece.text for piece in pieces) == outcome.released == logged
