"""The verifier, given the studies and a way to replay. It imports torch only to replay."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from os import fspath
from pathlib import Path
from typing import TypeVar

from replaycert.audit.checkpoint import Verifier
from replaycert.audit.stored_run import prefix_of
from replaycert.certs.protocol import Protocol
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.json_text import read_json_text
from replaycert.formats.policy_file import read_policy
from replaycert.formats.protocol_file import load_editions
from replaycert.protocols import registry
from replaycert.verify.erasures import again_if_erased_meanwhile
from replaycert.verify.receipt import VerifiedReceipt, check_receipt, read_receipt
from replaycert.verify.replays import Replayer
from replaycert.verify.report import Verification
from replaycert.verify.utilities import GivenUtility
from replaycert.verify.verifier import Demands, verify

T = TypeVar("T")

NEEDED_TO_REPLAY = "torch", "transformers"


def verify_log(
    folder: AnyPath,
    *,
    key: str | None = None,
    since: str | None = None,
    checkpoint: str | None = None,
    allow_redacted: bool = False,
    allow_erased: bool = False,
    protocol: Protocol | AnyPath | Sequence[Protocol | AnyPath] | None = None,
    policy: AnyPath | Sequence[AnyPath] | None = None,
    utilities: GivenUtility | Sequence[GivenUtility] = (),
    replay: bool = False,
    run: str | Sequence[str] | None = None,
    sample: int | None = None,
    model: AnyPath | None = None,
    revision: str | None = None,
    device: str = "cpu",
    stock: bool = False,
) -> Verification:
    """Verify a store or an export, or raise `EvidenceError`.

    `key` is the verifier key and `since` the text of an earlier checkpoint. If `protocol` is given,
    every run must be under it, and if `policy` is, bound to the policy in that file. Either may
    be a list, of which any will do. `replay` also runs the model; `model` and `revision` say
    where, if it has moved. With `stock` it runs on stock kernels, as a check of those that the
    runs name. `run` (an id, or a list) and `sample` replay only the runs named, and so many others
    drawn at random. If `key` is newer than an export, `checkpoint` is any that it has signed.
    `utilities` are users' own classes, or instances, whose conditions are then derived again.
    """
    if sample is not None and (type(sample) is not int or sample < 1):
        raise BadInput(f"`sample` is a whole number of runs, 1 or more, and not {sample!r}")
    runs: list[str] = _one_or_more("run", run)
    prefixes = tuple(map(prefix_of, runs))
    replay = replay or bool(prefixes or sample)
    if stock and not replay:
        raise BadInput("stock kernels are for replaying, so give `replay` too")
    if revision and not replay:
        raise BadInput("a revision is for replaying, so give `replay` too")
    reproduce = replayer = None
    if replay:
        require_full_install()
        from replaycert.protocols.frame.rerun import rerun_study
        from replaycert.runtime.reproducer import Reproducer

        reproduce = Reproducer(None if model is None else fspath(model), revision, device, stock)
        replayer = Replayer(reproduce, partial(rerun_study, reproduce))
    protocols: list[Protocol | AnyPath] = _one_or_more("protocol", protocol)
    policies: list[AnyPath] = _one_or_more("policy", policy)
    demands = Demands(
        key=None if key is None else Verifier.parse(key),
        since=None if since is None else _as_signed(since),
        later=None if checkpoint is None else _as_signed(checkpoint),
        allow_redacted=allow_redacted,
        allow_erased=allow_erased,
        protocols=tuple(edition for each in protocols for edition in load_editions(each)),
        policies=tuple(read_policy(Path(each)) for each in policies),
        utilities=tuple(_one_or_more("utilities", utilities or None)),
        replayer=replayer,
        named=prefixes,
        sample=sample or 0,
    )
    found = again_if_erased_meanwhile(
        Path(folder), partial(verify, Path(folder), registry.kinds(), demands)
    )
    has_replayed = found.replayed or any(study.replayed for study in found.studies)
    if (model or revision) and reproduce and has_replayed and not reproduce.has_used_model:
        named = f"{model or 'its model'} at the revision {revision}" if revision else model
        which = "that was replayed" if found.sample else "in this log"
        raise BadInput(f"no run {which} was made on the weights and tokenizer of {named}")
    return found


def verify_receipt(
    file: AnyPath, *, key: str, request: AnyPath | None = None, checkpoint: str | None = None
) -> VerifiedReceipt:
    """Verify a receipt, or raise `EvidenceError`.

    `request` is a JSON file of the request that it must answer. If `key` was made after the
    receipt was given out, `checkpoint` is the text of any that `key` has signed.
    """
    text = None if request is None else read_json_text(Path(request))
    later = None if checkpoint is None else _as_signed(checkpoint)
    return check_receipt(read_receipt(Path(file)), Verifier.parse(key), text, later)


def require_full_install() -> None:
    for package in NEEDED_TO_REPLAY:
        if find_spec(package) is None:
            raise BadInput(
                f"replaying runs the model, so it needs the full install, and {package} is not "
                "installed. Run `pip install .` in ReplayCert's folder, "
                "or leave out --replay, --run and --sample"
            )


def _one_or_more(name: str, given: T | Sequence[T] | None) -> list[T]:
    if given is None:
        return []
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given]
    if not given:
        raise BadInput(f"the list for `{name}` is empty. Give None to demand no {name}")
    return list(given)


def _as_signed(checkpoint: str) -> bytes:
    """Without the indents and line ends that copying it may have added."""
    if not isinstance(checkpoint, str):
        raise BadInput(f"give a checkpoint's text, and not a {type(checkpoint).__name__}")
    lines = checkpoint.strip().split("\n")
    return "".join(f"{line.strip()}\n" for line in lines).encode()
