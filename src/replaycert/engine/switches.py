"""Torch's process-wide switches that change bits, held steady while a pass runs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


class _PinnedSwitches:
    """Of passes that overlap, the first in sets the switches, and the last out resets them."""

    def __init__(self, device_type: str) -> None:
        self._is_cuda = device_type == "cuda"
        self._lock = threading.Lock()
        self._holders = 0
        self._undo = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._set()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _set(self) -> None:
        backends: Any = torch.backends
        if self._is_cuda:
            operators = backends.cuda.matmul, backends.cudnn.conv
            # cuDNN's attention may not repeat under a mask, and the others are chosen by shape.
            self._undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        else:
            operators = backends.mkldnn.matmul, backends.mkldnn.conv
        for operator in operators:
            rounding = operator.fp32_precision
            if rounding not in ("none", "ieee"):  # FP32 would be computed as TF32 or BF16
                self._undo.callback(setattr, operator, "fp32_precision", rounding)
                operator.fp32_precision = "ieee"


_PINS = {device_type: _PinnedSwitches(device_type) for device_type in ("cpu", "cuda")}


@contextmanager
def steady(device: torch.device) -> Iterator[None]:
    """Keep the caller's settings of torch from changing the arithmetic."""
    with torch.autocast(device.type, enabled=False), _PINS[device.type].held():
        yield
