"""The verifier, given the studies and a way to replay. It imports torch only to replay."""

from os import fspath
from pathlib import Path

from replaycert.audit.checkpoint import Verifier
from replaycert.certs.protocol import Protocol
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.protocol_file import load_editions
from replaycert.protocols import registry
from replaycert.verify.report import Verification
from replaycert.verify.verifier import Demands, verify


def verify_log(
    folder: AnyPath,
    *,
    key: str | None = None,
    since: str | None = None,
    allow_redacted: bool = False,
    protocol: Protocol | AnyPath | None = None,
    replay: bool = False,
    model: AnyPath | None = None,
    revision: str | None = None,
    device: str = "cpu",
    stock: bool = False,
) -> Verification:
    """Verify a store or an export, or raise `EvidenceError`.

    `key` is the verifier key and `since` the text of an earlier checkpoint. If `protocol` is given,
    every run must be under it. `replay` also runs the model; `model` and `revision` say where, if
    it has moved. With `stock` it runs on stock kernels, as a check of those that the runs name.
    """
    if stock and not replay:
        raise BadInput("stock kernels are for replaying, so give `replay` too")
    if revision and not replay:
        raise BadInput("a revision is for replaying, so give `replay` too")
    reproduce = None
    if replay:
        from replaycert.runtime.reproducer import Reproducer

        reproduce = Reproducer(None if model is None else fspath(model), revision, device, stock)
    demands = Demands(
        key=None if key is None else Verifier.parse(key),
        since=None if since is None else _as_signed(since),
        allow_redacted=allow_redacted,
        protocols=() if protocol is None else load_editions(protocol),
        reproduce=reproduce,
    )
    found = verify(Path(folder), registry.kinds(), demands)
    if (model or revision) and reproduce and found.replayed and not reproduce.has_used_model:
        named = f"{model or 'its model'} at the revision {revision}" if revision else model
        raise BadInput(f"no run in this log was made on the weights and tokenizer of {named}")
    return found


def _as_signed(checkpoint: str) -> bytes:
    """Without the indents and line ends that copying it may have added."""
    lines = checkpoint.strip().split("\n")
    return "".join(f"{line.strip()}\n" for line in lines).encode()
