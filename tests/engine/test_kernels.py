import pytest

from replaycert import BadInput, Runtime
from tests.cells import EASY


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_the_packed_kernel_is_named_and_agrees_with_stock(family, model_of, monkeypatch):
    with Runtime(model_of(family)) as runtime:
        packed = runtime.certify(EASY, protocol="paper")
        assert runtime.recheck()
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with Runtime(model_of(family)) as runtime:
        stock = runtime.certify(EASY, protocol="paper", action=packed.action)
        assert runtime.run(EASY, protocol="paper").status == "committed"
        with pytest.raises(BadInput, match="matmul was 'oneDNN packed FP32"):
            runtime.commit(packed.run_id)
    assert (stock.certificate.environment.matmul, stock.model) == ("stock", packed.model)
    assert stock.certificate.fp32.scores == pytest.approx(packed.certificate.fp32.scores, abs=1e-4)


def test_without_onednn_the_kernel_is_stock(model, monkeypatch):
    monkeypatch.setattr("torch.backends.mkldnn.is_available", lambda: False)
    with Runtime(model) as runtime:
        outcome = runtime.run(EASY)
    assert (outcome.status, outcome.certificate.environment.matmul) == ("committed", "stock")
