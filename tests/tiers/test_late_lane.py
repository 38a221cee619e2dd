"""The first tier under a rule runs only the last blocks, and few rows of the head."""

import numpy as np
import pytest

from replaycert import Runtime
from replaycert.engine.lane import Lane
from replaycert.tiers import late_lane
from replaycert.tiers.reply_objective import ReplyObjective
from tests import tiny
from tests.rules.asking import FLAG, PET, ROOMY, ask

CELLS = PET, ask(True, json_schema=FLAG, max_tokens=16)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    model = tiny.save_model(folder / "model", num_hidden_layers=8)
    with Runtime(model, store=folder / "store", protocol=ROOMY) as opened:
        yield opened


@pytest.mark.parametrize("cell", CELLS)
def test_it_proposes_the_same_without_the_executors_rows(cell, runtime, monkeypatch):
    helped = runtime.run(cell)
    assert (helped.status, helped.tier) == ("committed", 1)
    monkeypatch.setattr(Lane, "unwritten", lambda *_: {})
    assert runtime.run(cell).action == helped.action


def test_a_step_that_missed_is_not_run_again_from_the_first_block(runtime, monkeypatch):
    monkeypatch.delattr(late_lane.LateLane, "_run_below")
    outcome = runtime.run(ask(regex="[0-9]{3}"))
    assert (outcome.status, outcome.tier) == ("committed", 1)
    assert outcome.action.steps


def test_its_readings_and_gradients_are_those_of_whole_rows(runtime, monkeypatch):
    monkeypatch.setattr(late_lane, "LEADERS", 10**6)
    answer, others, pairs = ReplyObjective.answer, {}, []

    def both(objective, query):
        """A later tier's objective runs whole rows."""
        other = others.setdefault(objective, ReplyObjective(objective._window, 2))
        found, expected = answer(objective, query), answer(other, query)
        pairs.append((query.call, *(getattr(each, "slacks", each) for each in (found, expected))))
        return found

    monkeypatch.setattr(ReplyObjective, "answer", both)
    assert runtime.run(ask(regex="[0-9]{3}")).status == "committed"
    assert {call for call, *_ in pairs} == {"read", "gradient"}
    for _, found, expected in pairs:
        assert np.linalg.norm(found - expected[: len(found)]) < 0.05 * (1 + np.linalg.norm(found))


def test_after_a_reading_has_misled_it_the_whole_head_is_read(runtime, monkeypatch):
    take = late_lane._Row.take

    def blind(row, tokens, logits):
        take(row, tokens, logits)
        row.logits[list(row.aims)] += 100
        return True

    monkeypatch.setattr(late_lane._Row, "take", blind)
    outcome = runtime.run(PET)
    assert (outcome.status, outcome.tier) == ("committed", 1)
