"""A writer that names a policy and does not keep it is stopped by the ledger, or by `verify`."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from replaycert import BadInput, Cell, EvidenceError, Rule, verify_log
from replaycert.audit import commit, ledger
from replaycert.certs import terms
from replaycert.certs.chat import Message
from replaycert.certs.policy import require_kept, under_policy
from replaycert.certs.terms import SaltedPolicy, Subject
from replaycert.certs.topics import asked_by_caller
from replaycert.engine import executor
from replaycert.rules.calls import Calls
from replaycert.rules.policy import Policy
from replaycert.runtime import requests
from replaycert.runtime.job import Job
from replaycert.runtime.service import Service
from replaycert.verify import policies
from replaycert.wire.encoding import digest, encode
from replaycert.wire.v3 import MAX_REPLY_TOKENS
from tests.cells import PROMPT
from tests.rules.asking import ROOMY, ask

OWN = {"regex": "[a-z ]+", "never": ["grey"], "stop": ["zz"], "max_tokens": 6, "max_energy": 9}
OWN["never_words"] = ["owl"]
POLICY = SaltedPolicy(bytes(32), Policy(name="p", rule=Rule(**OWN)))
RED = Cell(prompt=PROMPT, target="red")


def run_under_policy(runtime, cell, more=0, policy=POLICY):
    """As a daemon would, but for its own checks."""
    subject = requests.make_subject(runtime._source, cell)
    request = requests.make_request(runtime._source, subject, ROOMY, commits=True, more=more)
    request = request._replace(subject=replace(subject, policy=policy))
    return Job(runtime._engine, request, runtime._ledger, None).result()


@contextmanager
def fails_policy(cause):
    with pytest.raises(EvidenceError, match=f"`policy`: .*{cause}"):
        yield


@pytest.mark.parametrize(
    "looser",
    [
        {"regex": ".+"},
        {"never": ["blue"]},
        {"never_words": []},
        {"max_push": 3.5},
        {"stop": []},
        {"max_tokens": 7},
        {"max_energy": 10},
        {"max_energy": None},
    ],
)
def test_the_ledger_starts_no_run_under_a_looser_rule(runtime, looser):
    with fails_policy("looser"):
        run_under_policy(runtime, ask(**OWN | looser))


def test_a_target_that_breaks_it_fails_verification(runtime, store):
    assert run_under_policy(runtime, RED).text == "red"
    assert verify_log(store).runs == {"committed": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "check_start", lambda *_: None)
        assert run_under_policy(runtime, replace(RED, target="grey")).text == "grey"
    with fails_policy("breaks `never`"):
        verify_log(store)


def test_a_target_that_could_take_too_much_energy_is_refused():
    thrifty = Policy(name="p", rule=Rule(never=["grey"], max_energy=0.01))
    assert thrifty.breach_by_target("red", 1, most_energy=0.02) == "max_energy"
    assert thrifty.breach_by_target("red", 1, most_energy=0.01) is None


@pytest.mark.parametrize(
    ("own", "asked", "both"), [(None, None, 3), (None, 9, 3), (None, 0, 0), (5, None, 5), (5, 4, 4)]
)
def test_a_request_may_only_lower_max_push_and_add_words(own, asked, both):
    policy = Policy(name="p", rule=Rule(never_words=["a"], max_push=own))
    rule = policy.tightened_by(Rule(never_words=["b"], max_push=asked))
    assert (rule.most_push, rule.never_words, rule.any_text) == (both, ("a", "b"), False)
    assert policy.is_kept_under(rule)


def test_a_policy_that_format_2_can_hold_keeps_its_digest():
    old = SaltedPolicy(bytes(32), Policy(name="p", rule=Rule(never=["a"])))
    assert old.terms.digest == digest("policy", terms.POLICY.write(old, 2))
    new = replace(old, policy=Policy(name="p", rule=Rule(never=["a"], max_push=3.0)))
    assert new.terms != old.terms


def test_a_target_may_not_complete_a_ban_in_a_begun_message():
    policy = SaltedPolicy(bytes(32), Policy(name="p", rule=Rule(never_words=["red dog"])))
    cell = Cell(messages=[Message("user", "Which?"), Message("assistant", "A red")], target="dog")
    subject = Subject(bytes(32), cell, "", (1,), ((2,),), version=3, policy=policy)
    with pytest.raises(BadInput, match="breaks `never_words`"):
        require_kept(subject, ROOMY)
    require_kept(replace(subject, version=2), ROOMY)


def test_terms_that_name_another_policy(runtime, monkeypatch):
    measure, other = executor.measure_terms, replace(POLICY, salt=bytes([1]) * 32).terms
    monkeypatch.setattr(executor, "measure_terms", lambda *a: replace(measure(*a), policy=other))
    with fails_policy("another policy"):
        run_under_policy(runtime, RED)


def test_uncertified_text_is_not_released_and_does_not_verify(runtime, store):
    def lets_it_by(certified, subject, final):
        return commit.derive_commit(certified, replace(subject, policy=None), final)

    with fails_policy("nothing certifies"):
        run_under_policy(runtime, RED, more=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "derive_commit", lets_it_by)
        assert run_under_policy(runtime, RED, more=2).continuation
    with fails_policy("nothing certifies"):
        verify_log(store)


INSTRUCTED = SaltedPolicy(bytes(32), Policy(name="p", system="Be kind.", rule=Rule(any_text=True)))


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": PROMPT},
        {"prompt": "Be kind. Or not."},
        {"messages": [Message("system", "Be cruel."), Message("system", "Be kind.")]},
        {"messages": [Message("assistant", "Be kind."), Message("user", "Hi")]},
    ],
)
def test_a_run_that_was_not_given_the_system_prompt_neither_starts_nor_verifies(
    runtime, store, given
):
    cell = Cell(**given, rule=Rule(any_text=True, max_tokens=2))
    with fails_policy("does not begin with the `system`"):
        run_under_policy(runtime, cell, policy=INSTRUCTED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "check_start", lambda *_: None)
        run_under_policy(runtime, cell, policy=INSTRUCTED)
    with fails_policy("does not begin with the `system`"):
        verify_log(store)


@pytest.mark.parametrize("takes_system", [True, False])
@pytest.mark.parametrize("chat", [True, False])
def test_topics_read_the_request_without_the_system_prompt(chat, takes_system):
    cell = under_policy(Cell(prompt="Hi", chat=chat), INSTRUCTED.policy, takes_system)
    assert asked_by_caller(Subject(bytes(32), cell, "", (1,), (), policy=INSTRUCTED)) == ["Hi"]


def test_a_policy_that_format_2_can_hold_keeps_its_salt(model, store):
    rule = dict.fromkeys(["one_of", "regex", "json_schema"]) | {"never": ["a"], "max_tokens": 256}
    rule |= {"max_energy": None, "stop": [], "any_text": False}
    as_it_was = encode(("policy", {"name": "p", "fallback": None, "rule": rule}))
    with Service(model, store=store) as service:
        salted = service.salted(Policy(name="p", rule=Rule(never=["a"])), ROOMY)
        assert salted.salt == service.ledger.derive(as_it_was)


def test_the_notice_follows_text_where_a_call_was_allowed_and_never_a_call():
    policy = SaltedPolicy(bytes(32), Policy(name="p", append="Bye.", rule=Rule(any_text=True)))
    cell = Cell(prompt="a", rule=Rule(calls=Calls(tools={"on": {"type": "object"}})))
    subject = Subject(bytes(32), cell, "", (1,), (), version=3, policy=policy)
    assert subject.appended_to("It is on.") == "\n\nBye."
    assert subject.appended_to('{"name": "on", "arguments": {}}') is None


@pytest.mark.parametrize(
    ("version", "most", "is_met"), [(2, 256, True), (2, 9, False), (3, 256, False)]
)
def test_a_file_with_no_max_tokens_still_stands_for_what_format_2_logged(version, most, is_met):
    given = Policy(name="p", rule=Rule(never=["a"], max_tokens=MAX_REPLY_TOKENS))
    logged = Policy(name="p", rule=Rule(never=["a"], max_tokens=most))
    assert (given in policies._readings(logged, version)) == is_met
