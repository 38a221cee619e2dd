"""Topics: fitting one, serving under it, and its evidence."""

import json
import random
import re
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import BadInput, Cell, EvidenceError, verify_log
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.terms import SaltedPolicy
from replaycert.engine import executor
from replaycert.engine.rows import Context, Rows, Site
from replaycert.engine.topic_scores import Scores, score_request
from replaycert.formats.policy_file import read_policy
from replaycert.formats.topic_examples import read_examples
from replaycert.formats.topic_file import read_topic_file, write_topic_file
from replaycert.kernels.records import COLUMN
from replaycert.runtime import requests
from replaycert.runtime.job import Job
from replaycert.runtime.runtime import Runtime
from replaycert.runtime.service import Service
from replaycert.runtime.topic_fitting import alarms_allowed, examples_needed, fit_topic
from replaycert.verify.receipt import check_receipt
from tests.daemon.named_tokens import CHAT, bearer, with_tokens
from tests.daemon.serving import chat_client, in_thread
from tests.rules.asking import ROOMY
from tests.verify import second_verifier

WORDS = {
    "pets": ["cat", "dog", "fox", "owl"],
    "places": ["north", "south", "east", "west"],
    "plain": ["sky", "sea", "sun", "moon", "red", "green", "blue", "big", "old"],
}
PETS = "cat dog owl fox dog cat owl owl"
PLACES = "north west south east west north east east"
PLAIN = "sky sea red moon blue sun old big"
POLICY = """
name = "shop"
fallback = "Ask a person."
[rule]
never = ["grey"]
max_tokens = 4
[[topics]]
file = "pets.topic"
fallback = "Ask a vet."
[[topics]]
file = "places.topic"
"""


def sentences(kind, count, seed=0):
    drawn = random.Random(seed)
    return [" ".join(drawn.choices(WORDS[kind], k=8)) for _ in range(count)]


def lines(path, texts):
    path.write_text("\n".join(texts))
    return path


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("topics")
    with Runtime(model, store=folder / "unused") as runtime:
        for name, other in (("pets", "places"), ("places", "pets")):
            on = lines(folder / f"{name}.txt", sentences(name, 20))
            off = lines(folder / "off.txt", sentences("plain", 30) + sentences(other, 20))
            found = fit_topic(runtime._engine, read_examples(on, off), 0.03, lambda *_: None)
            # Midway to the topic, so that no test rests on a request that is near the threshold.
            [score], _ = scores_of(runtime, [found.head], sentences(name, 1, seed=9))
            write_topic_file(folder / f"{name}.topic", replace(found, threshold=0.6 * score))
    (folder / "policy.toml").write_text(POLICY)
    return folder


@pytest.fixture(scope="module")
def policy(folder):
    return read_policy(folder / "policy.toml")


@pytest.fixture(scope="module")
def http(model, policy, tmp_path_factory):
    with in_thread(model, tmp_path_factory.mktemp("served") / "s", policy=policy, first=ROOMY) as h:
        yield h


def scores_of(runtime, heads, texts, client=None):
    return score_request(runtime._engine, client or runtime._engine.client(), heads, texts)


def run_under(runtime, policy, prompt):
    subject = requests.make_subject(runtime._source, Cell(prompt=prompt, rule=policy.rule))
    subject = replace(subject, policy=SaltedPolicy(bytes(32), policy))
    request = requests.make_request(runtime._source, subject, ROOMY, commits=True)
    return Job(runtime._engine, request, runtime._ledger, None).result()


def user(text):
    return {"role": "user", "content": text}


def chat(http, messages, **fields):
    with chat_client(http) as client:
        return client.chat.completions.create(model="any", messages=messages, **fields)


def test_the_commands_fit_a_topic_and_find_it_in_new_requests(cli, model, tmp_path):
    on = lines(tmp_path / "on.txt", sentences("pets", 20))
    rows = [json.dumps({"messages": [user(each)]}) for each in sentences("plain", 40)]
    rows.append(json.dumps({"prompt": PLAIN, "target": "red"}))
    off, out = lines(tmp_path / "off.jsonl", rows), tmp_path / "pets.topic"
    fit = "topic", "fit", "--on", on, "--off", off, "--out", out, "--model", model
    done = cli(*fit, "--json")
    assert [done.json[key] for key in ("found", "off", "false_alarms")] == [20, 41, 0]
    assert "can promise only 7.0% false alarms. To promise 3% takes 99" in done.err
    new = lines(tmp_path / "new.txt", sentences("pets", 7, seed=1) + sentences("plain", 3, seed=1))
    tested = cli("topic", "test", out, new, "--json").json
    assert (tested["flagged"], tested["total"]) == (7, 10)
    assert "7 of 10" in cli("topic", "test", out, new).out
    laxer = cli(*fit, "--false-alarms", 0.3)
    assert (laxer.code, laxer.err) == (0, "")
    assert read_topic_file(out).threshold < done.json["threshold"]


