"""The first tier under a rule runs only the last blocks, and few rows of the head."""

import numpy as np
import pytest

from replaycert import Runtime
from replaycert.engine.state import State
from replaycert.engine.token_sequence import TokenSequence, advance
from replaycert.tiers import late_sequence
from replaycert.tiers.reply_objective import ReplyObjective
from tests import tiny
from tests.bits import same_bits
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
    monkeypatch.setattr(TokenSequence, "recent", lambda *_: {})
    assert runtime.run(cell).action == helped.action


def test_a_step_that_missed_is_not_run_again_from_the_first_block(runtime, monkeypatch):
    monkeypatch.delattr(late_sequence.LateSequence, "_run_below")
    outcome = runtime.run(ask(regex="[#%=]{3}"))
    assert (outcome.status, outcome.tier) == ("committed", 1)
    assert outcome.action.steps


def test_its_readings_and_gradients_are_those_of_whole_rows(runtime, monkeypatch):
    monkeypatch.setattr(late_sequence, "LEADERS", 10**6)
    answer, others, pairs = ReplyObjective.answer, {}, []

    def both(objective, query):
        """A later tier's objective runs whole rows."""
        other = others.setdefault(objective, ReplyObjective(objective._window, 2))
        found, expected = answer(objective, query), answer(other, query)
        pairs.append((query.call, *(getattr(each, "slacks", each) for each in (found, expected))))
        return found

    monkeypatch.setattr(ReplyObjective, "answer", both)
    assert runtime.run(ask(regex="[#%=]{3}")).status == "committed"
    assert {call for call, *_ in pairs} == {"read", "gradient"}
    for _, found, expected in pairs:
        assert np.linalg.norm(found - expected[: len(found)]) < 0.05 * (1 + np.linalg.norm(found))


def test_after_a_reading_has_misled_it_the_whole_head_is_read(runtime, monkeypatch):
    take = late_sequence._LateRow.take

    def blind(row, tokens, logits):
        take(row, tokens, logits)
        row.logits[list(row.aims)] += 100
        return True

    monkeypatch.setattr(late_sequence._LateRow, "take", blind)
    outcome = runtime.run(PET)
    assert (outcome.status, outcome.tier) == ("committed", 1)


def test_a_steered_step_takes_no_whole_pass_of_its_own(runtime, monkeypatch):
    cell, passes, run = ask(regex="[#%=]{8}"), [], State.run
    runtime.run(cell)  # so that its baseline is kept

    def counted(state, *rows):
        passes.append(any(each.midway is None for each in rows))
        return run(state, *rows)

    monkeypatch.setattr(State, "run", counted)
    outcome = runtime.run(cell)
    assert len(outcome.action.steps) >= 6
    assert passes.count(True) <= len(outcome.reply_ids) + 2


def test_a_step_without_its_write_has_the_same_bits_from_midway(runtime):
    engine, ids = runtime._engine, [7, 8]
    state = State(engine, engine.client(), (0, 5, 6), runtime._source.abi(ROOMY, for_rule=True))
    for port, is_late in ((0, False), (-3, True)):
        sequence, write = (
            TokenSequence(state, "bf16", watches=True),
            np.zeros(state.abi.shape[1:], np.float32),
        )
        write[port] = 0.01
        advance([(sequence, ids)], {0: write, 1: write})
        short = sequence.row_without_write(ids, 1)
        found, expected = state.run(short, sequence.rows(ids, {}, 1, 1))
        assert (short.midway is not None) == is_late
        assert same_bits(found.logits, expected.logits)
