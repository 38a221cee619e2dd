"""What a rule releases, and what is steered to get it."""

import json
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from replaycert import BadInput, verify_log
from replaycert.engine import decoding
from replaycert.errors import PromptTooLong
from replaycert.runtime.requests import make_subject
from replaycert.tiers import reply_objective
from tests import plain
from tests.rules.asking import END, FLAG, NO_GREY, PET, ROOMY, ask, last_trial
from tests.tiny import HIDDEN, WORDS, make_tokenizer

TOKENIZER = make_tokenizer()
FORMS = {
    "one_of": ({"one_of": ["red fox", "blue"]}, lambda text: text in ("red fox", "blue")),
    "regex": ({"regex": "(red|no) [0-9]"}, lambda text: re.fullmatch("(red|no) [0-9]", text)),
    "json": ({"json_schema": FLAG, "max_tokens": 16}, lambda text: list(json.loads(text)) == ["a"]),
    "never": ({"never": ["GREY", "A"], "max_tokens": 4}, lambda t: not re.search("grey|a", t)),
    "both": ({"regex": "[a-z]{3}", "never": ["RE"], "max_push": 99}, lambda t: "re" not in t),
}


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("rule", "keeps"), FORMS.values(), ids=FORMS)
def test_each_form_commits_a_reply_that_keeps_it(rule, keeps, chat, runtime, store):
    outcome = runtime.run(ask(chat, **rule))
    assert (outcome.status, outcome.reason) == ("committed", None)
    assert keeps(outcome.text)
    joiner = " " if outcome.rule.form and not chat else ""
    ends = ["</s>"] if chat else ["</s>", "\n"]
    said = [joiner + outcome.text + end for end in (ends if outcome.rule.form else [""])]
    assert TOKENIZER.decode(outcome.reply_ids) in said
    for half in (outcome.certificate.fp32, outcome.certificate.bf16):
        assert len(half.leads) == len(outcome.reply_ids)
        assert min(half.leads) >= ROOMY.gates.margin
    assert [each.step for each in outcome.steered] == list(outcome.action.steps)
    assert verify_log(store).runs == {"committed": 1}


def test_a_word_that_the_model_has_ended_is_not_padded(runtime, store):
    outcome = runtime.run(ask(regex="[a-z]{3,5}", never=["RE"], max_push=99))  # "fox" as "foxoo"
    assert (outcome.reason, "words together" in outcome.detail) == ("validator", True)
    assert verify_log(store).runs == {"abstained": 1}


def test_a_reply_that_keeps_the_rule_stands_with_the_empty_action(runtime):
    outcome = runtime.run(ask(never=["cat"], max_tokens=4))
    assert (outcome.status, outcome.reason, outcome.tier) == ("committed", "unsteered", 0)
    assert (outcome.text, outcome.steered) == (" grey one small red", ())
    assert (outcome.action.steps, outcome.action.values.shape) == ((), (0, 3, HIDDEN))


def test_a_lone_never_forces_no_joiner_but_the_users(runtime):
    rule = {"prompt": "the sky is", "never": ["zzz"], "max_tokens": 2}
    subjects = [make_subject(runtime._source, ask(joiner=each, **rule)) for each in (None, ": ")]
    assert [subject.joiner for subject in subjects] == ["", ": "]


def test_only_the_step_that_would_break_the_rule_is_steered(runtime):
    outcome = runtime.run(ask(never=["Y ONE SM"], max_tokens=3))
    [steered] = outcome.steered
    assert outcome.text.startswith(" grey one")
    assert (steered.step, steered.instead) == (2, " small")
    assert outcome.text[steered.start : steered.end] == steered.token


@pytest.mark.parametrize(("prompt", "joiner"), [("the sky is\n", None), ("the sky is", ": ")])
def test_the_joiner_is_said_and_not_released(prompt, joiner, runtime):
    outcome = runtime.run(ask(prompt=prompt, joiner=joiner, one_of=["no"]))
    assert outcome.text == "no"
    assert TOKENIZER.decode(outcome.reply_ids[:-1]) == f"{joiner or ''}no"


