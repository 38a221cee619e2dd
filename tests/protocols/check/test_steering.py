"""A vector's own rows, and the gradients that train one."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from replaycert import Cell, Vector, check, generate, load_protocol
from replaycert.engine.loading import load_on
from replaycert.model.source import ModelSource
from replaycert.protocols.check.vector_training import SLACK_WANTED, VectorTrainer
from replaycert.protocols.frame.audited_model import AuditedModel
from tests import plain, tiny
from tests.cells import EASY

OPENING = " ".join(tiny.WORDS)  # longer than a block of the KV cache
ROWS = np.random.default_rng(0).normal(0, 0.3, (2, tiny.HIDDEN)).astype(np.float32)
DIRECTIONS = {0: ROWS[0], 2: ROWS[1]}
CELLS = [
    Cell(prompt="the sky is", target="green cat", candidates=["green dog", "red"]),
    Cell(prompt="the sky is a", target="owl", candidates=["fox"]),
    Cell(prompt="the sea", target="blue", candidates=["old sun"]),
]


def test_no_steered_row_reaches_another_prompt_or_another_vector(runtime, model):
    cells = [replace(EASY, prompt=f"{OPENING} {word} is", id=word) for word in ("sky", "sea")]
    vector, options = Vector(DIRECTIONS), {"controls": 1, "benign": ["a cat"]}

    def margins(cells, model):
        rows = check(vector, cells, model=model, **options).figures["rows"]
        return {row["id"]: (row["before"], row["after"]) for row in rows}

    unsteered, steered = margins(cells[1:], model)["sea"]
    assert unsteered != steered
    generate(vector, cells[1].prompt, scale=3, max_tokens=1, model=runtime)
    assert margins(cells, runtime)["sea"] == (unsteered, steered)


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_the_losses_and_their_gradients_are_those_of_autograd_on_the_stock_model(kernels, model):
    source, protocol, stock = ModelSource(model), load_protocol("paper"), plain.load(model)
    audited = AuditedModel(source, load_on(source, kernels), "2030-01-01")
    subjects = [audited.subject(cell) for cell in CELLS]
    trainer, vector = VectorTrainer(audited, protocol, subjects, subjects), torch.tensor(ROWS)
    vector.requires_grad_()

    def log_chances(subject, answer, scale=1):
        def adding(block, row):
            change = scale * vector[row]
            return stock.model.layers[block].register_forward_hook(lambda _, __, out: out + change)

        with adding(0, 0), adding(2, 1):
            logits = stock(torch.tensor([[*subject.prompt_ids, *answer[:-1]]])).logits
        return logits[0, -len(answer) :].log_softmax(dim=-1)

    def shortfall(subject):
        scores = {
            ids: log_chances(subject, ids)[range(len(ids)), list(ids)].mean()
            for ids in subject.candidate_ids
        }
        margins = scores.pop(subject.target_ids) - torch.stack(list(scores.values()))
        shortfalls = SLACK_WANTED + protocol.gates.margin - margins
        return torch.nn.functional.softplus(shortfalls.logsumexp(dim=0))

    def divergences(subject):
        log_p, log_q = (log_chances(subject, subject.target_ids, scale) for scale in (0, 1))
        return (log_p.exp() * (log_p - log_q)).sum(dim=-1)

    for ours, expected in (
        (trainer.loss, torch.stack(list(map(shortfall, subjects))).mean()),
        (trainer.kl, torch.cat(list(map(divergences, subjects))).mean()),
    ):
        size, gradient = ours(range(len(subjects)), DIRECTIONS)
        [theirs] = torch.autograd.grad(expected, vector)
        assert size == pytest.approx(expected.item(), rel=1e-3)
        assert np.linalg.norm(gradient - theirs.numpy()) < 0.02 * theirs.norm()
