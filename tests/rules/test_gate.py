"""`obeys` and the check of a reply, on records that no model made, at each of their edges."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Action, Cell
from replaycert.audit.reply_check import is_the_action, is_the_reply, keeps_the_rule
from replaycert.certs.gates import Replay
from replaycert.certs.obey import Obey, ReplyFacts, RuleTerms
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.reply import Reply, Token, Writes
from replaycert.certs.terms import Subject
from tests import records

END, CAT, DOG, LINE = Token(1, b""), Token(2, b"cat"), Token(3, b"dog"), Token(4, b"!\n")
SALT = b"s" * 32


def obey(protocol=DEFAULT, max_energy=None, may_be_cut=True):
    return Obey(protocol, RuleTerms("masks", (END.id,), 3, max_energy, may_be_cut))


def reply(*tokens, ending="token", instead=()):
    return Reply(SALT, tokens, ending, instead)


def writing(*steps, size=0.25):
    values = np.zeros((4, 3, 4))
    values[list(steps), 0, 0] = size
    return Action.of_steps(values)


def facts(ending="token", energy=0.0, largest_write=0.0):
    return ReplyFacts(bytes(32), ending, 0, energy, largest_write)


def just_over(number):
    return math.nextafter(number, math.inf)


def test_every_lead_must_reach_the_margin_and_be_a_lead():
    assert obey().holds(facts(), [0.2, 5])
    assert not obey().holds(facts(), [5, math.nextafter(0.2, 0)])
    no_margin = obey(replace(DEFAULT, gates=replace(DEFAULT.gates, margin=0.0)))
    assert (no_margin.holds(facts(), [1e-9]), no_margin.holds(facts(), [0.0])) == (True, False)


@pytest.mark.parametrize(
    ("ending", "under_a_form", "with_none"),
    [
        ("token", True, True),
        ("newline", True, True),
        ("stop", False, True),
        ("limit", False, True),
        ("miss", False, False),
    ],
)
def test_only_a_reply_with_no_form_may_be_cut(ending, under_a_form, with_none):
    assert obey(may_be_cut=False).holds(facts(ending), [1]) == under_a_form
    assert obey().holds(facts(ending), [1]) == with_none


def test_each_limit_holds_at_its_value_and_not_past_it():
    assert obey().is_within_limits(facts(energy=0.5, largest_write=0.05), 3)
    assert not obey().is_within_limits(facts(energy=just_over(0.5)), 3)
    assert not obey().is_within_limits(facts(largest_write=just_over(0.05)), 3)
    assert obey(max_energy=0.1).holds(facts(energy=0.1), [1])
    assert not obey(max_energy=0.1).holds(facts(energy=just_over(0.1)), [1])
    assert [obey(max_energy=most).most_energy(3) for most in (None, 0.1, 9)] == [0.5, 0.1, 0.5]


@pytest.mark.parametrize(("tokens", "allowance"), [(1, 0.5), (256, 0.5), (384, 0.75), (4096, 8)])
def test_a_long_reply_has_more_energy_from_format_3_on(tokens, allowance):
    earlier = obey()
    today = Obey(DEFAULT, replace(earlier.rule, max_push=3.0))
    assert today.is_within_limits(facts(energy=allowance), tokens)
    assert not today.is_within_limits(facts(energy=just_over(allowance)), tokens)
    assert not earlier.is_within_limits(facts(energy=just_over(0.5)), tokens)
    assert Obey(DEFAULT, replace(today.rule, max_energy=0.4)).most_energy(tokens) == 0.4


def test_the_public_facts_count_reached_steps_and_the_energy_of_all():
    found = ReplyFacts.of(reply(CAT, END), writing(1, 2))
    assert (found.steered, found.energy, found.largest_write) == (1, 0.125, 0.25)
    assert ReplyFacts.of(reply(CAT, END), writing()).largest_write == 0


@pytest.mark.parametrize(
    ("said", "step", "is_silenced"),
    [
        (reply(CAT, END, instead=(DOG,)), 1, True),
        (reply(CAT, END, instead=(LINE,)), 1, True),
        (reply(CAT, LINE, ending="newline", instead=(DOG,)), 1, True),
        (reply(CAT, DOG, ending="stop", instead=(CAT,)), 1, True),
        (reply(CAT, END, instead=(DOG,)), 0, False),
        (reply(CAT, DOG, ending="stop", instead=(DOG,)), 1, False),
        (reply(CAT, LINE, ending="newline", instead=(END,)), 1, False),
        (reply(CAT, LINE, ending="newline", instead=(Token(5, b"\n"),)), 1, False),
        (reply(CAT, DOG, ending="limit", instead=(CAT,)), 1, False),
    ],
)
def test_a_lone_never_is_not_met_by_steering_to_an_end(said, step, is_silenced):
    assert obey().is_silenced(said, writing(step)) == is_silenced
    assert not obey(may_be_cut=False).is_silenced(said, writing(step))


def trial_of(said, action, leads=None):
    half = Replay(leads=(1.0,) * (len(said.tokens) if leads is None else leads))
    name, public = Writes.name_of(action, SALT), ReplyFacts.of(said, action)
    return replace(records.trial(), action=name, reply=public, fp32=half, bf16=half)


@pytest.mark.parametrize(
    ("said", "holds"),
    [
        (reply(CAT, END), True),
        (reply(LINE, ending="newline"), True),
        (reply(CAT, CAT, CAT, ending="limit"), True),
        (reply(END, CAT, ending="miss"), True),
        (reply(CAT, DOG), False),
        (reply(END, END), False),
        (reply(END, LINE, ending="newline"), False),
        (reply(CAT, CAT, ending="limit"), False),
        (reply(CAT, END, instead=(DOG,)), False),
    ],
)
def test_a_reply_ends_as_it_says(said, holds):
    assert is_the_reply(trial_of(said, writing()), obey(), writing(), said) == holds


def test_a_trial_is_of_this_reply_and_this_action():
    said, action = reply(CAT, END, instead=(DOG,)), writing(0)
    trial = trial_of(said, action)
    assert is_the_reply(trial, obey(), action, said)
    assert is_the_reply(trial_of(said, action, leads=0), obey(), action, said)
    assert not is_the_reply(trial_of(said, action, leads=1), obey(), action, said)
    assert not is_the_reply(trial, obey(), action, replace(said, tokens=(DOG, END)))
    assert is_the_action(trial, records.SUBJECT, action)
    assert not is_the_action(trial, records.SUBJECT, writing(1))
    assert not is_the_action(trial_of(said, records.ACTION), records.SUBJECT, records.ACTION)


def test_the_text_must_keep_the_rule_and_be_text():
    def keeps(said, action=None, **cell):
        asked = Cell.parse({"prompt": "p", "rule": {"never": ["dog"]}} | cell)
        subject = Subject(SALT, asked, "2026-01-01", (1,), (), 2)
        return keeps_the_rule(subject, obey(), action or writing(), said)

    assert keeps(reply(CAT, END), chat=True)
    assert keeps(reply(CAT, LINE, ending="newline"))
    assert not keeps(reply(CAT, LINE, ending="newline"), chat=True)
    assert not keeps(reply(DOG, END))
    assert not keeps(reply(Token(9, b"\xff"), END))
    assert not keeps(reply(CAT, END, instead=(DOG,)), writing(1))
    assert not keeps(reply(CAT, END), rule=None, target="cat")


def test_the_text_follows_the_joiner_and_stops_where_its_ending_says():
    space, half = Token(6, b" "), Token(7, "é".encode()[:1])
    assert reply(space, CAT, Token(1, b"</s>")).text(" ") == "cat"
    assert reply(CAT, LINE, ending="newline").text("") == "cat!"
    assert reply(CAT, DOG, ending="limit").text("") == "catdog"
    assert reply(CAT, half, ending="limit").text("") == "cat"
    assert reply(space, CAT, DOG, ending="stop").text(" ", ["og", "td", " "]) == "ca"
    for said, joiner, stops in [
        (reply(CAT, END), " ", []),
        (reply(CAT, half, END), "", []),
        (reply(CAT, DOG, ending="stop"), "", ["x"]),
        (reply(CAT, DOG, ending="stop"), "", ["at", "og"]),
    ]:
        with pytest.raises(ValueError, match=r"joiner|stop string|utf-8"):
            said.text(joiner, stops)