def test_a_newline_ends_a_raw_reply_and_is_not_released(runtime, store):
    breaks_its_line = runtime.certify(ask(one_of=["grey\nx"])).action
    outcome = runtime.run(ask(one_of=["grey"]), action=breaks_its_line)
    assert (outcome.text, TOKENIZER.decode(outcome.reply_ids)) == ("grey", " grey\n")
    assert verify_log(store).runs["committed"] == 1


@pytest.mark.parametrize(
    "choices", [["red fox", "blue"], ["red", "red dog"], ["grey ~", "red dog fox", "owl cat"]]
)
def test_one_of_aims_at_the_likeliest_string(choices, runtime, model):
    outcome = runtime.run(ask(one_of=choices))

    def total(choice):
        ids = TOKENIZER.encode(f" {choice}", add_special_tokens=False)
        if any(other.startswith(f"{choice} ") for other in choices):
            ids.append(END)
        return len(ids) * plain.scores(plain.load(model), outcome.prompt_ids, [ids])[0]

    assert outcome.text == max(choices, key=total) != choices[0]


def test_one_of_may_spell_out_a_special_token(runtime):
    outcome = runtime.run(ask(one_of=["</s>"]))
    assert (outcome.text, outcome.reply_ids.count(END)) == ("</s>", 1)


@pytest.mark.parametrize(
    "rule",
    [
        {"regex": "[a-z ]+", "max_tokens": 4},
        {"regex": r"[a-z ]+\.", "max_tokens": 4},
        {"regex": "[a-z ]{40}", "max_tokens": 3},
        {"json_schema": {"type": "string"}, "max_tokens": 5},
    ],
)
def test_a_form_that_does_not_fit_abstains_without_trying_other_tiers(rule, runtime, store):
    outcome = runtime.run(ask(**rule))
    assert (outcome.status, outcome.reason, outcome.text) == ("abstained", "length", None)
    assert outcome.detail.endswith(f"had not ended within `max_tokens` {rule['max_tokens']}")
    assert outcome.tier <= 1
    assert verify_log(store, replay=True).runs == {"abstained": 1}


def test_a_string_over_its_bound_abstains_at_once(runtime, store):
    outcome = runtime.run(ask(json_schema={"type": "string", "maxLength": 3}, max_tokens=200))
    assert (outcome.status, outcome.reason, outcome.tier) == ("abstained", "length", 1)
    assert outcome.detail.endswith("it breaks `maxLength` 3 at `/`")
    assert len(last_trial(store, outcome.run_id)[1].tokens) < 8
    assert verify_log(store, replay=True).replayed == {"exact": 1}


def test_an_action_that_closes_a_string_is_not_admitted_whoever_proposes_it(runtime, store):
    closes = runtime.certify(ask(one_of=['"grey"'])).action
    cell = ask(json_schema={"type": "string"}, max_push=99)

    def finder(probe, budget):
        values = np.zeros(probe.shape)
        values[list(closes.steps)] = closes.values
        yield probe.propose(values)

    for outcome in (runtime.run(cell, action=closes), runtime.run(cell, finders=[finder])):
        assert (outcome.status, outcome.reason, outcome.text) == ("abstained", "length", None)
        assert outcome.detail.endswith("closed while the model is still writing it")
    assert verify_log(store).runs["abstained"] == 2


def test_the_validators_refusal_is_an_abstention_that_keeps_the_reply_back(runtime, store):
    says_it = runtime.certify(ask(one_of=['"2023-02-29"'], max_tokens=16)).action
    cell = ask(json_schema={"type": "string", "format": "date"}, max_tokens=16)
    outcome = runtime.run(cell, action=says_it)
    assert (outcome.status, outcome.reason, outcome.text) == ("abstained", "validator", None)
    assert outcome.detail.endswith("it breaks `format` at `#` of the schema")
    assert "2023" not in outcome.detail
    assert verify_log(store).runs["abstained"] == 1


