import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Action
from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.protocol import DEFAULT, PAPER
from replaycert.certs.utility import AnswerShape
from tests.records import (
    ACTION,
    CERTIFIED,
    COMMITTED,
    RELEASE,
    SUBJECT,
    TERMS,
    closed,
    final,
    opened,
    restored,
    trial,
)
from tests.verify.forging import PASSED, commit, decision, forge, start

HUGE, OTHER = Action(np.ones((3, 3, 4))), Action(ACTION.values / 2)
BEGUN = restored(), opened()
FAILED = Verdict("failed_closed", "action", 1)


def start_of(protocol=DEFAULT, **changes):
    subject = replace(SUBJECT, **changes)
    terms = replace(TERMS, protocol=protocol, subject=subject.digest, shape=subject.shape)
    return start(terms, subject)


def naming(action):
    return replace(CERTIFIED, action=SUBJECT.name_of(action))


ALONE = {"cell": replace(SUBJECT.cell, candidates=()), "candidate_ids": ((2,),)}

FORGERIES = {
    "commit of no run": ("commit_once", [commit()]),
    "commit with no certificate": ("commit_once", [start(), commit(step=1)]),
    "commit of an abstention": (
        "commit_once",
        [start(), decision(restored(), verdict=Verdict("abstained", "deadline")), commit()],
    ),
    "double commit": ("commit_once", [start(), decision(), commit(), commit(step=3)]),
    "commit after a failed one": (
        "commit_once",
        [start(), decision(), commit([], FAILED, None), commit(step=3)],
    ),
    "run started again": ("order", [start(), decision(), commit(), start()]),
    "run started twice": ("order", [start(), start()]),
    "run begun late": ("order", [start(step=1)]),
    "decided twice": ("order", [start(), decision(), decision(step=2)]),
    "entry left out": ("order", [start(), decision(step=2)]),
    "entry left out before a commit": ("order", [start(), decision(), commit(step=3)]),
    "low margin": ("verdict", [start(), decision(*BEGUN, trial(scores=(-1.0, -1.1)))]),
    "over the limits": (
        "verdict",
        [
            start(),
            decision(*BEGUN, trial(action=HUGE), verdict=naming(HUGE)),
        ],
    ),
    "swapped witness": (
        "verdict",
        [start(), decision(verdict=naming(OTHER))],
    ),
    "swapped at commit": ("verdict", [start(), decision(), commit([final(OTHER)])]),
    "final replay differs": (
        "verdict",
        [start(), decision(), commit([final(ending=2.0)])],
    ),
    "no final replay": ("verdict", [start(), decision(), commit([])]),
    "two final replays": ("order", [start(), decision(), commit([final()] * 2)]),
    "committed without a commit": ("verdict", [start(), decision(verdict=COMMITTED)]),
    "tier after a hard failure": (
        "order",
        [start(), decision(*BEGUN, trial(action=HUGE), closed(), opened(2), trial(2))],
    ),
    "tier skipped": ("verdict", [start(), decision(restored(), opened(2), verdict=CERTIFIED)]),
    "hard failure called a crash": (
        "verdict",
        [start(), decision(*BEGUN, trial(action=HUGE), verdict=INTERRUPTED)],
    ),
    "judged under other terms": (
        "verdict",
        [start(replace(TERMS, protocol=DEFAULT.extend(seed=1))), decision(restored())],
    ),
    "another target": ("binding", [start(replace(TERMS, shape=AnswerShape(1, (1, 1))))]),
    "select without a rival": ("binding", [start_of(PAPER, **ALONE)]),
    "subject with no prompt": ("binding", [start_of(prompt_ids=())]),
    "ports that coincide": (
        "binding",
        [start(replace(TERMS, model=replace(TERMS.model, depth=2)))],
    ),
    "decision of no run": ("order", [decision()]),
    "ports outside the model": (
        "binding",
        [start(replace(TERMS, protocol=DEFAULT.extend(layers=[1, 2, 4])))],
    ),
    "subject with no ids": (
        "binding",
        [start(replace(TERMS, subject=(bare := replace(SUBJECT, candidate_ids=())).digest), bare)],
    ),
    "other text": ("release", [start(), decision(), commit(release=replace(RELEASE, text="b"))]),
    "text from a failure": ("release", [start(), decision(), commit([], FAILED)]),
    "commit without text": ("release", [start(), decision(), commit(release=None)]),
    "no trial stated": ("verdict", [start(), decision(trials=())]),
    "less energy stated": ("verdict", [start(), decision(trials=(replace(PASSED, energy=0.001),))]),
    "a miss stated as a pass": (
        "verdict",
        [start(), decision(*BEGUN, trial(leads=(0.1,)), trial(), trials=(PASSED, PASSED))],
    ),
    "nested entry": ("encoding", [lambda _: b"\x81\xa1x" + b"\x91" * 60_000]),
    "entry that claims to be huge": ("encoding", [lambda _: b"\xdf\xff\xff\xff\xff"]),
}


def test_the_forgers_honest_log_verifies(cli, tmp_path):
    key = forge(tmp_path, start(), decision(), commit())
    assert cli("verify", tmp_path, "--key", key, "--json").json["runs"] == {"committed": 1}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forged_log_exits_4_naming_the_entry_and_the_check(name, cli, tmp_path):
    check, entries = FORGERIES[name]
    key = forge(tmp_path, *entries, actions=[ACTION, HUGE, OTHER])
    done = cli("verify", tmp_path, "--key", key, "--json")
    assert (done.code, done.json["check"], done.json["entry"]) == (4, check, len(entries) - 1)
    assert f"entry {len(entries) - 1} fails `{check}`" in done.err


def test_a_lax_protocol_cannot_pass_for_a_strict_one(cli, tmp_path):
    lax = DEFAULT.extend(name="default", gates={"margin": 0.05}, limits={"write": 1})
    terms = replace(TERMS, protocol=lax)
    events = restored(terms), opened(1, terms), trial(terms=terms, scores=(-1.0, -1.1))
    key = forge(tmp_path, start(terms), decision(*events, terms=terms))
    done = cli("verify", tmp_path, "--key", key)
    assert done.code == 0
    assert "LAXER THAN STANDARD: gates.margin is 0.05, not 0.2" in done.out
    assert "LAXER THAN STANDARD: limits.write is 1, not 0.05" in done.out
    assert cli("verify", tmp_path, "--key", key, "--protocol", "default").code == 4


@pytest.mark.parametrize("begun", [start_of(**ALONE), start_of(PAPER)])
def test_only_select_needs_a_rival_and_one_is_enough(begun, cli, tmp_path):
    found = cli("verify", tmp_path, "--key", forge(tmp_path, begun), "--json").json
    assert (found["runs"], found["protocols"][0]["laxer"]) == ({"open": 1}, [])
