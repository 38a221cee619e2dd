"""A reply of free text is certified, replayed and logged a part at a time."""

from itertools import accumulate
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from replaycert import Runtime, verify_log
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Segment
from replaycert.certs.events import Admitted, Trial
from replaycert.engine import rule_executor, segments
from replaycert.engine.reply_sequence import ReplySequence
from replaycert.engine.segments import segment_end
from replaycert.engine.window import Window
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.runtime.requests import make_subject
from replaycert.tiers.registry import RULE_FINDERS
from tests.cells import gives_up
from tests.rules.asking import END, NO_GREY, ROOMY, ask
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
FREE = ask(any_text=True, max_tokens=40)
STEERED = ask(never=["grey", "red", "owl"], max_tokens=20)
NO_RED = ask(never=["red"], max_tokens=4)
"""Only step 3 misses."""


class Released(NamedTuple):
    ends: list[int]
    texts: list[str]


@pytest.fixture
def stored(runtime):
    return lambda run_id: StoredRun.of(runtime._ledger.store, run_id)


@pytest.fixture
def released(stored):
    def find(run_id):
        run = stored(run_id)
        trials = [e for e in run.events() if isinstance(e, Trial) and e.source == "segment"]
        texts = [run.blobs.release(e).text for e in run.entries if isinstance(e, Segment)]
        return Released(list(accumulate(len(trial.bf16.leads) for trial in trials)), texts)

    return find


@pytest.fixture
def every_word(monkeypatch):
    monkeypatch.setattr(segments, "TOKENS", 1)


@pytest.fixture
def ends_in(runtime):
    def find(text, ending=(), **rule):
        subject = make_subject(runtime._source, ask(max_tokens=200, **rule or {"any_text": True}))
        matcher, ends = ReplyMatcher(runtime._source.tokens.grammars.of(subject)), [0]
        for token in (*TOKENIZER.encode(text, add_special_tokens=False), *ending):
            matcher.take(token)
        while end := segment_end(matcher, ends[-1], len(matcher.ids)):
            ends.append(end)
        return ends[1:]

    return find


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        (" cat" * 40, [1, 17, 33]),
        (" cat123 dog", [4]),
        ("\t\t cat dog", [3]),
        (" cat" * 17 + "123 dog", [1, 20]),
        ("1" * 70, [32, 64]),
        ("猫" * 25, [33, 66]),
        (" cat", []),
    ],
    ids=["words", "long word", "blanks", "word's end", "no spaces", "whole characters", "one word"],
)
def test_where_they_end(text, ends, ends_in):
    assert ends_in(text) == ends


def test_the_last_token_begins_none(ends_in):
    assert ends_in(" cat", [END]) == ends_in(" cat\n") == []


def test_none_ends_in_the_beginning_of_a_stop_string(ends_in):
    assert ends_in(" cat dog fox owl", any_text=True, stop=["t dog cat"]) == [3]


def test_a_reply_is_released_in_segments_and_its_commit_gives_the_whole(runtime, released, store):
    outcome = runtime.run(FREE)
    ends, texts = released(outcome.run_id)
    assert ends == [1, 17, 33]
    assert list(accumulate(texts)) == [TOKENIZER.decode(outcome.reply_ids[:end]) for end in ends]
    assert outcome.text == TOKENIZER.decode(outcome.reply_ids)
    assert len(outcome.certificate.bf16.leads) == 40
    assert verify_log(store, replay=True).replayed == {"exact": 1}


@pytest.mark.parametrize("cell", [FREE, STEERED], ids=["free", "steered"])
def test_certify_releases_none_and_finds_the_same_witness(cell, runtime, released):
    whole, in_parts = runtime.certify(cell), runtime.run(cell)
    assert released(whole.run_id) == ([], [])
    assert released(in_parts.run_id).texts
    assert (whole.action, whole.certificate) == (in_parts.action, in_parts.certificate)
    assert runtime.commit(whole.run_id).text == in_parts.text
    assert released(whole.run_id) == ([], [])


def test_what_is_one_segment(runtime, released):
    action = runtime.certify(NO_GREY).action
    outcomes = [
        runtime.run(ask(regex="grey one small")),
        runtime.run(ask(one_of=["grey one small"])),
        runtime.run(NO_GREY, action=action),
        runtime.run(NO_GREY, first_proposal=action),
        runtime.run(NO_RED, finders=[lambda *given: RULE_FINDERS["short-solve"](*given)]),
    ]
    for outcome in outcomes:
        assert (outcome.status, released(outcome.run_id)) == ("committed", ([], []))


@pytest.mark.usefixtures("every_word")
@pytest.mark.parametrize("stop", ["one small red", "ne sm", "y one small r"])
def test_no_part_of_a_stop_string_is_released(stop, runtime, released):
    outcome = runtime.run(ask(any_text=True, stop=[stop]))
    assert outcome.text == " grey one small red".partition(stop)[0]
    assert outcome.text.startswith("".join(released(outcome.run_id).texts))


