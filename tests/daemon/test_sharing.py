"""How requests share the model, counted in passes and rows and never in seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from replaycert import Client, Rule, verify_log
from replaycert.engine.executor import Executor
from replaycert.engine.portable import PortableBackend
from replaycert.kernels.records import SLOTS
from replaycert.runtime import run
from replaycert.runtime.service import Service
from replaycert.tiers.registry import FINDERS
from tests.cells import EASY, UNREACHABLE, gives_up
from tests.daemon.serving import TOKEN, in_thread, until
from tests.tiny import WORDS

HOPELESS = UNREACHABLE.to_dict() | {"protocol": "endless"}
LARGE = {"prompt": " dog" * 500, "target": "cat"}
LATER = {"Prefer": "respond-async"}
NEIGHBOURS = [
    EASY.to_dict(),
    {"prompt": "the sky is", "chat": True, "rule": {"never": ["grey"], "max_tokens": 40}},
    {"prompt": "an owl", "chat": True, "rule": {"any_text": True, "max_tokens": 40}},
]


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with in_thread(model, tmp_path_factory.mktemp("sharing") / "store", queue=80) as connected:
        yield connected


@pytest.fixture
def passes(http, monkeypatch):
    """For each pass, how many rows it ran, and for how many runs."""
    honest, seen = PortableBackend.run, []

    def counted(backend, shares, threads):
        seen.append((sum(rows for _, rows in shares), scheduler_of(http).runs_in_a_pass))
        honest(backend, shares, threads)

    monkeypatch.setattr(PortableBackend, "run", counted)
    return seen


def scheduler_of(http):
    return http.service._engine.scheduler


@contextmanager
def together(http, asking):
    """No pass runs until the block has ended, and so many runs have asked for rows."""
    with scheduler_of(http).between_passes:
        yield
        until(lambda: len(scheduler_of(http)._requests) >= asking)


def chat(http, *texts, max_tokens=1):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    body = {"messages": messages, "max_tokens": max_tokens}
    return http.post("/v1/chat/completions", json=body).json()


def outcome_of(http, body):
    return http.post("/v1/run", json=body).json() | {"run_id": None}


@pytest.mark.parametrize("clients", [8, pytest.param(80, marks=pytest.mark.slow)])
def test_clients_decode_in_the_same_passes_and_get_what_they_get_alone(http, passes, clients):
    def ask(number):
        prompt = f"{WORDS[number % 10]} {WORDS[number // 10]} is"
        return outcome_of(http, {"prompt": prompt, "rule": {"any_text": True, "max_tokens": 12}})

    with ThreadPoolExecutor(clients) as pool, together(http, clients):
        asked = [pool.submit(ask, number) for number in range(clients)]
    assert max(runs for _, runs in passes) == clients
    assert [each.result() for each in asked[:8]] == [ask(number) for number in range(8)]


def test_a_short_request_ends_while_a_long_prompt_is_being_read(http, monkeypatch):
    def noted(*arguments):
        order.append(len(arguments[0].state.prompt_ids))
        return repeat(*arguments)

    order, repeat = [], Executor.repeat
    monkeypatch.setattr(Executor, "repeat", noted)
    monkeypatch.setattr("replaycert.engine.scheduler.ROWS_BESIDE_OTHERS", 2)
    monkeypatch.setattr("replaycert.engine.scheduler.ROWS_ALONE", 2)
    monkeypatch.setattr("replaycert.engine.scheduler.LEAST_SHARE", 1)
    with ThreadPoolExecutor(2) as pool, together(http, 2):
        pool.submit(chat, http, " sea" * 500)
        until(lambda: scheduler_of(http)._requests)
        pool.submit(chat, http, "a")
    assert order[0] < 500 < order[1]


def test_a_request_ends_during_the_commit_of_a_long_reply(http, monkeypatch):
    def after_another(executor, *arguments):
        if executor.subject.rule.max_tokens == 80:
            assert chat(http, "a")["replaycert"]["status"] == "committed"
        return repeat(executor, *arguments)

    repeat = Executor.repeat
    monkeypatch.setattr(Executor, "repeat", after_another)
    with Client(http.url, TOKEN) as client:
        rule = Rule(any_text=True, max_tokens=80)
        run_id = client.certify({"prompt": "the moon", "chat": True, "rule": rule}).run_id
        assert client.commit(run_id).status == "committed"


def test_a_later_turn_reads_only_what_is_new(http, passes):
    first = chat(http, " owl" * 200)["usage"]["prompt_tokens"]
    passes.clear()
    second = chat(http, " owl" * 200, "no", "the fox")["usage"]["prompt_tokens"]
    assert sum(rows for rows, _ in passes) < 2 * (second - first + SLOTS) + 20 < first


def test_a_search_that_is_cancelled_is_an_error_and_no_refusal(http):
    with ThreadPoolExecutor(1) as pool, together(http, 0):
        answer = pool.submit(chat, http, " cat" * 100)
        [run_id] = until(http.service.ledger.store.index.open_runs)
        http.dispatcher.find(run_id).cancel()
    assert answer.result()["error"]["type"] == "server_error"


def test_two_commits_of_one_run_replay_it_once(http, passes):
    cell = {"prompt": "a fox", "chat": True, "rule": {"any_text": True, "max_tokens": 20}}
    run_id = http.post("/v1/certify", json=cell).json()["run_id"]
    passes.clear()
    with ThreadPoolExecutor(2) as pool, together(http, 1):
        commits = [pool.submit(http.post, "/v1/commit", json={"run_id": run_id}) for _ in "ab"]
        until(lambda: "replaycert_queued 2" in http.get("/metrics").text)
    assert [each.result().json()["status"] for each in commits] == ["committed"] * 2
    assert sum(rows for rows, _ in passes) == 20


@pytest.mark.parametrize("route", ["run", "commit"])
def test_doubt_of_the_model_during_a_final_replay_leaves_the_certificate(http, route, monkeypatch):
    def doubted(*arguments):
        http.dispatcher._distrust("weights")
        return repeat(*arguments)

    body, repeat = EASY.to_dict(), Executor.repeat
    if route == "commit":
        body = {"run_id": http.post("/v1/certify", json=body).json()["run_id"]}
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "repeat", doubted)
        refused = http.post(f"/v1/{route}", json=body)
    assert (refused.status_code, "stays uncommitted" in refused.text) == (503, True)
    until(lambda: http.get("/readyz").status_code == 200)
    [run_id] = http.service.ledger.store.ids(limit=1)
    assert http.service.outcome(run_id).status == "certified"


def test_a_cancel_stops_a_long_prompt_halfway(http, passes, monkeypatch):
    def cancelling(*arguments):
        [run_id] = http.service.ledger.store.index.open_runs()
        http.dispatcher.find(run_id).cancel()
        counted(*arguments)

    counted = PortableBackend.run
    monkeypatch.setattr(PortableBackend, "run", cancelling)
    assert outcome_of(http, LARGE)["reason"] == "cancelled"
    assert sum(rows for rows, _ in passes) < 500


def test_no_pass_runs_during_a_rehash_and_a_busy_daemon_still_makes_them(model, store, monkeypatch):
    def hashed(backend):
        before = len(passed)
        digest = hash_memory(backend)
        threading.Event().wait(0.02)
        during.append(len(passed) - before)
        return digest

    passed, during, hash_memory, honest = [], [], PortableBackend.hash_memory, PortableBackend.run
    with in_thread(model, store, recheck=0.01) as http:
        where = http.post("/v1/run", json=HOPELESS, headers=LATER).headers["Location"]
        monkeypatch.setattr(PortableBackend, "run", lambda *all: passed.append(honest(*all)))
        monkeypatch.setattr(PortableBackend, "hash_memory", hashed)
        until(lambda: len(during) >= 3 and passed)
        assert (set(during), http.get(where).json()["status"]) == ({0}, "running")


def test_only_a_request_that_does_not_fit_beside_the_others_waits(http, monkeypatch):
    monkeypatch.setattr(Service, "shared_bytes", 200_000)
    where = http.post("/v1/run", json=HOPELESS, headers=LATER).headers["Location"]
    waiting = http.post("/v1/run", json=LARGE | {"protocol": "brief"}, headers=LATER)
    assert outcome_of(http, EASY.to_dict())["status"] == "committed"
    late = outcome_of(http, LARGE | {"deadline": 0.2})
    assert (late["reason"], late["tier"]) == ("deadline", 0)
    assert not http.dispatcher.find(waiting.json()["run_id"]).job.has_begun
    http.post(f"{where}/cancel")
    until(lambda: http.get(waiting.headers["Location"]).json()["status"] != "running")
    assert http.get(waiting.headers["Location"]).json()["reason"] not in ("deadline", "cancelled")


def cancelled_in_a_shared_pass(http, patch):
    def cancelling(backend, shares, threads):
        honest(backend, shares, threads)
        if reads_large(shares):
            http.dispatcher.find(http.victim).cancel()

    honest = PortableBackend.run
    patch.setattr(PortableBackend, "run", cancelling)
    return "cancelled"


def a_pass_raises(http, patch, error=ZeroDivisionError):
    def raising(backend, shares, threads):
        if reads_large(shares):
            raise error
        honest(backend, shares, threads)

    honest = PortableBackend.run
    patch.setattr(PortableBackend, "run", raising)
    return "interrupted"


def a_pass_runs_out_of_memory(http, patch):
    a_pass_raises(http, patch, MemoryError)
    return "memory"


def its_finder_raises(http, patch):
    def raising(probe, budget):
        raise ZeroDivisionError
        yield

    patch.setitem(FINDERS, "adam", raising)
    return "interrupted"


def it_is_larger_than_the_kv_cache(http, patch):
    patch.setattr(Service, "shared_bytes", 2**30)
    patch.setattr(scheduler_of(http), "capacity", 100_000)
    patch.setitem(FINDERS, "adam", gives_up)
    return "exhausted"


def it_is_larger_than_what_is_free(http, patch):
    patch.setattr(run, "SMALL_SEARCH_BYTES", 0)
    patch.setattr(run, "free_bytes", lambda device: 0)
    return "memory"


def reads_large(shares):
    return [work for work, _ in shares if hasattr(work, "rows") and len(work.rows.ids) > 400]


@pytest.mark.parametrize(
    "trouble",
    [
        cancelled_in_a_shared_pass,
        a_pass_raises,
        a_pass_runs_out_of_memory,
        its_finder_raises,
        it_is_larger_than_the_kv_cache,
        it_is_larger_than_what_is_free,
    ],
)
def test_one_runs_trouble_harms_no_other_in_its_batch(http, trouble, monkeypatch):
    def reloads():
        return [line for line in http.get("/metrics").text.splitlines() if "reloads_total" in line]

    alone, before = [outcome_of(http, body) for body in NEIGHBOURS], reloads()
    http.service._engine.forget()
    asking = len(NEIGHBOURS) + (0 if trouble is it_is_larger_than_what_is_free else 1)
    with ThreadPoolExecutor() as pool, together(http, asking):
        others = pool.map(lambda each: outcome_of(http, each), NEIGHBOURS)
        until(lambda: len(scheduler_of(http)._requests) == len(NEIGHBOURS))
        reason = trouble(http, monkeypatch)
        started = http.post("/v1/run", json=LARGE | {"protocol": "endless"}, headers=LATER).json()
        http.victim = started["run_id"]
    assert list(others) == alone
    until(lambda: http.dispatcher.find(http.victim) is None)
    assert (http.service.outcome(http.victim).reason, reloads()) == (reason, before)
    assert verify_log(http.service.ledger.store.folder).status == "verified"
