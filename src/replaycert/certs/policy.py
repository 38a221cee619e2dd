"""What a run must be, to be held to a policy. The daemon, the ledger and the verifier ask here."""

from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Utility
from replaycert.errors import BadInput


def require_kept(subject: Subject, protocol: Protocol) -> None:
    """Whatever this run could release must keep its policy, if it has one."""
    if subject.policy is None:
        return
    require_whole_reply(protocol)
    policy, rule = subject.policy.policy, subject.cell.rule
    if subject.cell.sampling and subject.cell.sampling.top_logprobs:
        raise BadInput("no gate judges the tokens of `top_logprobs`, so a policy refuses it")
    if rule is not None:
        if not policy.is_kept_under(rule):
            raise BadInput(f"the rule is looser than the policy {policy.name!r}")
        return
    begun, joiner = subject.cell.begun, subject.cell.joiner
    before = "" if begun is None else begun + (" " if joiner is None else joiner)
    key = policy.breach_by_target(
        subject.target, len(subject.target_ids), protocol.limits.energy, before, subject.version
    )
    if key == "max_energy":
        raise BadInput(
            f"a target may take more energy than the policy {policy.name!r} allows. "
            "Give it as a rule, with `one_of`"
        )
    if key:
        raise BadInput(f"the target breaks `{key}` of the policy {policy.name!r}")


def require_whole_reply(protocol: Protocol) -> None:
    if not Utility.kind_of(protocol).decodes:
        raise BadInput(
            f"the protocol {protocol.name!r} selects from a list, and does not show what the "
            "model would say, so it is refused under a policy"
        )


def require_no_more(tokens: int) -> None:
    if tokens:
        raise BadInput("nothing certifies `more`, so it is refused under a policy")
