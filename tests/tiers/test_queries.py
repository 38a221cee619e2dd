import numpy as np
import pytest
import torch
from replaycert.tiers.queries import answer

from replaycert import Action, Cell, Runtime
from replaycert.certs.protocol import DEFAULT
from replaycert.engine.probe import Query
from replaycert.engine.replay import replay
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


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_runs_read_together_get_the_scores_of_replay_and_their_own_gradients(
    family, model_of, monkeypatch
):
    monkeypatch.setattr("replaycert.tiers.objective.TEMPERATURE", 1e-3)  # no smoothing
    with Runtime(model_of(family)) as runtime, torch.no_grad():
        runner = runtime._runner
        subjects = [make_subject(runtime._source, cell) for cell in CELLS]
        for subject in subjects:
            runner.cached_state(subject, DEFAULT).state.prepare()
        objectives = [
            Objective(runner.cached_state(s, DEFAULT).state, s, DEFAULT, {}) for s in subjects
        ]
        actions = np.random.default_rng(0).normal(0, 0.002, (len(CELLS), 3, 3, tiny.HIDDEN))

        def ask(objectives, call, arguments):
            queries = [Query(1, call, "fp32", argument) for argument in arguments]
            return answer(runner.probe_models, list(zip(objectives, queries, strict=True)))

        ask(objectives, "read", actions * 0)  # the second reading starts at the first port
        readings = ask(objectives, "read", actions)
        gradients = ask(objectives, "gradient", [np.ones_like(r.slacks) for r in readings])
        for objective, action, reading, gradient in zip(
            objectives, actions, readings, gradients, strict=True
        ):
            replayed = replay(objective.state, objective.subject, DEFAULT, Action(action), "fp32")
            assert reading.scores == pytest.approx(replayed.scores, abs=1e-4)
            step = 1e-4 * gradient / np.linalg.norm(gradient)
            [moved] = ask([objective], "read", [action + step])
            gained = moved.slacks.sum() - reading.slacks.sum()
            assert gained == pytest.approx(np.vdot(gradient, step), rel=0.05)


def test_a_short_prompt_scores_the_same_beside_a_long_one(model_of):
    """GPT-2's positions are learnt, so any shift of them by a neighbour would show."""
    long, short = CELLS[:2]
    with Runtime(model_of("gpt2")) as runtime, torch.no_grad():
        runner = runtime._runner

        def read(*cells):
            asked = []
            for cell in cells:
                subject = make_subject(runtime._source, cell)
                state = runner.cached_state(subject, DEFAULT).state
                state.prepare()
                query = Query(1, "read", "fp32", np.zeros(state.abi.shape))
                asked.append((Objective(state, subject, DEFAULT, {}), query))
            return answer(runner.probe_models, asked)[-1].scores

        assert read(long, short) == pytest.approx(read(short), abs=1e-5)