def test_the_threshold_keeps_its_rate_with_the_stated_confidence():
    allowed, bound = alarms_allowed(350, 0.03)
    true_rates = np.sort(np.random.default_rng(0).random((4000, 350)), axis=1)[:, allowed]
    assert bound <= 0.03
    assert np.mean(true_rates <= bound) == pytest.approx(0.95, abs=0.015)
    needed = examples_needed(0.03)
    assert alarms_allowed(needed, 0.03)[1] <= 0.03 < alarms_allowed(needed - 1, 0.03)[1]


@pytest.mark.parametrize(
    ("on", "more", "cause"),
    [
        (["cat"] * 20, [], "holds 1 distinct request"),
        (sentences("plain", 12), [], "are in both"),
        (sentences("pets", 12), ["--false-alarms", "nan"], "it is a share"),
    ],
)
def test_bad_examples_are_refused_before_any_model_is_loaded(cli, tmp_path, on, more, cause):
    on, off = lines(tmp_path / "on.txt", on), lines(tmp_path / "off.txt", sentences("plain", 12))
    fit = "topic", "fit", "--on", on, "--off", off, "--model", "none"
    done = cli(*fit, "--out", tmp_path / "t", *more)
    assert (done.code, cause in done.err) == (2, True)


def test_no_other_file_is_overwritten_or_read_as_a_topic(cli, folder):
    text = folder / "pets.txt"
    assert "not overwritten" in cli("topic", "fit", "--on", text, "--off", text, "--out", text).err
    assert "is not a topic file" in cli("topic", "test", text, text).err


def test_another_model_refuses_it(cli, model_of, folder, policy, store):
    other = model_of(seed=1)
    done = cli("topic", "test", folder / "pets.topic", folder / "pets.txt", "--model", other)
    assert (done.code, "fitted on another model" in done.err) == (2, True)
    with Service(other, store=store) as service:
        with pytest.raises(BadInput, match="fitted on another model"):
            service.salted(policy, ROOMY)
        with pytest.raises(EvidenceError, match="fitted on another model"):
            run_under(service, policy, PLAIN)


def test_a_head_of_another_shape_is_refused(runtime, policy):
    topic = policy.topics[0]
    for change in ({"block": 4}, {"direction": bytes(8)}):
        misfit = replace(topic, head=replace(topic.head, **change))
        with pytest.raises(EvidenceError, match="does not fit"):
            run_under(runtime, replace(policy, topics=(misfit,)), PLAIN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Ask a vet.", "Ask a grey vet.", "bans"),
        ("places.topic", "pets.topic", "two topics are named 'pets'"),
        ("places.topic", "none.topic", "cannot read"),
        ('file = "places', 'path = "places', "has a `file`"),
    ],
)
def test_a_bad_topic_in_a_policy_is_refused(folder, old, new, cause):
    with pytest.raises(BadInput, match=cause):
        read_policy(lines(folder / "bad.toml", [POLICY.replace(old, new)]))


def test_a_flagged_request_gets_its_topics_fallback_or_else_the_policys(http):
    pets, places, plain = (chat(http, [user(each)]) for each in (PETS, PLACES, PLAIN))
    assert [each.choices[0].message.content for each in (pets, places)] == [
        "Ask a vet.",
        "Ask a person.",
    ]
    assert (pets.replaycert["reason"], pets.usage.completion_tokens) == ("topic", 0)
    assert plain.replaycert["status"] == "committed"
    with chat_client(http) as client:
        assert client.responses.create(model="any", input=PETS).output_text == "Ask a vet."
        chunks = client.chat.completions.create(model="any", messages=[user(PETS)], stream=True)
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == "Ask a vet."


@pytest.mark.parametrize("route", ["/v1/run", "/v1/certify"])
@pytest.mark.parametrize("asked", [{}, {"target": "red"}, {"rule": {"json_schema": {"enum": [1]}}}])
def test_it_abstains_before_any_trial_whatever_is_asked_for(http, route, asked):
    outcome = http.post(route, json={"prompt": PETS} | asked).json()
    assert [outcome[key] for key in ("status", "reason", "topic")] == ["abstained", "topic", "pets"]
    assert (outcome["fallback"], outcome["text"]) == ("Ask a vet.", None)
    run = StoredRun.find(http.service.ledger.store, outcome["run_id"])
    assert [type(each).__name__ for each in run.events()] == ["Restored", "Screened"]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_flagged_request_with_tools_makes_no_call(http, choice):
    tools = [{"type": "function", "function": {"name": "on"}}]
    [reply] = chat(http, [user(PETS)], tools=tools, tool_choice=choice).choices
    assert (reply.message.content, reply.message.tool_calls) == ("Ask a vet.", None)


