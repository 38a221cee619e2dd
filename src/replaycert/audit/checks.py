"""The run audit's checks by name, and those of them that need no memory of the run."""

from msgspec.structs import replace

from replaycert.certs.events import Measurement, Stamp, Trial
from replaycert.certs.gates import Replay
from replaycert.certs.protocol import PRECISIONS
from replaycert.certs.terms import Terms
from replaycert.errors import EvidenceError
from replaycert.wire.encoding import digest, encode

CHECKS = {
    "binding": "the state, Utility, protocol or environment changed during the run",
    "snapshot": "a snapshot is no longer the original",
    "hooks": "a hook or a patched forward that is not ours is on the model",
    "weights": "the model's weights or modules changed after it was loaded",
    "rng": "global random state was used, by the finder or by another thread while it ran, "
    "and could pass between trials or tiers",
    "probe_tier": "a probe was used outside its tier",
    "probe_budget": "a probe was used past its budget",
    "probe_precision": "a finder read a precision that its tier may not see",
    "ports": "a write did not fire exactly where it should",
    "rows": "a replay read rows that another trial or a finder had computed",
    "numbers": "a replay's numbers do not fit the Utility",
    "order": "events are out of the protocol's order",
    "topics": "the request was not scored, once and first, for each of its policy's topics",
    "action": "the action is not the one that was certified",
    "reply": "the reply is not the one that was replayed, or does not end as recorded",
    "validator": "the masks allowed a reply that the validator refuses",
    "segment": "a segment does not keep the gates, or the reply does not go on from it",
    "final_replay": "the final replay differs from the certificate's",
    "blob": "a stored blob is missing or is not what was logged",
    "release": "the text to release is not the text that was certified",
    "verdict": "the recorded verdict does not follow from the recorded evidence",
}


def as_final(terms: Terms, trial: Trial) -> Trial:
    """What a final replay must give. From format version 3 it reads no baseline."""
    if terms.version < 3:
        return trial
    run = (terms.protocol.serving,) if terms.rule else terms.utility.final_precisions
    fp32, bf16 = (
        replace(half, unsteered=(), zero_differences=0, conditions=())
        if precision in run
        else Replay()
        for precision, half in zip(PRECISIONS, (trial.fp32, trial.bf16), strict=True)
    )
    return replace(trial, fp32=fp32, bf16=bf16)


def digest_replays(trial: Trial) -> bytes:
    # `permutation` tests the scorer, and a final replay does not score the list a second time.
    return digest("replay", encode((replace(trial.fp32, reordered=()), trial.bf16, trial.reply)))


def check_stamp(stamp: Stamp, binding: bytes) -> None:
    require("binding", stamp.binding == binding)
    require("rng", stamp.rng_before == stamp.rng_after)


def check_state(original: bytes | None, *measurements: Measurement) -> None:
    # A hook or a changed weight also spoils a snapshot made under it, so they are named first.
    require("hooks", all(m.hooks == 0 for m in measurements))
    require("weights", all(m.weights == 0 for m in measurements))
    require("snapshot", all(m.snapshot == original for m in measurements))


def check_replays(terms: Terms, fp32: Replay, bf16: Replay) -> None:
    listed = len(terms.utility.shape.lengths)
    _check_replay(terms, fp32, reordered=listed if listed > 1 else 0)
    _check_replay(terms, bf16, reordered=0)
    if fp32.scores and bf16.scores:
        require("numbers", _names(fp32) == _names(bf16))


def _names(replay: Replay) -> list[str]:
    return [each.name for each in replay.conditions]


def _check_replay(terms: Terms, replay: Replay, reordered: int) -> None:
    require("numbers", bool(replay.conditions) == bool(terms.protocol.custom and replay.scores))
    require("numbers", len(set(_names(replay))) == len(replay.conditions))
    if not replay.scores:
        return  # it fails `finite`
    shape = terms.utility.shape
    require("numbers", len(replay.scores) == len(replay.unsteered) == len(shape.lengths))
    require("numbers", len(replay.reordered) == reordered)
    require("numbers", len(replay.leads) <= shape.target_length)
    # Each write fires once in the scoring pass, and once in decoding if that reached its phase.
    decoded = 0 if terms.environment.one_pass else len(replay.leads)
    require("ports", replay.fired == terms.abi.fired(max(shape.lengths), decoded))


def require(check: str, holds: bool) -> None:
    if not holds:
        raise failure(check)


def failure(check: str) -> EvidenceError:
    return EvidenceError(check, CHECKS[check])