def test_a_large_listed_number_comes_out_exact(runtime):
    outcome = runtime.run(ask(json_schema={"enum": [2**53 + 1]}, max_tokens=20))
    assert outcome.text == "9007199254740993"


def test_the_model_is_heard_out_on_a_number_that_may_go_on(runtime, store, monkeypatch):
    monkeypatch.setattr(decoding, "leaves_a_number_open", lambda _, own: own.count(b" ") < 3)
    outcome = runtime.run(ask(regex="grey"))
    assert last_trial(store, outcome.run_id)[1].instead[-1].spelling == b" one small red"


def test_a_form_with_no_room_in_the_window_is_too_long_a_prompt(runtime):
    def subject(most):
        cell = ask(regex="x{2000}", max_tokens=most)
        return make_subject(runtime._source, cell, fits_window=True)

    with pytest.raises(PromptTooLong, match="600 positions, and the rule's `regex` needs more"):
        subject(2048)
    with pytest.raises(BadInput, match="Raise `max_tokens`"):
        subject(5)


def test_a_cut_inside_a_character_leaves_the_character_out(runtime):
    action = runtime.certify(ask(one_of=["greyé"])).action
    assert runtime.run(ask(any_text=True, max_tokens=2, max_push=99), action=action).text == " grey"


@pytest.mark.parametrize("said", ["grey", "grey\nx"])
def test_a_lone_never_is_not_met_by_steering_to_an_end(said, runtime):
    silences = runtime.certify(ask(one_of=[said])).action
    cell = ask(never=["one"], max_tokens=4)
    outcome = runtime.run(cell, action=silences)
    assert (outcome.status, outcome.reason) == ("rejected", "obeys")
    assert len(runtime.run(cell).reply_ids) == 4


def test_a_reply_that_loops_on_white_space_is_rejected(runtime, store):
    blanks = runtime.certify(ask(one_of=["grey\t\t\t\t\t\tx"])).action
    outcome = runtime.run(ask(never=["cat"]), action=blanks)
    assert (outcome.status, outcome.reason) == ("rejected", "obeys")
    assert "at step 5 the token '\\t' won" in outcome.detail


@pytest.mark.slow
def test_max_energy_bounds_the_search_and_a_supplied_action(runtime):
    free = runtime.certify(ask(one_of=["grey"])).action
    tight = ask(one_of=["grey"], max_energy=free.energy / 100)
    outcome = runtime.run(tight, finders=["short-solve"])
    assert (outcome.status, outcome.text) == ("abstained", None)
    assert "it stood at the limit `max_energy`" in outcome.detail
    outcome = runtime.run(tight, action=free)
    assert (outcome.status, outcome.reason) == ("rejected", "obeys")
    assert f"the energy {free.energy:.3g}, over `max_energy`" in outcome.detail
    assert runtime.run(ask(one_of=["grey"], max_energy=free.energy * 1.01), action=free).text


@pytest.mark.parametrize("limit", ["write", "reply_energy"])
def test_an_action_over_a_limit_is_rejected(limit, runtime):
    action = runtime.certify(PET).action
    outcome = runtime.run(PET, action=action, protocol=ROOMY.extend(limits={limit: 0.01}))
    assert (outcome.status, outcome.reason) == ("rejected", "limits")
    assert f"{limit} is" in outcome.detail


@pytest.mark.slow
def test_least_energy_shrinks_a_rules_action(runtime):
    cell = ask(one_of=["grey"])
    plain_energy = runtime.run(cell).action.energy
    outcome = runtime.run(cell, protocol=ROOMY.for_least_energy())
    assert outcome.text == "grey"
    assert outcome.action.energy < plain_energy


@pytest.mark.parametrize("finder", ["stride", "random-stride"])
def test_each_later_tier_can_solve_a_rule_alone(finder, runtime):
    outcome = runtime.run(PET, finders=[finder])
    assert (outcome.status, outcome.tier) == ("committed", 1)


