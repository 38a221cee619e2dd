"""Streams from the library, the client and the command line."""

import sys

import pytest
from msgspec.structs import replace

from replaycert import Client, EvidenceError
from replaycert.daemon import routes
from replaycert.daemon.request_handler import RequestHandler
from tests.daemon.serving import TOKEN, in_thread

TEXT = {"prompt": "the sky", "rule": {"never": ["~"], "max_tokens": 60}}
LONG = {"prompt": "the sky", "rule": {"never": ["~"], "max_tokens": 500}}
FLAGS = "--prompt", "the sky", "--never", "~", "--max-tokens", 40


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with in_thread(model, tmp_path_factory.mktemp("streams") / "store") as connected:
        yield connected


@pytest.fixture
def client(http):
    with Client(http.url, TOKEN) as opened:
        yield opened


@pytest.fixture(params=["library", "client"])
def either(request, http, client):
    return http.service if request.param == "library" else client


def test_a_stream_gives_the_text_of_a_plain_run_in_pieces(either, http):
    stream = either.stream(TEXT)
    texts = [piece.text for piece in stream]
    assert (len(texts) > 2, "".join(texts)) == (True, either.run(TEXT).text)
    assert stream.result() == http.service.outcome(stream.run_id)
    assert stream.result().status == "committed"


def test_leaving_the_loop_cancels_the_run(either, http):
    stream = either.stream(LONG)
    for piece in stream:
        first = piece.text
        break
    outcome = http.service.outcome(stream.run_id)
    assert (outcome.reason, outcome.released.startswith(first)) == ("cancelled", True)
    assert stream.result() == outcome


def test_a_stream_that_is_never_read_is_cancelled_by_its_block(either):
    with either.stream(LONG) as stream:
        pass
    assert stream.result().reason == "cancelled"


def test_a_client_takes_the_seed_that_the_daemon_drew(client):
    assert client.run(TEXT | {"sampling": {"temperature": 1}}).sampling.seed is not None


def test_a_client_gives_no_piece_after_a_gap_in_the_proofs(client, monkeypatch):
    prove_run = routes.prove_run

    def skipping(store, run_id, first):
        note, proofs = prove_run(store, run_id, first and first + 1)
        return note, replace(proofs, entries=proofs.entries[:1])

    monkeypatch.setattr(routes, "prove_run", skipping)
    with pytest.raises(EvidenceError, match="order"):
        next(iter(client.stream(TEXT)))


def test_a_client_gives_no_piece_of_another_request(client, monkeypatch):
    certify = RequestHandler.certify
    monkeypatch.setattr(
        RequestHandler,
        "certify",
        lambda self, asked, *rest: certify(self, replace(asked, prompt="a"), *rest),
    )
    with pytest.raises(EvidenceError, match="binding"):
        next(iter(client.stream(TEXT)))


@pytest.mark.parametrize("place", ["here", "server"])
def test_run_streams_with_its_flag_or_on_a_terminal(place, cli, model, http, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_TOKEN", TOKEN)
    flags = *FLAGS, *(("--model", model) if place == "here" else ("--server", http.url))
    text = cli("run", *flags, "--json").json["text"]
    assert cli("run", *flags).out.startswith("committed")
    assert cli("run", *flags, "--stream").out.startswith(f"{text}\n\ncommitted")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("run", *flags).out.startswith(f"{text}\n\n")
    assert cli("run", *flags, "--json", "--stream").code == 2
