"""Who a request comes from. It is fixed when the request arrives, whatever is reloaded later."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Request

from replaycert.certs.terms import SaltedPolicy
from replaycert.rules.policy import Policy

Scope = Literal["operator", "chat", "run", "audit"]


@dataclass(frozen=True, kw_only=True)
class Caller:
    name: str | None = None
    """Of its token. The operator's has none."""
    scope: Scope = "operator"
    salted_policy: SaltedPolicy | None = None

    @property
    def policy(self) -> Policy | None:
        return self.salted_policy.policy if self.salted_policy else None


async def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Calling = Annotated[Caller, Depends(caller_of)]
