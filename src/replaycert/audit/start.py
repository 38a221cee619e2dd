"""What a run's start must satisfy. The ledger and the verifier both check it here."""

from replaycert.certs.terms import Subject, Terms
from replaycert.errors import BadInput, EvidenceError


def check_start(terms: Terms, subject: Subject | None) -> None:
    """Without its subject, as in a redacted export, only a run's terms can be checked."""
    try:
        terms.abi.require_fit(terms.model.depth)
        terms.utility.require_valid(terms.protocol, len(terms.shape.lengths))
    except BadInput as error:
        raise EvidenceError("binding", str(error)) from error
    if subject is None:
        return
    if subject.version != terms.version:
        raise EvidenceError("binding", "the terms and the subject differ in their format version")
    if subject.digest != terms.subject:
        raise EvidenceError("binding", "the terms name another subject")
    is_listed = len(subject.cell.answers) == len(subject.candidate_ids)
    if not (subject.prompt_ids and is_listed and subject.shape == terms.shape):
        raise EvidenceError("binding", "the Utility is not that of the run's subject")
