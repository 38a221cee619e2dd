import json

import pytest

from replaycert import BadInput
from replaycert.protocols.methods.attribution import AttributionThresholds
from replaycert.protocols.offset.plan_file import load_offset_settings


def test_inputs_with_conflicting_answers_are_left_out(plan, public_data):
    pairs = public_data / "function_vectors/next_item.json"
    settings, left_out = load_offset_settings(plan(pairs=str(pairs), cases={}))
    rows = json.loads(pairs.read_text())
    conflicts = {a["input"] for a in rows for b in rows if a["input"] == b["input"] and a != b}
    assert len(left_out) == sum(row["input"] in conflicts for row in rows) > 0
    assert settings.cases.keys() == {row["input"] for row in rows} - conflicts - {"1", "2", "3"}


def test_the_thresholds_are_under_the_key_rule(plan):
    settings, _ = load_offset_settings(plan(rule={"gain": 0.5}))
    assert settings.thresholds == AttributionThresholds(gain=0.5)
    with pytest.raises(BadInput, match="unknown field `thresholds`"):
        load_offset_settings(plan(thresholds={"gain": 0.5}))


def test_an_input_may_not_be_listed_twice(plan):
    with pytest.raises(BadInput, match="is twice in `fit`"):
        load_offset_settings(plan(fit=["1", "1 "]))
