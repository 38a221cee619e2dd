"""Who a request comes from. It is fixed when the request arrives, whatever is reloaded later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from fastapi import Depends, Request

from replaycert.certs.entries import TokenTerms
from replaycert.certs.terms import SaltedPolicy
from replaycert.daemon.access import Access
from replaycert.formats.token_file import TokenScope, digest_of
from replaycert.rules.policy import Policy

Scope = Literal["operator", TokenScope]


@dataclass(frozen=True, kw_only=True)
class Caller:
    token: TokenTerms | None = None
    """None for the operator."""
    scope: Scope
    salted_policy: SaltedPolicy | None = None
    policy_bans_its_name: bool = False
    """As one that is called "no Acme" does."""

    @property
    def policy(self) -> Policy | None:
        return self.salted_policy.policy if self.salted_policy else None

    @property
    def confined_to(self) -> TokenTerms | None:
        """The token whose runs are all that it may see. None if it may see everyone's."""
        return None if self.scope == "audit" else self.token


class Callers:
    """Those in force."""

    def __init__(self, access: Access, salted: Callable[[Policy], SaltedPolicy]) -> None:
        self._salted = salted
        self.put_in_force(access)

    def find(self, token: str) -> Caller | None:
        """By its digest, so that the time taken tells nothing of any token."""
        return self._by_digest.get(digest_of(token))

    def put_in_force(self, access: Access) -> None:
        """All at once. If any policy cannot be served, it raises and changes nothing."""
        daemons = self._operator_under(access.policy)
        own = {path: self._operator_under(policy) for path, policy in access.own_policies.items()}
        callers: dict[str, Caller] = {}
        if access.operator_token is not None:
            callers[digest_of(access.operator_token)] = daemons
        for each in access.tokens:
            callers[each.sha256] = replace(
                daemons if each.policy is None else own[each.policy],
                token=TokenTerms(each.name, each.id),
                scope=each.scope,
            )
        self._by_digest = callers

    def _operator_under(self, policy: Policy | None) -> Caller:
        if policy is None:
            return Caller(scope="operator")
        is_banned = policy.rule.banned_in(policy.name) is not None
        salted = self._salted(policy)
        return Caller(scope="operator", salted_policy=salted, policy_bans_its_name=is_banned)


async def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


CurrentCaller = Annotated[Caller, Depends(caller_of)]
