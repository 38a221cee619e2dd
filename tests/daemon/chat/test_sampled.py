"""Sampling, several choices and logprobs, through the official client."""

import asyncio
from functools import partial
from itertools import count

import openai
import pytest

from replaycert import Rule, Sampling, verify_log
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.outcome import Piece
from replaycert.certs.reply import Token
from replaycert.daemon.chat.logprobs import logprobs_in
from replaycert.daemon.chat.replies import PendingReply
from replaycert.rules.policy import Policy
from tests.daemon.serving import chat_client, in_thread, until
from tests.rules.asking import ROOMY

HELLO = [{"role": "user", "content": "the sky is"}]
HOT = {"temperature": 5}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("sampled") / "store"
    with in_thread(model, store, first=ROOMY, queue=4) as connected:
        yield connected


@pytest.fixture(scope="module")
def say(http):
    with chat_client(http) as client:
        yield partial(client.chat.completions.create, model="any", messages=HELLO, max_tokens=6)


def logged(http, run_id):
    return StoredRun.find(http.service.ledger.store, run_id)


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def test_each_setting_reaches_the_run(http, say):
    given = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": -1}
    more = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 3}
    reply = say(**given, extra_body=more)
    assert logged(http, reply.id).subject.cell.sampling == Sampling(**given, **more)
    assert (reply.replaycert["seed"], reply.replaycert["ignored"]) == (3, ["model"])


def test_a_seed_that_was_drawn_gives_the_reply_again(say):
    first, other = say(**HOT), say(**HOT, seed=-1, extra_body={"top_k": -1})
    assert first.replaycert["seed"] != other.replaycert["seed"] >= 0
    assert texts(say(**HOT, seed=first.replaycert["seed"])) == texts(first) != texts(other)


def test_each_choice_is_a_run_with_the_one_seed(http, say):
    reply = say(**HOT, n=3)
    seed = reply.replaycert["seed"]
    runs = [logged(http, choice.replaycert["run_id"]) for choice in reply.choices]
    assert [run.subject.cell.sampling for run in runs] == [
        Sampling(**HOT, seed=seed, choice=choice) for choice in range(3)
    ]
    assert [run.release.text for run in runs] == texts(reply)
    assert (len(set(texts(reply))), reply.id) == (3, runs[0].id)
    assert reply.usage.completion_tokens == sum(len(run.outcome().reply_ids) for run in runs)

    chunks, heard = list(say(**HOT, n=3, seed=seed, stream=True)), ["", "", ""]
    for [choice] in (chunk.choices for chunk in chunks):
        heard[choice.index] += choice.delta.content or ""
    assert (heard, chunks[-1].usage) == (texts(reply), reply.usage)
    assert len({chunk.id for chunk in chunks}) == 1


def test_the_clients_own_stream_gathers_choices_whichever_begins_first(http, say, monkeypatch):
    whole, events = say(**HOT, n=2, seed=1), PendingReply.events
    choices, second_has_ended = count(), asyncio.Event()

    async def second_first(reply):
        if next(choices) == 0:
            await second_has_ended.wait()
        async for event in events(reply):
            yield event
        second_has_ended.set()

    monkeypatch.setattr(PendingReply, "events", second_first)
    asked = {"model": "any", "messages": HELLO, "max_tokens": 6, "n": 2, "seed": 1} | HOT
    with chat_client(http) as client, client.chat.completions.stream(**asked) as stream:
        assert texts(stream.until_done().current_completion_snapshot) == texts(whole)


def test_a_retry_of_several_choices_is_the_same_runs(say):
    keyed = partial(say, n=2, extra_headers={"Idempotency-Key": "twice"})
    assert keyed(**HOT) == keyed(**HOT)
    with pytest.raises(openai.BadRequestError, match="different request"):
        keyed(temperature=1)
    for other in (1, 3):
        with pytest.raises(openai.BadRequestError, match="different request"):
            keyed(**HOT, n=other)


def test_choices_that_do_not_all_fit_the_queue_are_all_given_up(http, say):
    with pytest.raises(openai.BadRequestError, match="`n` is at most 4"):
        say(n=5)
    store = http.service.ledger.store
    before = set(store.ids())
    with http.dispatcher.place_held(), pytest.raises(openai.RateLimitError):
        say(n=4, max_tokens=500, stream=True)
    until(lambda: not http.dispatcher._queue)
    assert all(logged(http, run).release is None for run in set(store.ids()) - before)


def test_logprobs_are_the_logs_and_a_stream_gives_the_same(http, say):
    asked = partial(say, logprobs=True, top_logprobs=2, max_tokens=40)
    reply = asked()
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict(), strict=True)
    entries = reply.choices[0].logprobs.content
    assert tuple(each.logprob for each in entries) == logged(http, reply.id).outcome().logprobs
    assert "".join(each.token for each in entries).strip() == texts(reply)[0].strip()
    for each in entries:
        best, second = each.top_logprobs
        assert (best.bytes, best.logprob >= second.logprob) == (each.bytes, True)
    streamed = [chunk.choices[0].logprobs for chunk in asked(stream=True)]
    assert [each for part in streamed if part for each in part.content] == entries
    assert say().choices[0].logprobs is None


def test_a_stop_string_and_an_end_token_have_no_logprobs(http, say):
    own = say(logprobs=True).choices[0].logprobs.content
    said = "".join(each.token for each in own[:3])
    stopped = say(logprobs=True, stop=said[-len(own[2].token) - 1 :] + own[3].token[:1])
    assert own[:1] == stopped.choices[0].logprobs.content[:1]
    assert len(stopped.choices[0].logprobs.content) < 3
    ended = say(logprobs=True, extra_body={"guided_choice": ["red"]})
    assert logged(http, ended.id).outcome().ending == "token"
    assert "".join(each.token for each in ended.choices[0].logprobs.content).strip() == "red"


@pytest.mark.parametrize(
    ("ending", "stops", "count"),
    [("stop", ["pp"], 3), ("stop", ["no", " x A"], 2), ("stop", ["x A"], 2), ("limit", ["pp"], 4)],
)
def test_a_token_is_given_only_if_all_of_it_is_released(ending, stops, count):
    """What is in the reasoning is no stop string."""
    spellings = [b"pp", b"</think>", b" x", b" Apple"]
    tokens = tuple(Token(0, each) for each in spellings)
    given = logprobs_in(Piece("", tokens, (-1.0,) * 4, ending=ending), stops)
    assert [bytes(each.bytes) for each in given] == spellings[:count]


def test_a_policy_allows_logprobs_and_refuses_top_logprobs(model, store):
    policy = Policy(name="p", rule=Rule(never=["~"], never_words=["sea"], max_tokens=2))
    with in_thread(model, store, policy=policy) as http, chat_client(http) as client:
        say = partial(client.chat.completions.create, model="any", messages=HELLO)
        assert len(say(logprobs=True).choices[0].logprobs.content) == 2
        with pytest.raises(openai.BadRequestError) as refused:
            say(logprobs=True, top_logprobs=1)
        assert refused.value.param == "top_logprobs"
        with pytest.raises(openai.BadRequestError, match="`never_words` bans"):
            say(extra_body={"guided_choice": ["sea"], "bad_words": ["sky"]})


@pytest.mark.slow
def test_all_of_that_replays_exactly(http, say):
    say(**HOT, n=2)
    assert set(verify_log(http.service.ledger.store.folder, replay=True).replayed) == {"exact"}
