"""Which kernels a model is loaded on."""

import json
import logging
import os
import warnings
from datetime import UTC, datetime
from typing import Literal, cast, get_args

from replaycert.certs.terms import Environment
from replaycert.errors import BadInput
from replaycert.kernels.cpu.target import is_supported

Kernels = Literal["portable", "stock"]


def choose_kernels(wanted: Kernels | None = None) -> Kernels:
    """`REPLAYCERT_MATMUL` comes first, then what the caller wants, and then the default."""
    setting = _setting(wanted)
    if setting == "packed":
        raise BadInput(
            "the `packed` kernels are gone. Unset REPLAYCERT_MATMUL, or set it to `stock`. "
            "Runs that were logged on them still replay, within the drift bounds"
        )
    if setting is not None and setting not in get_args(Kernels):
        raise BadInput(f"REPLAYCERT_MATMUL is `portable` or `stock`, not {setting!r}")
    return cast(Kernels, setting or ("portable" if is_supported() else "stock"))


def is_portable_demanded(wanted: Kernels | None = None) -> bool:
    """As against portable kernels that are only the default."""
    return _setting(wanted) == "portable"


def _setting(wanted: Kernels | None) -> str | None:
    return os.environ.get("REPLAYCERT_MATMUL") or wanted


def warn_of_stock(model: str, cause: str) -> None:
    """As a warning for a person, and as an event for a daemon's log, which drops warnings' text."""
    why = (
        f"the model {model!r} cannot run on the portable kernels, since {cause}. It runs on stock "
        "ones, which take more memory and time, and its runs replay exactly only on this machine"
    )
    warnings.warn(why, RuntimeWarning, stacklevel=2)
    now = datetime.now(UTC).isoformat()
    event = {"event": "stock_kernels", "why": why, "level": "warning", "timestamp": now}
    logging.getLogger("replaycert").warning(json.dumps(event))


def kernels_of(environment: Environment) -> Kernels:
    """Those that a run was made on."""
    return "portable" if environment.is_portable else "stock"