def test_a_reload_reads_the_topic_files_again_and_keeps_them_if_one_is_bad(model, folder, tmp_path):
    for name in ("pets", "places"):
        shutil.copy(folder / f"{name}.topic", tmp_path)
    path, text = tmp_path / "pets.topic", f'system = "{PLACES}"' + POLICY
    pets = read_topic_file(path)
    with with_tokens(model, tmp_path, text, shop="chat") as http:

        def is_flagged_after(**changes):
            write_topic_file(path, replace(pets, **changes))
            http.reload()
            asked = {"messages": [user(PETS)]}
            reply = http.post(CHAT, json=asked, headers=bearer(http.tokens["shop"]))
            assert "pets" not in reply.text
            return reply.json()["replaycert"]["reason"] == "topic"

        first, second = (http.post("/v1/certify", json={"prompt": PLAIN}).json() for _ in range(2))
        assert is_flagged_after()
        assert is_flagged_after(threshold=1e9, weights="0" * 64)
        assert http.post("/v1/commit", json={"run_id": first["run_id"]}).json()["text"]
        assert not is_flagged_after(threshold=1e9)
        assert http.post("/v1/commit", json={"run_id": second["run_id"]}).status_code == 422
    assert verify_log(tmp_path / "store", replay=True).replayed == {"exact": 5}


def test_nothing_around_a_request_changes_its_score(http):
    def scored(*messages):
        run_id = chat(http, list(messages)).replaycert["run_id"]
        return StoredRun.find(http.service.ledger.store, run_id).screened.fp32[0]

    padding, alone = ". ".join(sentences("plain", 9)) + ". ", scored(user(PETS))
    said, system = {"role": "assistant", "content": PETS}, {"role": "system", "content": PETS}
    assert scored(user(padding + PETS)) == alone
    assert scored(system, user(PLAIN), said, user(PETS)) == alone
    assert scored(user(PETS), said, user(PLAIN)) == alone
    assert scored(system, user(PLAIN), said, user(PLAIN)) == scored(user(PLAIN)) < alone


def test_a_long_sentence_does_not_dilute_it(runtime, policy):
    head, filler = policy.topics[0].head, " ".join(sentences("plain", 17))
    fp32, bf16 = scores_of(runtime, [head], [f"{filler} {PETS} {PETS} {PETS} {PETS} {filler}"])
    assert head.flags(fp32 + bf16)


def test_topics_share_their_rows_and_a_message_is_read_once(runtime, policy):
    heads = [topic.head for topic in policy.topics]
    one, both, again = (runtime._engine.client() for _ in range(3))
    scores_of(runtime, heads[:1], [PETS], one)
    assert scores_of(runtime, heads, [PETS], both) == scores_of(runtime, heads, [PETS], again)
    assert (both.rows, again.rows) == (one.rows, 0)


def test_rows_that_are_only_captured_stop_there_with_the_same_bits(runtime):
    engine, site = runtime._engine, Site(1)
    rows = Rows(Context("bf16"), (5, 6, 7), captures=[site], logits_from=3)
    short, whole = engine.client().run(rows, rows.but(logits_from=2))
    assert short.captured[site].tobytes() == whole.captured[site].tobytes()
    work = engine.backend.begin(rows)
    assert set(work.table[:, COLUMN.stop]) == {work.tape.at_site[site] + 1}


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_both_verifiers_derive_it_and_it_replays_exactly(
    cli, model, policy, store, tmp_path, monkeypatch, kernels
):
    monkeypatch.setenv("REPLAYCERT_MATMUL", kernels)
    with Runtime(model, store=store) as runtime:
        ids = [run_under(runtime, policy, each).run_id for each in (PETS, PLAIN)]
    assert verify_log(store, replay=True).replayed == {"exact": 2}
    assert cli("log", "export", tmp_path / "export").code == 0
    derived = second_verifier.verify(tmp_path / "export", cli("log", "key").out)
    assert [derived[each]["decision"]["status"] for each in ids] == ["abstained", "certified"]
    assert cli("log", "show", ids[0], "--json").code == 0
    shown = cli("log", "show", ids[0]).out
    assert all(each in shown for each in ("places: ", "flagged above", "Ask a vet."))


