import copy
import shutil

import pytest
import torch

from replaycert import BadInput, Runtime
from tests import plain
from tests.cells import EASY

STOCK = "FP32 stock, BF16 stock"
pytestmark = pytest.mark.usefixtures("on_stock")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_the_packed_kernel_is_named_and_agrees_with_stock(family, model_of, monkeypatch):
    with Runtime(model_of(family)) as runtime:
        packed = runtime.certify(EASY, protocol="paper")
        assert runtime.recheck()
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with Runtime(model_of(family)) as runtime:
        stock = runtime.certify(EASY, protocol="paper", action=packed.action)
        assert runtime.run(EASY, protocol="paper").status == "committed"
        with pytest.raises(BadInput, match="matmul was 'FP32 oneDNN packed"):
            runtime.commit(packed.run_id)
    assert (stock.certificate.environment.matmul, stock.model) == (STOCK, packed.model)
    assert stock.certificate.fp32.scores == pytest.approx(packed.certificate.fp32.scores, abs=1e-4)


def test_without_onednn_the_kernel_is_stock(model, monkeypatch):
    monkeypatch.setattr("torch.backends.mkldnn.is_available", lambda: False)
    with Runtime(model) as runtime:
        outcome = runtime.run(EASY)
    assert (outcome.status, outcome.certificate.environment.matmul) == ("committed", STOCK)


@pytest.mark.parametrize(
    ("saved_as", "kernel"),
    [(torch.bfloat16, "oneDNN packed and widened"), (torch.float32, "stock")],
)
def test_without_bf16_instructions_only_equal_weights_are_shared(
    saved_as, kernel, model, tmp_path, monkeypatch
):
    folder = shutil.copytree(model, tmp_path / "model")
    copy.deepcopy(plain.load(model)).to(saved_as).save_pretrained(folder)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    with Runtime(folder) as runtime:
        outcome = runtime.certify(EASY)
    assert outcome.certificate.environment.matmul == f"FP32 oneDNN packed, BF16 {kernel}"
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with Runtime(folder) as runtime:
        stock = runtime.certify(EASY, action=outcome.action).certificate
    ours = outcome.certificate
    assert ours.bf16.scores == pytest.approx(stock.bf16.scores, abs=0.1)
    assert ours.bf16.scores != ours.fp32.scores
