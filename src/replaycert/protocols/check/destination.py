"""Where a fit saves what it made."""

from pathlib import Path
from typing import cast

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.errors import BadInput
from replaycert.formats.action_file import load_action, save_action
from replaycert.formats.destination import check_destination
from replaycert.formats.gguf_file import require_fitted_here, write_gguf
from replaycert.formats.protocol_file import save_protocol
from replaycert.protocols.check.judge import CheckProcedure
from replaycert.protocols.check.plan import CheckPlan
from replaycert.protocols.frame.study_model import OpenStudy

PROTOCOL_FILE = "protocol.toml"


def require_writable(out: Path, static: bool) -> None:
    if not static and out.suffix.lower() == ".gguf":
        raise BadInput(
            "an action writes to a few tokens only, so it is never saved as GGUF. Use --static"
        )
    suffix = ".gguf" if static else ".safetensors"
    if out.suffix.lower() != suffix:
        raise BadInput(f"name a file that ends in {suffix}, so that `check` can read it")
    if static:
        check_destination(out, "a vector that `fit` made", require_fitted_here)
    else:
        check_destination(out, "an action file", load_action)


def save_fitted(opened: OpenStudy[CheckPlan], out: Path) -> str | None:
    """Write what was fitted, if it may be kept, and say where."""
    session, source = opened.session, opened.source
    judge = opened.step_judge
    if judge.first is None or judge.verdict.status == "invalid" or "fit" in judge.verdict.reasons:
        return None
    fitted = cast(CheckProcedure, judge.procedure).intervention
    if isinstance(fitted, Vector):
        write_gguf(out, fitted, source.config.model_type, is_fitted=True)
    else:
        abi = source.abi(session.study.plan.protocol)
        save_action(
            out, Action.from_blob(fitted.blob, abi.layers, abi.positions), judge.first.model
        )
    if judge.chosen_protocol and judge.chosen_protocol != session.study.plan.protocol:
        save_protocol(session.out / PROTOCOL_FILE, judge.chosen_protocol)
    return str(out)
