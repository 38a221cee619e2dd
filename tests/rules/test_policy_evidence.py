"""A writer that names a policy and does not keep it is stopped by the ledger, or by `verify`."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from replaycert import Cell, EvidenceError, Rule, verify_log
from replaycert.audit import commit, ledger
from replaycert.certs.terms import SaltedPolicy
from replaycert.engine import executor
from replaycert.rules.policy import Policy
from replaycert.runtime import requests
from replaycert.runtime.job import Job
from tests.cells import PROMPT
from tests.rules.asking import ROOMY, ask

OWN = {"regex": "[a-z ]+", "never": ["grey"], "stop": ["zz"], "max_tokens": 6, "max_energy": 9}
POLICY = SaltedPolicy(bytes(32), Policy(name="p", rule=Rule(**OWN)))
RED = Cell(prompt=PROMPT, target="red")


def run_under_policy(runtime, cell, more=0):
    """As a daemon would, but for its own checks."""
    subject = requests.make_subject(runtime._source, cell)
    request = requests.make_request(runtime._source, subject, ROOMY, commits=True, more=more)
    request = request._replace(subject=replace(subject, policy=POLICY))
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
