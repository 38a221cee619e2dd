"""Which kernels a model is loaded on."""

import os
from typing import Literal, cast, get_args

import torch

from replaycert.certs.terms import Environment
from replaycert.errors import BadInput
from replaycert.kernels.native.target import is_supported

Kernels = Literal["portable", "packed", "stock"]


def choose_kernels(device: torch.device, wanted: Kernels | None = None) -> Kernels:
    """`REPLAYCERT_MATMUL` comes first, then what the caller wants, and then the default."""
    setting = os.environ.get("REPLAYCERT_MATMUL") or wanted
    if setting is not None and setting not in get_args(Kernels):
        raise BadInput(f"REPLAYCERT_MATMUL is `portable`, `packed` or `stock`, not {setting!r}")
    if device.type != "cpu":
        return "stock"
    return cast(Kernels, setting or ("portable" if is_supported() else "packed"))


def kernels_of(environment: Environment) -> Kernels:
    """Those that a run was made on."""
    if environment.matmul.startswith("portable"):
        return "portable"
    return "packed" if "packed" in environment.matmul else "stock"
