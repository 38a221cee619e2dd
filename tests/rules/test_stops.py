import pytest

from replaycert import BadInput, EvidenceError, verify_log
from replaycert.audit import reply_check
from replaycert.model.masks.stops import Stops
from tests.rules.asking import ask


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        (["y o"], " gre", 2),
        (["ll", "sma"], " grey one ", 3),
        ([" grey"], "", 1),
        (["ONE"], None, 4),
    ],
)
def test_a_reply_ends_before_its_first_stop_string(runtime, store, stop, text, tokens):
    outcome = runtime.run(ask(any_text=True, stop=stop, max_tokens=4))
    assert (outcome.reason, len(outcome.reply_ids)) == ("unsteered", tokens)
    expected = (" grey one small red", "limit") if text is None else (text, "stop")
    assert (outcome.text, outcome.ending) == expected
    assert verify_log(store, replay=True).replayed == {"exact": 1}


def test_a_form_is_never_cut_by_a_stop_string_and_holds_none(runtime):
    outcome = runtime.run(ask(regex="grey (one|two)", stop=["one"]))
    assert (outcome.text, outcome.ending) == ("grey two", "token")
    with pytest.raises(BadInput, match="bans every string"):
        ask(one_of=["grey one"], stop=["y o"])


def test_a_lone_never_is_not_met_by_steering_to_a_stop_string(runtime):
    steered = runtime.run(ask(never=["grey"], max_tokens=2))
    cell = ask(never=["grey"], stop=[steered.text.split()[0]], max_tokens=2)
    assert runtime.run(cell, action=steered.action).status == "rejected"
    assert runtime.run(cell).text.strip()


def test_masks_that_miss_a_stop_string_abstain_or_fail_verification(runtime, store):
    cell = ask(any_text=True, stop=["one"], max_tokens=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stops, "finishers", lambda stops, _: stops._token_bytes.mask_of([]))
        assert runtime.run(cell).reason == "validator"
        patch.setattr(reply_check, "breach", lambda *_, **__: None)
        assert "one" in runtime.run(cell).text
    with pytest.raises(EvidenceError, match="validator"):
        verify_log(store)


def test_any_text_goes_with_nothing_that_it_would_contradict():
    with pytest.raises(BadInput, match="`any_text` asks for nothing"):
        ask(any_text=True, never=["grey"])
