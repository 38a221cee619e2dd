"""A model whose own code reads its matrices cannot be traced."""

import json
import logging
import sys
from types import ModuleType

import pytest
from transformers.integrations import hub_kernels
from transformers.models.lfm2 import modeling_lfm2
from transformers.models.llama.modeling_llama import LlamaMLP

from replaycert import BadInput, Runtime
from replaycert.engine.loading import load
from replaycert.model.source import ModelSource
from tests import families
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


@pytest.mark.parametrize(
    ("runs_on", "named"), [("cpu", "stock, causal_conv1d 9.9"), ("cuda", "stock")]
)
def test_a_hybrids_environment_names_the_kernels_that_it_called(
    runs_on, named, tmp_path, monkeypatch
):
    """The package is installed both times, but transformers calls it only on its own devices."""
    package = ModuleType("causal_conv1d")
    package.__version__, package.in_torch = "9.9", modeling_lfm2.causal_conv1d_fn
    exec("def causal_conv1d_fn(x, weight, bias): return in_torch(x, weight, bias)", vars(package))

    def own(*arguments, **named):
        return package.in_torch(*arguments, **named)

    monkeypatch.setitem(sys.modules, "causal_conv1d", package)
    monkeypatch.setitem(hub_kernels._PACKAGE_SUPPORTED_DEVICES, "causal_conv1d", (runs_on,))
    choose = hub_kernels.use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "causal_conv1d")
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", choose(own))
    engine = load(ModelSource(families.save(tmp_path, "lfm2")), "stock")
    assert engine.environment().matmul == named
