import pytest
import torch
from replaycert.engine.forward import forward
from replaycert.kernels.known_answers import sample
from replaycert.kernels.library import library
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from replaycert.kernels import functions
from replaycert.model.source import ModelSource


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [2, 22, 64])
def test_it_gives_the_stock_bits_and_their_gradient(width, dtype):
    queries = sample(1, 5, 3, width).to(dtype).transpose(1, 2).requires_grad_()
    cos, sin = sample(2, 1, 5, width, seed=1).to(dtype)
    stock, _ = apply_rotary_pos_emb(queries, queries, cos, sin)
    assert torch.equal(functions.rotary(library(), "rotary", queries, cos, sin), stock)
    given = sample(*stock.shape, seed=2).to(dtype)
    [expected] = torch.autograd.grad(stock, queries, given)
    assert torch.equal(functions.rotary(library(), "rotary_gradient", given, cos, sin), expected)


def test_a_model_calls_it(model, monkeypatch):
    pair = ModelSource(model).load()
    calls, rotary = [], functions.rotary
    monkeypatch.setattr(functions, "rotary", lambda *given: calls.append(1) or rotary(*given))
    forward(pair.networks["bf16"], [[1, 2]])
    assert len(calls) == 2 * pair.identity.depth
