"""What a run's start must satisfy. The ledger and the verifier both check it here."""

from replaycert.certs.obey import Obey
from replaycert.certs.policy import require_kept, require_whole_reply
from replaycert.certs.terms import Subject, Terms
from replaycert.certs.topics import require_fitted_on
from replaycert.errors import BadInput, EvidenceError


def check_start(terms: Terms, subject: Subject | None) -> None:
    """Without its subject, as in a redacted export, only a run's terms can be checked."""
    _check_binding(terms, subject)
    _check_subject_token(terms, subject)
    _check_policy(terms, subject)


def _check_binding(terms: Terms, subject: Subject | None) -> None:
    try:
        terms.abi.require_fit(terms.model.depth)
        if terms.rule is None:
            terms.utility.require_valid(terms.protocol, len(terms.utility.shape.lengths))
        else:
            Obey.require_valid(terms.protocol)
    except BadInput as error:
        raise EvidenceError("binding", str(error)) from error
    if terms.rule and terms.shape:
        raise EvidenceError("binding", "the terms have both a rule and a target")
    if subject is None:
        return
    if subject.version != terms.version:
        raise EvidenceError("binding", "the terms and the subject differ in their format version")
    if subject.digest != terms.subject:
        raise EvidenceError("binding", "the terms name another subject")
    is_listed = len(subject.cell.answers) == len(subject.candidate_ids)
    if not (
        subject.prompt_ids and is_listed and subject.shape == terms.shape and _fits(terms, subject)
    ):
        raise EvidenceError("binding", "the Utility is not that of the run's subject")


def _check_subject_token(terms: Terms, subject: Subject | None) -> None:
    """That it is the token which ends the cell's `subject` takes a tokenizer, and so a replay."""
    if terms.abi.has_subject != (terms.subject_token is not None):
        raise EvidenceError("binding", "the terms' subject token does not fit their positions")
    if subject is None:
        return
    is_named = subject.cell.subject is not None
    if subject.subject_token not in (range(len(subject.prompt_ids)) if is_named else [None]):
        raise EvidenceError("binding", "the subject token does not fit the cell or its prompt")
    try:
        written = subject.token_written_under(terms.protocol)
    except BadInput as error:
        raise EvidenceError("binding", str(error)) from error
    if written != terms.subject_token:
        raise EvidenceError("binding", "the terms name another token than the cell's subject")


def _check_policy(terms: Terms, subject: Subject | None) -> None:
    if subject and terms.policy != (subject.policy.terms if subject.policy else None):
        raise EvidenceError("policy", "the terms name another policy than the subject's")
    try:
        if subject:
            require_kept(subject, terms.protocol)
            require_fitted_on(terms.model, subject.topics)
        elif terms.policy:
            require_whole_reply(terms.protocol)
    except BadInput as error:
        raise EvidenceError("policy", str(error)) from error


def _is_begun(subject: Subject) -> bool:
    """Whether the JSON that the reply goes on with is the end of the caller's message."""
    cell = subject.cell
    given = (cell.begun or "") + (cell.joiner or "")
    return subject.rule.json_schema is not None and given.endswith(subject.form_before)


def _fits(terms: Terms, subject: Subject) -> bool:
    rule, public = subject.cell.rule, terms.rule
    if rule is None or public is None:
        return (
            rule is None and public is None and not (subject.begun_json or subject.reasoning_tags)
        )
    if public.thinks != (subject.reasoning_tags is not None):
        return False
    if subject.reasoning_tags and (subject.joiner or subject.begun_json):
        return False
    if subject.begun_json and not _is_begun(subject):
        return False
    if public.max_push != (rule.most_push if terms.version >= 3 else None):
        return False
    stated = public.max_tokens, public.max_energy, public.may_be_cut
    return stated == (rule.max_tokens, rule.max_energy, rule.form is None)