@pytest.mark.usefixtures("every_word")
def test_a_ban_holds_across_segments(runtime, released):
    outcome = runtime.run(ask(never=["grey one small"], max_tokens=6))
    texts = released(outcome.run_id).texts
    assert (texts[0], len(texts) > 2) == (" grey", True)
    assert outcome.text.startswith("".join(texts))
    assert "grey one small" not in outcome.text


@pytest.mark.usefixtures("every_word")
def test_the_validator_judges_all_the_text_so_far(runtime, released, monkeypatch):
    monkeypatch.setattr(ReplyMatcher, "bans", lambda matcher, step: None)
    outcome = runtime.run(ask(never=["one small"]))
    assert (outcome.status, outcome.reason) == ("abstained", "validator")
    assert released(outcome.run_id).texts == [" grey", " one"]


@pytest.fixture
def later_tier(monkeypatch):
    """The first gives up, and the second writes to every step that it may."""

    def writes_everywhere(probe, budget):
        search, answer = RULE_FINDERS["random-stride"](probe, budget), None
        while not hasattr(request := search.send(answer), "action"):
            answer = yield request
        values = request.action.spread(probe.shape[0])
        values[:3] += 1e-6
        yield probe.propose(values)

    monkeypatch.setitem(RULE_FINDERS, "random-stride", RULE_FINDERS["short-solve"])
    monkeypatch.setitem(RULE_FINDERS, "short-solve", gives_up)
    monkeypatch.setitem(RULE_FINDERS, "stride", writes_everywhere)


@pytest.mark.usefixtures("later_tier")
@pytest.mark.parametrize(("tokens", "first_written"), [(16, 1), (1, 2)])
def test_no_tier_writes_before_the_open_segment(tokens, first_written, runtime, monkeypatch):
    monkeypatch.setattr(segments, "TOKENS", tokens)
    outcome = runtime.run(NO_RED)
    assert (outcome.status, outcome.tier) == ("committed", 2)
    assert outcome.action.steps[0] == first_written


@pytest.mark.usefixtures("later_tier", "every_word")
def test_one_that_did_would_be_caught(runtime, released, monkeypatch):
    monkeypatch.setattr(
        rule_executor, "Window", lambda d, start, *rest: Window(d, start - 1, *rest)
    )
    outcome = runtime.run(NO_RED)
    assert (outcome.status, outcome.reason) == ("failed_closed", "segment")
    assert released(outcome.run_id).texts == [" grey", " one"]


@pytest.mark.usefixtures("on_stock", "later_tier")
def test_stock_code_goes_back_and_releases_segments_too(model, store, released):
    def own(probe, budget):
        return RULE_FINDERS["random-stride"](probe, budget)

    with Runtime(model, store=store, protocol=ROOMY) as runtime:
        in_parts, whole = runtime.run(NO_RED), runtime.run(NO_RED, finders=[own])
    assert (in_parts.action.steps[0], released(in_parts.run_id).texts) == (1, [" grey"])
    assert (whole.action.steps, released(whole.run_id).texts) == ((3,), [])
    assert verify_log(store, replay=True).replayed == {"exact": 2}


def test_a_segment_whose_final_replay_differs_is_not_released(runtime, released, monkeypatch):
    job, replay = runtime.start(FREE, commit=True), ReplySequence.replay
    job.step()
    final = job._run._executor._decoding.final

    def drifting(reply_sequence, steps):
        found = replay(reply_sequence, steps)
        return replace(found, leads=(*found.leads[:-1], 1.0)) if reply_sequence is final else found

    monkeypatch.setattr(ReplySequence, "replay", drifting)
    assert (job.result().status, job.result().reason) == ("failed_closed", "final_replay")
    assert released(job.run_id).texts == [" grey"]


@pytest.mark.parametrize("cell", [FREE, STEERED], ids=["free", "steered"])
def test_a_cancelled_run_keeps_its_segments_and_has_no_commit(
    cell, runtime, released, stored, store
):
    job = runtime.start(cell, commit=True)
    while len(released(job.run_id).texts) < 2:
        assert job.step()
    so_far = released(job.run_id)
    job.cancel()
    outcome = job.result()
    assert (outcome.status, outcome.reason, outcome.text) == ("abstained", "cancelled", None)
    assert runtime.commit(job.run_id) == outcome
    assert (released(job.run_id), stored(job.run_id).commit) == (so_far, None)
    assert any(isinstance(e, Admitted) for e in stored(job.run_id).events()) == (cell is STEERED)
    assert verify_log(store, replay=True).replayed == {"exact": 1}
