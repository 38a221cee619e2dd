from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replaycert import Action, Cell, Runtime
from replaycert.certs.protocol import DEFAULT
from replaycert.engine.probe import Query
from replaycert.engine.replay import replay_target
from replaycert.engine.state import State
from replaycert.runtime.requests import make_subject
from replaycert.tiers.objective import Objective
from tests import tiny

CELLS = [
    Cell(
        prompt="the sky is a big old red sea of one two three", target="cat dog", candidates=["fox"]
    ),
    Cell(prompt="the", target="12", candidates=["13", "green"]),
    Cell(prompt="the", target="owl"),
]


def objective_of(runtime, cell):
    subject, engine = make_subject(runtime._source, cell), runtime._engine
    state = State(engine, engine.client(), subject.prompt_ids, runtime._source.abi(DEFAULT))
    return Objective(state, subject, DEFAULT)


def ask(objective, call, argument):
    return objective.answer(Query(1, call, "fp32", argument))


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in tiny.FAMILIES), ("llama", {"head_dim": 24})],
)
def test_runs_read_together_get_the_scores_of_replay_and_their_own_gradients(
    family, changes, model_of, monkeypatch
):
    monkeypatch.setattr("replaycert.tiers.logit_gradients.TEMPERATURE", 1e-3)  # no smoothing
    actions = np.random.default_rng(0).normal(0, 0.002, (len(CELLS), 3, 3, tiny.HIDDEN))

    def check(cell, action):
        objective = objective_of(runtime, cell)
        reading = ask(objective, "read", action)
        gradient = ask(objective, "gradient", np.ones_like(reading.slacks))
        replayed = replay_target(objective.state, objective.subject, DEFAULT, Action(action))
        assert tuple(reading.scores) == replayed.fp32.scores
        step = 1e-4 * gradient / np.linalg.norm(gradient)
        gained = ask(objective, "read", action + step).slacks.sum() - reading.slacks.sum()
        assert gained == pytest.approx(np.vdot(gradient, step), rel=0.05)

    with Runtime(model_of(family, **changes)) as runtime, ThreadPoolExecutor(len(CELLS)) as pool:
        list(pool.map(check, CELLS, actions))


def test_a_short_prompt_scores_the_same_beside_a_long_one(model_of):
    """GPT-2's positions are learnt, so any shift of them by a neighbour would show."""
    with Runtime(model_of("gpt2")) as runtime:
        long, short = (objective_of(runtime, cell) for cell in CELLS[:2])
        zero = np.zeros(short.state.abi.shape, np.float32)
        _, beside = short.state.run(*(o.state.rows("fp32", o.tree, zero) for o in (long, short)))
        alone = ask(short, "read", zero).scores
        assert short.state.scores(short.tree, beside.logits).tolist() == alone.tolist()
