"""Against repeng and steering-vectors. See docs/development.md for how to install them."""

import numpy as np
import pytest
import torch

from replaycert import Vector, load_intervention
from replaycert.abi.abi import Abi
from replaycert.engine.loading import load
from replaycert.engine.state import State
from replaycert.engine.steered_state import SteeredState, prefixes_under
from replaycert.formats.gguf_file import write_gguf
from replaycert.model.source import ModelSource
from tests import plain, tiny

ROWS = np.random.default_rng(0).normal(0, 0.3, (2, tiny.HIDDEN))
VECTOR = Vector({1: ROWS[0], 3: ROWS[1]})


def test_repeng_reads_our_gguf_and_we_read_its(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "float_", np.float64, raising=False)  # its annotations need NumPy 1
    repeng = pytest.importorskip("repeng")
    write_gguf(tmp_path / "ours.gguf", VECTOR, "llama")
    read = repeng.ControlVector.import_gguf(tmp_path / "ours.gguf")
    assert read.model_type == "llama"
    assert Vector(read.directions).blob == VECTOR.blob
    repeng.ControlVector("llama", VECTOR.directions).export_gguf(tmp_path / "theirs.gguf")
    assert load_intervention(tmp_path / "theirs.gguf").blob == VECTOR.blob


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_our_steered_logits_are_those_of_steering_vectors(family, model_of):
    theirs = pytest.importorskip("steering_vectors").SteeringVector(
        {layer: torch.tensor(values) for layer, values in VECTOR.directions.items()}
    )
    prompt, answer, stock = (0, 40, 41, 42), (50, 51, 52), plain.load(model_of(family))
    with theirs.apply(stock):
        expected = plain.logits(stock, prompt, answer)[:-1]
    engine = load(ModelSource(model_of(family)))
    unsteered = State(engine, engine.client(), prompt, Abi((1, 2, 3), tiny.HIDDEN))
    state = SteeredState(unsteered, prefixes_under(engine, VECTOR.directions, budget=0))
    [steered] = state.run(state.rows("fp32", state.tree((answer,)), None))
    logits = torch.from_numpy(steered.logits)
    assert (logits - expected).abs().max() < 1e-4
    assert (logits - plain.logits(stock, prompt, answer)[:-1]).abs().max() > 0.1
