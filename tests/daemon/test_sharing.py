"""How requests share the model, counted in rows through it and never in seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from replaycert import Client, Rule
from replaycert.engine.executor import Executor
from replaycert.engine.state import State
from replaycert.runtime.service import Service
from tests.daemon.serving import TOKEN, in_thread, until


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Service, "_slice_seconds", 0)
        patch.setattr("replaycert.engine.state.PREFILL_ROWS", 8)
        patch.setattr("replaycert.engine.reply.decoder.ROWS_AT_ONCE", 2)
        with in_thread(model, tmp_path_factory.mktemp("sharing") / "store") as connected:
            yield connected


@pytest.fixture
def passes(monkeypatch):
    """The length of each pass's prompt, and its rows. Passes wait while `may_go` is clear."""
    run = State.run

    class Passes(list):
        may_go = threading.Event()

    def counted(state, precision, ids, *arguments, **options):
        seen.append((len(state.prompt_ids), len(ids)))
        assert seen.may_go.wait(60)
        return run(state, precision, ids, *arguments, **options)

    seen = Passes()
    seen.may_go.set()
    monkeypatch.setattr(State, "run", counted)
    return seen


def chat(http, *texts, max_tokens=1):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    body = {"messages": messages, "max_tokens": max_tokens}
    return http.post("/v1/chat/completions", json=body).json()


def ends_before(http, passes, long_work):
    """Whether a short request that arrives just after the long work began is done before it."""
    passes.clear()
    passes.may_go.clear()
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(long_work)
        until(lambda: passes)
        short = pool.submit(chat, http, "a")
        until(lambda: "replaycert_queued 2" in http.get("/metrics").text)
        passes.may_go.set()
        assert short.result()["replaycert"]["status"] == "committed"
        long.result()
    prompts = [prompt for prompt, _ in passes]
    return prompts[::-1].index(short.result()["usage"]["prompt_tokens"]) > len(prompts) / 4


@pytest.mark.parametrize(("prompt", "tokens"), [(" sea" * 400, 1), ("the sun", 40)])
def test_a_short_request_passes_a_long_one(http, passes, prompt, tokens):
    assert ends_before(http, passes, lambda: chat(http, prompt, max_tokens=tokens))


def test_a_short_request_passes_the_commit_of_a_long_reply(http, passes):
    with Client(http.url, TOKEN) as client:
        rule = Rule(any_text=True, max_tokens=80)
        run_id = client.certify({"prompt": "the moon", "chat": True, "rule": rule}).run_id
        assert ends_before(http, passes, lambda: client.commit(run_id))
        assert client.outcome(run_id).status == "committed"


def test_a_later_turn_reads_only_what_is_new(http, passes):
    first = chat(http, " owl" * 200)["usage"]["prompt_tokens"]
    passes.clear()
    second = chat(http, " owl" * 200, "no", "the fox")["usage"]["prompt_tokens"]
    assert sum(rows for _, rows in passes) < 2 * (second - first) + 20 < first


def test_a_search_that_is_cancelled_is_an_error_and_no_refusal(http, passes):
    passes.may_go.clear()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(chat, http, " cat" * 100)
        [run_id] = until(http.service.ledger.store.open_runs)
        http.dispatcher.find(run_id).is_cancelled = True
        passes.may_go.set()
        assert answer.result()["error"]["type"] == "server_error"


def test_two_commits_of_one_run_replay_it_once(http, passes):
    cell = {"prompt": "a fox", "chat": True, "rule": {"any_text": True, "max_tokens": 20}}
    run_id = http.post("/v1/certify", json=cell).json()["run_id"]
    passes.clear()
    passes.may_go.clear()
    with ThreadPoolExecutor(2) as pool:
        commits = [pool.submit(http.post, "/v1/commit", json={"run_id": run_id}) for _ in "ab"]
        until(lambda: "replaycert_queued 2" in http.get("/metrics").text)
        passes.may_go.set()
        assert [each.result().json()["status"] for each in commits] == ["committed"] * 2
    assert sum(rows for _, rows in passes) == 2 * 20


def test_doubt_of_the_model_during_a_final_replay_leaves_the_certificate(http, monkeypatch):
    repeat = Executor.repeat

    def doubted(*arguments):
        http.dispatcher._distrust("weights")
        return repeat(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Executor, "repeat", doubted)
        assert "stays unspent" in chat(http, "a dog", max_tokens=5)["error"]["message"]
    until(lambda: http.get("/readyz").status_code == 200)
    [run_id] = http.service.ledger.store.ids(limit=1)
    assert http.service.outcome(run_id).status == "certified"


def test_a_cancel_stops_a_long_prompt_halfway(http, passes):
    passes.may_go.clear()
    with Client(http.url, TOKEN) as client, ThreadPoolExecutor(1) as pool:
        run_id = client.submit({"prompt": " dog" * 500, "target": "cat"})
        cancelled = pool.submit(client.cancel, run_id)
        until(lambda: http.dispatcher.find(run_id).is_cancelled)
        passes.may_go.set()
        assert cancelled.result().reason == "cancelled"
    assert len(passes) <= 2
