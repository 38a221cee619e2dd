"""Whole runs in which the tiny Llama opens a call, since one of its own words is the marker."""

import pytest
from msgspec.structs import replace

from replaycert import Cell, verify_log
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Segment
from replaycert.errors import BadInput
from replaycert.rules.calls import CallFormat, Calls
from replaycert.rules.rule import Rule
from tests.cells import PROMPT
from tests.rules.asking import FLAG, ask, exported
from tests.verify import second_verifier


@pytest.fixture
def words(runtime):
    """The model's own, up to the first from the fourth on that it has not said before."""
    said = runtime.run(ask(chat=True, any_text=True, max_tokens=20)).text.split()
    last = next(n for n in range(3, len(said)) if said[n] not in " ".join(said[:n]))
    return said[: last + 1]


def calling(marker, schema=FLAG, max_tokens=48, **keys):
    written = CallFormat(
        marker=marker, needs_marker=True, first="", after_name="(", between=None, last=")"
    )
    rule = Rule(calls=Calls(tools={"cat": schema}, format=written), max_tokens=max_tokens, **keys)
    return Cell(prompt=PROMPT, chat=True, rule=rule)


def replays_of(store, folder):
    """Both verifiers raise if the log is at fault."""
    second_verifier.verify(folder, exported(store, folder))
    return verify_log(store, replay=True).replayed


def test_text_goes_out_in_segments_and_then_a_call_is_steered_and_released_whole(
    runtime, store, tmp_path, words
):
    *before, marker = words
    outcome = runtime.run(calling(marker))
    text, _, call = outcome.text.partition(marker)
    assert text.split() == before
    assert "".join(call.split()) in ('cat({"a":true})', 'cat({"a":false})')
    entries = StoredRun.of(runtime._ledger.store, outcome.run_id).entries
    assert len([each for each in entries if isinstance(each, Segment)]) == 1
    assert replays_of(store, tmp_path / "export") == {"exact": 2}


def test_a_call_that_does_not_fit_is_not_released(runtime, store, tmp_path, words):
    outcome = runtime.run(calling(words[-1], max_tokens=len(words) + 8))
    assert (outcome.status, outcome.reason, outcome.text) == ("abstained", "length", None)
    assert set(replays_of(store, tmp_path / "export")) == {"exact"}


def test_what_the_masks_leave_to_the_validator_is_refused_in_the_tools_name(runtime, words):
    schema = FLAG | {"not": {"required": ["a"]}}
    outcome = runtime.run(calling(words[-1], schema))
    assert (outcome.reason, outcome.text) == ("validator", None)
    assert "in a call to `cat`" in outcome.detail


def test_a_ban_does_not_change_a_choice_in_a_call(runtime, words):
    free = runtime.run(calling(words[-1])).text
    outcome = runtime.run(calling(words[-1], never=["true" if "true" in free else "false"]))
    assert (outcome.reason, outcome.text) == ("push", None)


def test_calls_need_a_conversation(runtime):
    with pytest.raises(BadInput, match="raw prompt"):
        runtime.run(replace(calling("owl"), chat=False))


def test_no_call_follows_json_that_the_caller_began(runtime):
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": '{"a":'}]
    cell = Cell.parse({"messages": messages, "rule": {"json_schema": FLAG}})
    with pytest.raises(BadInput, match="begun its JSON"):
        runtime.run(replace(cell, rule=calling("owl", json_schema=FLAG).rule))
