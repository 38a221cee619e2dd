"""Who a request comes from. It is fixed when the request arrives, whatever is reloaded later."""

from collections.abc import Callable
from dataclasses import dataclass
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
    scope: Scope = "operator"
    salted_policy: SaltedPolicy | None = None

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
        self.replace(access)

    def find(self, token: str) -> Caller | None:
        """By its digest, so that the time taken tells nothing of any token."""
        return self._by_digest.get(digest_of(token))

    def replace(self, access: Access) -> None:
        """All at once. If any policy cannot be served, it raises and changes nothing."""
        daemons = self._salted(access.policy) if access.policy else None
        own = {path: self._salted(policy) for path, policy in access.own_policies.items()}
        callers: dict[str, Caller] = {}
        if access.operator_token is not None:
            callers[digest_of(access.operator_token)] = Caller(salted_policy=daemons)
        for each in access.tokens:
            callers[each.sha256] = Caller(
                token=TokenTerms(each.name, each.id),
                scope=each.scope,
                salted_policy=daemons if each.policy is None else own[each.policy],
            )
        self._by_digest = callers


async def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Calling = Annotated[Caller, Depends(caller_of)]
