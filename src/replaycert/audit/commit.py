"""What a commit decides and releases. The ledger and the verifier both derive it here."""

from typing import NamedTuple

from replaycert.audit.checks import CHECKS, check_stamp, check_state, digest_replays, require
from replaycert.audit.run_audit import Certified
from replaycert.certs.entries import Release, Verdict
from replaycert.certs.events import Trial
from replaycert.certs.terms import Subject
from replaycert.errors import EvidenceError


class FinalReplay(NamedTuple):
    """What the side that holds the model hands over. It carries no verdict."""

    trial: Trial
    release: Release | None
    """What that side would release. Only its uncertified continuation is taken on trust."""


def audit_commit(certified: Certified, final: Trial) -> Verdict:
    """Judge the replay that precedes a commit: it must repeat the certified one bit for bit."""
    try:
        require("order", final.source == "final")
        check_stamp(final.stamp, certified.binding)
        check_state(certified.snapshot, final.before, final.after)
        require("rows", final.borrowed == 0)
        require("action", final.action == certified.action)
        require("final_replay", digest_replays(final) == certified.replays)
    except EvidenceError as error:
        return Verdict("failed_closed", error.check, certified.tier)
    return Verdict("committed", certified.reason, certified.tier, certified.action)


def derive_commit(
    certified: Certified, subject: Subject | None, final: FinalReplay
) -> tuple[Verdict, Release | None]:
    """Without its subject, as in a redacted export, a run has a verdict and no text to derive."""
    verdict = audit_commit(certified, final.trial)
    if verdict.status != "committed" or subject is None:
        return verdict, None
    text = released_text(certified, subject)
    offered = final.release or Release(subject.salt, text, "", ())
    if (offered.salt, offered.text) != (subject.salt, text):
        raise EvidenceError("release", CHECKS["release"])
    if subject.policy and (offered.continuation or offered.continuation_ids):
        raise EvidenceError("policy", "text that nothing certifies is released under a policy")
    if not text and offered.continuation_ids:
        raise EvidenceError("release", "text is released after a target that is not")
    return verdict, Release(subject.salt, text, offered.continuation, offered.continuation_ids)


def released_text(certified: Certified, subject: Subject) -> str:
    if subject.cell.rule is None:
        scores = [each.scores for each in certified.scored]
        return subject.utility(certified.protocol).released_text(subject.cell, scores)
    if certified.reply is None:
        raise EvidenceError("blob", "a text is released, and its reply or its action is missing")
    return subject.text_of(certified.reply)
