"""The studies that need a target refuse a rule, and still seal a protocol's `reply_energy`."""

import json

import numpy as np
import pytest

from replaycert import Action, BadInput, Runtime, check, explain, fit, load_protocol, verify_log
from replaycert.protocols.offset.plan_file import load_offset_settings
from replaycert.protocols.p3c.wording import SHIPPED, load_wording
from tests.cells import EASY

RULED = {"prompt": "the sky is", "rule": {"never": ["grey"]}}
ZERO = Action(np.zeros((3, 3, 256)))


def test_check_and_fit_refuse_a_rule_before_they_read_a_model(tmp_path, store):
    with pytest.raises(BadInput, match="row 1: it has a rule, and `check` and `fit` need"):
        check(ZERO, [RULED], model="absent")
    with pytest.raises(BadInput, match="row 1: it has a rule, and `check` and `fit` need"):
        fit([RULED], tmp_path / "a.safetensors", model="absent")
    with pytest.raises(BadInput, match="made under a rule"):
        check(Action(np.ones((3, 3, 256)), steps=[0, 1, 2]), [EASY], model="absent")
    assert not store.exists()


def test_a_rule_among_targets_is_an_unusable_row(model, store):
    with pytest.raises(BadInput, match="row 2: it has a rule"):
        check(ZERO, [EASY, RULED], model=model)
    assert not store.exists()


def test_the_offset_study_refuses_a_rule_among_its_pairs(tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(RULED))
    (plan := tmp_path / "plan.toml").write_text(
        'model = "m"\nlayer = 1\nbos = true\ntemplate = "{}"\nfit = ["a"]\n'
        'pairs = "pairs.jsonl"\nprefixes = {p = "p"}'
    )
    with pytest.raises(BadInput, match="it has a rule, and the offset study"):
        load_offset_settings(plan)


def test_p3c_has_no_place_for_a_rule(tmp_path):
    (plan := tmp_path / "plan.toml").write_text(SHIPPED.read_text() + '\n[rule]\nnever = ["a"]')
    with pytest.raises(BadInput, match="`rule`"):
        load_wording(plan)


@pytest.mark.slow
@pytest.mark.usefixtures("one_arbitrary_target")
def test_check_and_explain_seal_any_reply_energy(model, store):
    protocol = load_protocol("default").extend(limits={"reply_energy": 2.0})
    with Runtime(model, protocol=protocol, store=store) as runtime:
        outcome = runtime.certify(EASY)
        check(outcome.action, [EASY], model=runtime, controls=1)
        explain(outcome.run_id, model=runtime, others=["grey"], controls=1)
    studies = verify_log(store).studies
    assert [study.status in ("pass", "fail", "measured") for study in studies] == [True, True]
