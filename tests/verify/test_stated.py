"""A redacted export, as a dishonest key holder would write it, can still contradict itself."""

import shutil

import pytest
from msgspec.structs import replace

from replaycert.certs.entries import Decision, Verdict
from tests.records import CERTIFIED, COMMITTED
from tests.verify.forging import PASSED, RUN, commit, decision, forge, start

MISSED = replace(PASSED, bf16=PASSED.bf16 | {"emits": False})
SUPPLIED = replace(MISSED, source="supplied", tier=0)
FAILED = Verdict("failed_closed", "final_replay", 1)


def stating(*trials, verdict=CERTIFIED):
    return decision(trials=trials, verdict=verdict)


def without(gate):
    return replace(PASSED, bf16={name: True for name in PASSED.bf16 if name != gate})


def with_no_trajectory(_):
    return Decision(**RUN, step=1, trajectory=None, verdict=CERTIFIED, trials=(PASSED,))


FORGERIES = {
    "no trial": [stating()],
    "a gate that missed": [stating(MISSED)],
    "a pass that is not the last trial": [stating(PASSED, MISSED)],
    "the margin left out": [stating(without("margin"))],
    "decoding left out": [stating(without("emits"))],
    "one precision": [stating(replace(PASSED, bf16={}))],
    "another tier": [stating(replace(PASSED, tier=2))],
    "no witness": [stating(PASSED, verdict=replace(CERTIFIED, action=None))],
    "no energy": [stating(replace(PASSED, energy=None))],
    "negative energy": [stating(replace(PASSED, energy=-1.0))],
    "steered with no energy": [stating(replace(PASSED, energy=0.0))],
    "steered and called unsteered": [
        stating(PASSED, verdict=replace(CERTIFIED, reason="unsteered"))
    ],
    "trials with no trajectory": [with_no_trajectory],
    "committed by a decision": [stating(PASSED, verdict=replace(COMMITTED, action=None))],
    "rejected by a gate that held": [stating(SUPPLIED, verdict=Verdict("rejected", "margin"))],
    "a finder's action rejected": [stating(MISSED, verdict=Verdict("rejected", "emits"))],
    "another witness committed": [decision(), commit(verdict=replace(COMMITTED, action=bytes(32)))],
    "certified by a commit": [decision(), commit(verdict=CERTIFIED, release=None)],
}


@pytest.fixture
def verified(cli, tmp_path):
    def verify(*entries):
        key = forge(tmp_path, start(), *entries)
        shutil.rmtree(tmp_path / "blobs")
        return cli("verify", tmp_path, "--key", key, "--allow-redacted", "--json")

    return verify


@pytest.mark.parametrize(
    ("status", "entries"),
    [
        ("committed", [stating(MISSED, PASSED), commit()]),
        ("failed_closed", [decision(), commit(verdict=FAILED, release=None)]),
        ("rejected", [stating(SUPPLIED, verdict=Verdict("rejected", "emits"))]),
    ],
)
def test_one_that_agrees_with_itself_verifies_with_its_gates_unchecked(status, entries, verified):
    found = verified(*entries).json
    assert found["runs"] == {status: 1}
    assert any(what.startswith("the gates") for what in found["not_checked"])


@pytest.mark.parametrize("name", FORGERIES)
def test_a_verdict_must_agree_with_what_is_stated(name, verified):
    done = verified(*FORGERIES[name])
    assert (done.code, done.json["check"]) == (4, "verdict")
    assert done.json["entry"] == len(FORGERIES[name])
