"""A model whose own code reads its matrices cannot be traced."""

import json
import logging

import pytest
from transformers.models.llama.modeling_llama import LlamaMLP

from replaycert import BadInput, Runtime
from replaycert.engine.loading import load
from replaycert.model.source import ModelSource
from tests.cells import EASY_FLAGS, GIVEN


@pytest.fixture(autouse=True)
def _reads_a_matrix(monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda self, x: forward(self, x) + 0 * self.up_proj.weight[0, 0]
    )


def test_the_move_to_stock_kernels_is_a_warning_and_an_event(model, caplog):
    said = "its code reads the numbers of model.layers.0.mlp.up_proj.weight. It runs on stock"
    with Runtime(model) as runtime, pytest.warns(RuntimeWarning, match=said):
        outcome = runtime.run(GIVEN)
    assert (outcome.status, outcome.certificate.environment.is_portable) == ("committed", False)
    [event] = [json.loads(r.getMessage()) for r in caplog.records if r.levelno == logging.WARNING]
    assert event["event"] == "stock_kernels"
    assert said in event["why"]


def test_it_is_refused_where_portable_kernels_were_asked_for(model, cli, monkeypatch):
    with pytest.raises(BadInput, match="portable kernels were asked for"):
        load(ModelSource(model), "portable")
    monkeypatch.setenv("REPLAYCERT_MATMUL", "portable")
    done = cli("run", *EASY_FLAGS, "--model", model)
    assert done.code == 2
    assert "portable kernels were asked for, and its code reads the numbers of" in done.err