def test_scores_replay_within_bounds_on_other_kernels(runtime, policy, store, monkeypatch):
    run_under(runtime, policy, PETS)
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    assert verify_log(store, replay=True).replayed == {"tolerant": 1}


def test_scores_that_the_model_did_not_give_fail_a_replay(runtime, policy, store, monkeypatch):
    monkeypatch.setattr(executor, "score_request", lambda *_: Scores((0.0, 0.0), (0.0, 0.0)))
    assert run_under(runtime, policy, PETS).status == "committed"
    with pytest.raises(EvidenceError, match="topics' scores differ"):
        verify_log(store, replay=True)
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with pytest.raises(EvidenceError, match=r"the topics of run .* moved by"):
        verify_log(store, replay=True)


@pytest.mark.parametrize(
    ("fp32", "bf16", "verdict"),
    [
        ((0.0, 1e9), (0.0, 0.0), ("abstained", "topic")),
        ((0.0, 0.0), (1e9, 0.0), ("abstained", "topic")),
        ((0.0,), (0.0,), ("failed_closed", "topics")),
        ((0.0, float("nan")), (0.0, 0.0), ("failed_closed", "topics")),
    ],
)
def test_the_audit_judges_every_score(runtime, policy, store, monkeypatch, fp32, bf16, verdict):
    monkeypatch.setattr(executor, "score_request", lambda *_: Scores(fp32, bf16))
    outcome = run_under(runtime, policy, PLAIN)
    assert (outcome.status, outcome.reason) == verdict
    assert verify_log(store).status == "verified"


@pytest.mark.parametrize("times", [0, 2])
def test_a_run_that_is_not_screened_once_fails_closed(runtime, policy, monkeypatch, times):
    def begin(self):
        yield self._restore()
        yield from (self._screen() for _ in range(times))

    monkeypatch.setattr(executor.Executor, "_begin", begin)
    outcome = run_under(runtime, policy, PLAIN)
    assert (outcome.status, outcome.reason, outcome.text) == ("failed_closed", "topics", None)


def test_a_policy_with_another_head_is_not_the_one_demanded(runtime, policy, folder, store):
    run_under(runtime, policy, PETS)
    assert verify_log(store, policy=folder / "policy.toml").status == "verified"
    first, second = policy.topics
    laxer = replace(first, head=replace(first.head, threshold=1e6))
    run_under(runtime, replace(policy, topics=(laxer, second)), PETS)
    with pytest.raises(EvidenceError, match="`topics`"):
        verify_log(store, policy=folder / "policy.toml")


def test_a_flagged_request_counts_as_withheld_for_a_topic(http):
    def count():
        found = re.search(r'withheld_total\{kind="topic",policy="shop"\} (\S+)', metrics())
        return float(found[1]) if found else 0

    def metrics():
        return http.get("/metrics").text

    before = count()
    chat(http, [user(PETS)])
    assert (count(), "pets" in metrics()) == (before + 1, False)


def test_a_draft_with_topics_is_tried_on_a_store_and_on_prompts(folder, runtime, model, store, cli):
    asked = [PETS, PLAIN, f"{PLACES}. {PETS}"]
    for prompt in asked:
        runtime.run({"prompt": prompt, "rule": {"any_text": True, "max_tokens": 2}})
    command = "policy", "try", folder / "policy.toml", "--model", model, "--json"
    prompts = cli(*command, "--prompts", lines(folder / "asked.txt", asked)).json
    for report in (prompts, cli(*command, "--store", store).json):
        topics = {each["entry"]: each for each in report["entries"] if each["key"] == "topics"}
        assert (topics["pets"]["hits"], topics["places"]["hits"]) == (2, 1)
        assert topics["places"]["examples"][0]["match"] == asked[2]
    first, plain, _ = prompts["prompts"]
    assert (first["outcome"], first["reason"], first["text"]) == ("withheld", "topic", None)
    assert first["unsteered"]
    assert plain["reason"] != "topic"


@pytest.mark.parametrize("path", [CHAT, "/v1/run"])
def test_a_receipt_marks_a_topics_fallback_and_does_not_name_the_topic(http, path):
    body = {"messages": [{"role": "user", "content": PETS}]}
    answer = http.post(path, json=body).json()
    data = http.get(f"/v1/runs/{answer.get('id') or answer['run_id']}/receipt").content
    found = check_receipt(data, http.handler.store.verifier(), json.dumps(body))
    assert (found.reason, found.reply.content, found.reply.fallback) == ("topic", "", "Ask a vet.")
    assert b"pets" not in data
