from contextlib import ExitStack

import pytest
import torch

from replaycert import BadInput, Runtime
from replaycert.engine.environment import require_true_fp32
from replaycert.engine.switches import _PINS
from tests.cells import EASY


@pytest.fixture
def lower():
    """Sets an operator's FP32 precision for one test."""
    with ExitStack() as undo:

        def set_precision(operator, precision):
            undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            operator.fp32_precision = precision

        yield set_precision


def test_on_a_gpu_a_pass_has_true_fp32_and_one_attention_kernel(lower):
    cuda = torch.backends.cuda
    lower(cuda.matmul, "tf32")

    def switches():
        others = (
            cuda.cudnn_sdp_enabled(),
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
        )
        return cuda.matmul.fp32_precision, any(others)

    with _PINS["cuda"].held():
        with _PINS["cuda"].held():
            assert switches() == ("ieee", False)
        assert switches() == ("ieee", False)
    assert switches() == ("tf32", True)


def test_a_callers_low_precision_does_not_reach_a_certificate(model, monkeypatch, lower):
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with Runtime(model) as runtime:
        clean = runtime.certify(EASY)
    lower(torch.backends.mkldnn.matmul, "bf16")
    with Runtime(model) as runtime:
        assert runtime.certify(EASY, action=clean.action).certificate == clean.certificate
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def test_a_variable_that_forces_tf32_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    require_true_fp32(torch.device("cpu"))
    with pytest.raises(BadInput, match="NVIDIA_TF32_OVERRIDE"):
        require_true_fp32(torch.device("cuda"))
