"""Where a rule writes, on a model that is deep enough for its ports to differ from a target's."""

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Action, BadInput, Runtime, load_action, save_action, verify_log
from replaycert.audit.run_audit import RunAudit
from replaycert.wire.v3 import rule_layers
from tests import plain, tiny
from tests.cells import PROMPT
from tests.replies import Script
from tests.rules.asking import PET, ROOMY, exported
from tests.rules.test_decoding import NEAR_TIE, stock_logits

OF_TARGETS, LATE = (3, 6, 9), (9, 10, 11)
PORTS = (3, 6, 9, 10, 11)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=12)


@pytest.fixture(scope="module")
def deep_store(tmp_path_factory):
    return tmp_path_factory.mktemp("deep-store") / "store"


@pytest.fixture(scope="module")
def runtime(deep, deep_store):
    with Runtime(deep, store=deep_store, protocol=ROOMY) as opened:
        yield opened


def written(outcome):
    assert outcome.status == "committed", outcome.detail
    action = outcome.action
    return tuple(np.array(action.layers)[action.values.any(axis=(0, 2))].tolist())


def test_a_rule_gains_the_last_three_blocks():
    assert [rule_layers(depth) for depth in (4, 12, 32)] == [
        (1, 2, 3),
        PORTS,
        (8, 16, 24, 29, 30, 31),
    ]


def test_the_first_tier_writes_late_and_stock_transformers_says_its_reply(runtime, deep, tmp_path):
    outcome = runtime.run(PET)
    assert (outcome.action.layers, written(outcome)) == (PORTS, LATE)
    save_action(path := tmp_path / "action", outcome.action, outcome.model)
    assert load_action(path).values.shape == (len(outcome.action.steps), 5, tiny.HIDDEN)
    steps = stock_logits(plain.load(deep), path, outcome.prompt_ids, outcome.reply_ids)
    for logits, token in zip(steps, outcome.reply_ids, strict=True):
        assert logits.max() - logits[token] <= NEAR_TIE


def test_a_later_tier_writes_to_every_port(runtime):
    def gives_up(probe, budget):
        assert probe.shape == (12, 5, tiny.HIDDEN)
        yield from ()

    protocol = ROOMY.extend(tiers=[{"finder": "short-solve", "budget": 16}] * 2)
    outcome = runtime.run(PET, protocol=protocol, finders=[gives_up, "short-solve"])
    assert written(outcome) == PORTS


def test_a_target_keeps_its_three(runtime):
    zero = Action(np.zeros((3, 3, tiny.HIDDEN)), OF_TARGETS)
    assert runtime.run({"prompt": PROMPT, "target": "grey"}).action.layers == OF_TARGETS
    with pytest.raises(BadInput, match="made for the layers"):
        runtime.run({"prompt": PROMPT, "target": "grey"}, action=Action(zero.values, LATE))


@pytest.mark.parametrize("layers", [(11,), (1, 5, 8, 10)])
def test_a_protocol_names_any_number_of_ports(layers, runtime):
    protocol = ROOMY.extend(layers=layers)
    outcome = runtime.run(PET, protocol=protocol)
    assert (outcome.action.layers, written(outcome)) == (layers, layers[-3:])
    zero = Action(np.zeros((3, len(layers), tiny.HIDDEN)))
    checked = runtime.certify({"prompt": PROMPT, "target": "red"}, action=zero, protocol=protocol)
    assert checked.action.layers == layers


@pytest.mark.parametrize("names_its_layers", [True, False])
def test_an_action_for_the_three_earlier_ports_says_the_same(names_its_layers, runtime):
    old = runtime.run(PET, protocol=ROOMY.extend(layers=OF_TARGETS))
    layers = OF_TARGETS if names_its_layers else None
    new = runtime.run(PET, action=Action(old.action.values, layers, old.action.steps))
    assert (new.reply_ids, new.action.layers, written(new)) == (old.reply_ids, PORTS, OF_TARGETS)


@pytest.mark.parametrize(
    ("ports", "layers", "complaint"),
    [
        (2, None, "has 2 ports"),
        (5, LATE, "has 5 ports"),
        (2, (3, 4), "made for the layers"),
        (2, (9, 9), "made for the layers"),
    ],
)
def test_an_action_for_other_ports_is_refused(ports, layers, complaint, runtime):
    with pytest.raises(BadInput, match=complaint):
        runtime.run(PET, action=Action(np.ones((1, ports, tiny.HIDDEN)), layers, [0]))


def test_its_log_verifies_and_replays(runtime, deep_store, tmp_path):
    runtime.run(PET, protocol=ROOMY.extend(layers=[5, 11]))
    runtime.run(PET)
    key = exported(deep_store, tmp_path / "export")
    assert set(verify_log(tmp_path / "export", key=key, replay=True).replayed) == {"exact"}


def test_a_run_of_format_2_keeps_a_targets_ports():
    terms = Script().terms
    terms = replace(terms, model=replace(terms.model, depth=12))
    assert (terms.abi.layers, replace(terms, version=2).abi.layers) == (PORTS, OF_TARGETS)


def test_a_logged_action_must_have_the_runs_ports(monkeypatch):
    script, full = Script(), np.full
    monkeypatch.setattr(np, "full", lambda shape, push: full((shape[0], 2, 4), push))
    audit = RunAudit(script.terms, script.terms.binding, script.subject)
    for logged in (script.restored(), script.trial("supplied", "a cat", steps=[0])):
        audit.see(logged.event, logged.action, logged.reply)
    assert (audit.verdict.status, audit.verdict.reason) == ("failed_closed", "numbers")
