"""The policies that a log's runs are bound to, and whether they are the ones demanded."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from replaycert.audit.blobs import Blobs
from replaycert.certs.entries import Entry, LogEntry, Seal, Start
from replaycert.certs.terms import PolicyTerms
from replaycert.errors import EvidenceError
from replaycert.rules.policy import Policy
from replaycert.rules.rule import USUAL_MAX_TOKENS
from replaycert.verify.report import PolicyInForce
from replaycert.wire.encoding import encode
from replaycert.wire.v3 import MAX_REPLY_TOKENS

ONE_PERIOD = "To check the runs of one period alone, export that period"


class Policies:
    """Takes each entry after `Runs` has accepted it, and so has held a run to its own policy."""

    def __init__(self, blobs: Blobs, demanded: Sequence[Policy]) -> None:
        self._blobs = blobs
        self._demanded = {encode(policy): policy for policy in demanded}
        self._runs: Counter[PolicyTerms] = Counter()
        self._texts: dict[PolicyTerms, Policy] = {}
        self._of_erased_runs: dict[PolicyTerms, str] = {}
        """Each with its first such run. Another run may show its text."""

    @property
    def in_force(self) -> tuple[PolicyInForce, ...]:
        return tuple(
            PolicyInForce(terms.name, terms.digest, runs, self._texts.get(terms))
            for terms, runs in self._runs.items()
        )

    @property
    def has_only_a_name(self) -> bool:
        """Whether a demanded policy was matched to one whose text went with its erased runs."""
        return any(terms not in self._texts for terms in self._of_erased_runs)

    def see(self, entry: Entry) -> None:
        if isinstance(entry, Start) and entry.terms.policy:
            self._note(entry, entry.terms.policy)
        if self._demanded and not isinstance(entry, LogEntry):
            self._require_demanded(entry)

    def finish(self) -> None:
        if self._demanded and not self._texts:
            raise _failed("the log holds no run that is not erased, so it shows no policy in force")
        names = {each.name for each in self._demanded.values()}
        for terms, run_id in self._of_erased_runs.items():
            if terms not in self._texts and terms.name not in names:
                raise _failed(
                    f"the erased run {run_id} is bound to a policy named {terms.name!r}, and none "
                    f"that was given has that name. {ONE_PERIOD}"
                )

    def _note(self, start: Start, terms: PolicyTerms) -> None:
        self._runs[terms] += 1
        if terms not in self._texts and not self._blobs.of(start.id).is_redacted:
            salted = self._blobs.subject(start.terms.subject, start.version).policy
            if salted:
                self._texts[terms] = salted.policy

    def _require_demanded(self, entry: Entry) -> None:
        if isinstance(entry, Seal):
            raise _failed(f"no policy binds the study {entry.id}. {ONE_PERIOD}")
        # Knowing the policy from another run does not show that this run keeps it.
        if self._blobs.is_redacted:
            raise _failed(
                f"text of the run {entry.id} is withheld, so its policy cannot be checked. "
                "Ask for an export that is not redacted"
            )
        if not isinstance(entry, Start):
            return
        terms = entry.terms.policy
        if terms is None:
            raise _failed(f"the run {entry.id} is bound to no policy. {ONE_PERIOD}")
        if entry.id in self._blobs.erased:  # any other run of this digest is checked in its place
            self._of_erased_runs.setdefault(terms, entry.id)
            return
        logged = self._texts[terms]
        if not any(encode(each) in self._demanded for each in _readings(logged, entry.version)):
            keys = min((_differences(logged, each) for each in self._demanded.values()), key=len)
            raise _failed(
                f"the run {entry.id} is bound to a policy named {terms.name!r}, which differs "
                f"from the nearest that was given in {' and '.join(keys)}. `verify --json` gives it"
            )


def _readings(logged: Policy, version: int) -> list[Policy]:
    """Before format version 3, a file that stated no `max_tokens` was logged with the usual."""
    if version >= 3 or logged.rule.max_tokens != USUAL_MAX_TOKENS:
        return [logged]
    return [logged, replace(logged, rule=replace(logged.rule, max_tokens=MAX_REPLY_TOKENS))]


def _differences(logged: Policy, given: Policy) -> list[str]:
    ours, theirs = (asdict(each) | asdict(each.rule) | {"rule": None} for each in (logged, given))
    return [f"`{key}`" for key in ours if encode(ours[key]) != encode(theirs[key])]


def _failed(detail: str) -> EvidenceError:
    return EvidenceError("policy", detail)