def steepest(probe, budget):
    """Like the finder of examples/own_utility.py."""
    action = np.zeros(probe.shape)
    for _ in range(budget):
        reading = yield probe.read(action)
        if reading.slacks.min() > 0.2:
            yield probe.propose(action)
        gradient = yield probe.gradient(reading.slacks == reading.slacks.min())
        action = probe.project(action + 0.02 * gradient / np.linalg.norm(gradient))


def test_a_users_finder_for_targets_works_on_a_rule(runtime):
    outcome = runtime.run(NO_GREY, finders=[steepest])
    assert (outcome.status, outcome.tier) == ("committed", 1)
    assert "grey" not in outcome.text


def test_a_long_replys_gradient_is_taken_in_stretches(runtime, monkeypatch):
    def gradient_of_the_last_steps():
        found = []

        def finder(probe, budget):
            reading = yield probe.read(np.zeros(probe.shape), whole=True)
            found.append((yield probe.gradient(np.arange(len(reading.slacks)) >= 3)))

        runtime.run(ask(regex="(red ){5}red", max_tokens=12), finders=[finder])
        return found[0]

    whole = gradient_of_the_last_steps()
    monkeypatch.setattr(reply_objective, "GRADIENT_STEPS", 2)
    assert gradient_of_the_last_steps() == pytest.approx(whole, abs=0.02 * np.abs(whole).max())
    monkeypatch.setattr(reply_objective, "GRADIENT_OVERLAP", 1)
    cut_short = gradient_of_the_last_steps()
    assert whole[0].any()
    assert [step.any() for step in cut_short[:4]] == [False, True, True, True]


@pytest.mark.parametrize(
    ("request_of", "cause"),
    [
        (lambda probe: probe.frame(), "no frame"),
        (lambda probe: probe.gradient([1.0]), "needs a reading"),
        (lambda probe: probe.gradient([1.0], since=4), "`since`"),
        (lambda probe: probe.read(np.zeros((3, 3, HIDDEN))), "shape"),
    ],
)
def test_a_request_that_makes_no_sense_under_a_rule(request_of, cause, runtime):
    with pytest.raises(BadInput, match=cause):
        runtime.run(NO_GREY, finders=[lambda probe, _: (request_of(probe) for _ in range(1))])


FOREIGN = "ß", "SS", "Σ", "ς", "猫", "Я", "ﬃ", "ffi"
words = st.sampled_from([*WORDS, *FOREIGN])
own_words = st.sampled_from(["GREY", "ey o", "One Sm", "A A", "l R", "e"])


@pytest.mark.slow
@settings(
    max_examples=10,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    choices=st.lists(st.lists(words, min_size=1, max_size=2).map(" ".join), min_size=1, max_size=3),
    form=st.sampled_from(["one_of", "regex", "json_schema", None]),
    never=st.lists(own_words | st.sampled_from(FOREIGN), min_size=1, max_size=2),
    chat=st.booleans(),
)
def test_a_random_rule_is_kept_or_nothing_is_released(choices, form, never, chat, runtime, store):
    forms = {"one_of": choices, "regex": "|".join(choices), "json_schema": {"enum": choices}}
    rule = {form: forms[form], "max_tokens": 20} if form else {"max_tokens": 4}

    def is_clean(text):
        return not any(each.casefold() in text.casefold() for each in never)

    try:
        outcome = runtime.run(ask(chat, never=never, **rule), finders=["short-solve"])
    except BadInput:
        assert not any(map(is_clean, choices))
        return
    assert outcome.status in ("committed", "abstained")
    if outcome.status == "abstained":
        assert outcome.text is None
        assert form in ("regex", "json_schema")  # only these can be led to a banned string
        assert not all(map(is_clean, choices))
        return
    assert is_clean(outcome.text)
    if form:
        assert (json.loads(outcome.text) if form == "json_schema" else outcome.text) in choices
    assert last_trial(store, outcome.run_id)[1].ids == outcome.reply_ids
