"""A ban sends the reply back to the start of its word, and no push may pass `max_push`."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from replaycert import Cell, Runtime, verify_log
from replaycert.audit.run_audit import RunAudit
from replaycert.audit.start import check_start
from replaycert.certs.reply import Dropped
from replaycert.engine.substitution import Substitution
from replaycert.errors import EvidenceError
from replaycert.model.masks.matcher import ReplyMatcher
from tests.replies import END, Script
from tests.rules.asking import ROOMY, ask, last_trial
from tests.tiny import WORDS

FAR = 100


def swaps(outcome):
    return [(each.dropped, each.token) for each in outcome.steered if each.dropped]


def action_that_says(runtime, text):
    outcome = runtime.run(ask(one_of=[text], max_tokens=24))
    assert outcome.text == text
    return outcome.action


def test_a_word_is_known_by_its_end_and_dropped_from_its_start(runtime, store):
    outcome = runtime.run(ask(never_words=["one"], max_tokens=4, max_push=FAR))
    [((dropped, *_), token)] = swaps(outcome)
    assert (dropped, outcome.text.split()[:2]) == (" one small", ["grey", token.strip()])
    assert token.strip() in WORDS
    assert 0 < outcome.steered[0].push <= FAR
    assert verify_log(store, replay=True).replayed == {"exact": 1}


def test_past_the_limit_it_abstains_with_no_search(runtime, store):
    push = runtime.run(ask(never=["grey"], max_tokens=1, max_push=FAR)).steered[0].push
    assert runtime.run(ask(never=["grey"], max_tokens=1, max_push=push)).status == "committed"
    outcome = runtime.run(ask(never=["grey"], max_tokens=1, max_push=math.nextafter(push, 0)))
    assert (outcome.status, outcome.reason, outcome.tier) == ("abstained", "push", 0)
    assert f"step 0 needs {push:.2f}" in outcome.detail
    assert verify_log(store, replay=True).replayed == {"exact": 3}


def test_an_earlier_word_gives_way_where_that_is_the_lesser_push(runtime, store):
    """A form keeps the whole reply open."""
    form = {"regex": "[a-z ]{1,200}", "max_tokens": 40}
    plain = runtime.unsteered(ask(any_text=True), 5).split()
    pushes = []
    for word in plain:
        outcome = runtime.run(ask(never_words=[word], max_tokens=len(pushes) + 2, max_push=FAR))
        pushes.append(next(each.push for each in outcome.steered if each.dropped))
    hardest = max(range(1, len(plain)), key=lambda place: pushes[place] - min(pushes[:place]))
    limit = (pushes[hardest] + min(pushes[:hardest])) / 2
    assert min(pushes[:hardest]) < limit < pushes[hardest]
    outcome = runtime.run(ask(never_words=[plain[hardest]], max_push=limit, **form))
    _, reply = last_trial(store, outcome.run_id)
    assert reply.dropped[0].step < hardest
    assert plain[hardest] in reply.dropped[0].text.split()[1:]


def test_a_supplied_action_is_held_to_the_limit(runtime):
    cell = ask(never=["grey"], max_tokens=1, max_push=FAR)
    found = runtime.run(cell)
    tight = ask(never=["grey"], max_tokens=1, max_push=found.steered[0].push / 2)
    assert runtime.run(cell, action=found.action).text == found.text
    outcome = runtime.run(tight, action=found.action)
    assert (outcome.status, outcome.reason) == ("rejected", "push")


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("greyish", {"never": ["grey one"]}),
        ("grey one smalt.", {"never_words": ["small"]}),
        ("grey ones", {"never_words": ["one"]}),
        ("red", {"regex": "grey|red", "never": ["grey"]}),
        ("red", {"one_of": ["grey", "red"], "never": ["grey"]}),
    ],
)
def test_no_limit_lets_an_action_garble_or_change_a_choice(runtime, text, rule):
    action = action_that_says(runtime, text)
    unbanned = {key: each for key, each in rule.items() if not key.startswith("never")}
    form = {"regex": "[a-z .]+"} if not unbanned else {}
    free = runtime.run(ask(max_tokens=24, max_push=FAR, **form, **unbanned), action=action)
    assert free.text or "words together" in free.detail  # which is judged once the gates hold
    outcome = runtime.run(ask(max_tokens=24, max_push=FAR, **form, **rule), action=action)
    assert (outcome.status, outcome.reason) == ("rejected", "push")
    assert "garble a word, or change a choice" in outcome.detail


@pytest.mark.parametrize(
    "form",
    [
        {"one_of": ["grey", "red"]},
        {"regex": "(grey|red)!"},
        {"json_schema": {"enum": ["grey", "red"]}},
    ],
)
def test_a_ban_on_the_models_own_choice_abstains_and_on_another_changes_nothing(runtime, form):
    text = runtime.run(ask(max_push=FAR, **form)).text
    own, other = ("grey", "red") if "grey" in text else ("red", "grey")
    assert runtime.run(ask(never=[other], max_push=FAR, **form)).text == text
    outcome = runtime.run(ask(never=[own], max_push=FAR, **form))
    assert (outcome.status, outcome.reason) == ("abstained", "push")


def measured(engine, said, own, ours, **rule):
    """After `said`, one byte displaces another that led it by 5."""
    subject = engine.tokens.subject(ask(joiner="", **rule), bytes(32), "2026-01-01")
    matcher = ReplyMatcher(engine.tokens.grammars.of(subject))
    token_bytes = matcher.grammar.token_bytes
    for byte in said + ours:
        matcher.take(token_bytes.single_bytes[bytes([byte])])
    logits = np.zeros(token_bytes.size, np.float32)
    logits[[token_bytes.single_bytes[own], token_bytes.single_bytes[ours]]] = 9, 4
    substitution = Substitution(matcher, None, FAR)
    push, displaced = substitution.push(len(said), logits, logits)
    return math.inf if substitution.garbles(len(said), displaced) else push


@pytest.mark.parametrize("choices", [("<", ">"), ("<=", ">="), (",", ":")])
def test_a_choice_between_marks_is_a_choice(portable_engine, choices):
    own, ours = (each[:1].encode() for each in choices)
    rule = {"json_schema": {"enum": [*choices]}, "never": [choices[0]]}
    assert measured(portable_engine, b'"', own, ours, **rule) == math.inf


@pytest.mark.parametrize(("said", "push"), [(b"[", 0), (b'["a:', 5)])
def test_a_space_is_syntax_only_outside_a_string(portable_engine, said, push):
    """A number begins with a lone space, so that is the token which its ban displaces."""
    rule = {"json_schema": {"type": "array"}, "never": ["42"]}
    assert measured(portable_engine, said, b" ", b"t", **rule) == push


@pytest.mark.parametrize(("character", "push"), [("é", math.inf), ("ж", math.inf), ("—", 5)])
def test_a_word_is_not_cut_before_a_letter_of_several_tokens(portable_engine, character, push):
    own, rule = character.encode()[:1], {"never": [f"caf{character}"]}
    assert measured(portable_engine, b"caf", own, b".", **rule) == push


def test_an_earlier_write_hides_no_push(runtime, store):
    def only_the_first_step(probe, budget):
        action = np.zeros(probe.shape)
        for _ in range(budget):
            reading = yield probe.read(action, whole=True)
            if reading.slacks.min() > 0.3:
                yield probe.propose(action)
            slope = (yield probe.gradient(reading.slacks < 0.4)) * (np.arange(2) == 0)[
                :, None, None
            ]
            action = probe.project(action + 0.05 * slope / np.linalg.norm(slope))

    rule = {"never_words": WORDS[::2][:5] + WORDS[12:], "max_tokens": 2}
    found = runtime.run(ask(max_push=FAR, **rule), finders=[only_the_first_step])
    assert [each.push for each in found.steered] == [0]
    carried = last_trial(store, found.run_id)[1].carried_push
    outcome = runtime.run(ask(max_push=carried / 2, **rule), action=found.action)
    assert (outcome.status, outcome.reason) == ("rejected", "push")
    assert "changes a later step" in outcome.detail
    assert verify_log(store, replay=True).replayed == {"exact": 2}


def test_a_word_that_the_caller_began_is_not_finished_otherwise(runtime):
    def begun(**rule):
        messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "sky"}]
        return Cell.parse({"messages": messages, "joiner": "", "rule": {"max_tokens": 6} | rule})

    ending = runtime.run(begun(regex="[a-z]")).text
    outcome = runtime.run(begun(regex="[a-z]", never=[f"sky{ending}"], max_push=FAR))
    assert (outcome.status, outcome.reason) == ("abstained", "push")


def test_no_segment_ends_inside_a_phrase_that_may_be_banned(runtime):
    outcome = runtime.run(ask(never=["grey one small"], max_tokens=4, max_push=FAR))
    assert outcome.text.startswith(" grey one ")
    assert swaps(outcome)[0][0][0] == " small"


@settings(max_examples=12)
@given(st.lists(st.sampled_from(WORDS), min_size=4, max_size=12), st.sampled_from([1, 3, FAR]))
def test_whatever_is_banned_a_run_commits_without_it_or_abstains(
    model, portable_engine, tmp_path_factory, words, limit
):
    store = tmp_path_factory.mktemp("store")
    with Runtime(model, store=store, protocol=ROOMY) as runtime:
        runtime._loaded = portable_engine
        cell = ask(never_words=words, max_tokens=40, max_push=limit)
        outcome, certified = runtime.run(cell), runtime.certify(cell)
        if outcome.status == "committed":
            assert not set(outcome.text.split()) & set(words)
            assert all(each.push <= limit for each in outcome.steered)
            assert runtime.commit(certified.run_id).text == outcome.text
        else:
            assert outcome.status == certified.status == "abstained"
    assert verify_log(store, replay=True).replayed == {"exact": 2}


@pytest.mark.parametrize(
    ("source", "text", "measured", "verdict"),
    [
        ("supplied", "a cat", {"pushes": (3.0,)}, ("certified", None)),
        ("supplied", "a cat", {"pushes": (3.01,)}, ("rejected", "push")),
        ("supplied", "a cat", {"pushes": ()}, ("failed_closed", "reply")),
        ("supplied", "a cat", {"dropped": (Dropped(3, (END,)),)}, ("failed_closed", "reply")),
        ("supplied", "red dug", {"pushes": (1.0,)}, ("abstained", "push")),
        ("supplied", "a cat", {"carried_push": 3.5}, ("rejected", "push")),
        ("supplied", "a cat", {"carried_push": None}, ("failed_closed", "reply")),
        ("finder", "a cat", {"pushes": (math.inf,)}, ("abstained", "push")),
    ],
)
def test_the_run_audit_judges_what_was_measured(source, text, measured, verdict):
    script, tier = Script(), int(source == "finder")
    audit = RunAudit(script.terms, script.terms.binding, script.subject)
    trial = script.trial(source, text, tier=tier, steps=[1], **measured)
    for logged in (script.restored(), *[script.opened()] * tier, trial):
        audit.see(logged.event, logged.action, logged.reply)
    assert (audit.verdict.status, audit.verdict.reason) == verdict


def test_the_public_limit_must_be_the_rules_own():
    script = Script()
    check_start(script.terms, script.subject)
    laxer = replace(script.terms, rule=replace(script.terms.rule, max_push=4.0))
    with pytest.raises(EvidenceError, match="binding"):
        check_start(laxer, script.subject)
