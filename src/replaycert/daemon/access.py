"""The tokens and policies, as their files give them. Reading them needs no torch."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from replaycert.audit.private_file import create_once, read_secret
from replaycert.client.messages import TOKEN
from replaycert.errors import BadInput
from replaycert.formats.policy_file import read_policy
from replaycert.formats.token_file import NamedToken, create_token_file, read_tokens
from replaycert.rules.policy import Policy


@dataclass(frozen=True)
class Access:
    operator_token: str | None = field(repr=False)
    policy: Policy | None = None
    """The daemon's: that of the operator, and of each token with none of its own."""
    tokens: Sequence[NamedToken] = ()
    own_policies: Mapping[str, Policy] = field(default_factory=dict)
    """By the path that tokens name."""


@dataclass(frozen=True)
class AccessFiles:
    token_file: Path | None
    tokens_file: Path | None
    policy_file: Path | None

    def create_missing(self) -> None:
        """Only at start-up. Later, a file that is gone is a fault."""
        if self.token_file is None:
            return  # with a new list of tokens alone, nobody could call
        try:
            if not self.token_file.exists():
                create_once(self.token_file, secrets.token_urlsafe(32))
        except OSError as error:
            raise BadInput(f"cannot keep a token in {self.token_file}: {error.strerror}") from error
        if self.tokens_file:
            create_token_file(self.tokens_file)

    def read(self) -> Access:
        policy = read_policy(self.policy_file) if self.policy_file else None
        operator_token = _read_token(self.token_file) if self.token_file else None
        if self.tokens_file is None:
            return Access(operator_token, policy)
        tokens = read_tokens(self.tokens_file)
        paths = dict.fromkeys(each.policy for each in tokens if each.policy is not None)
        own = {path: read_policy(self.tokens_file.parent / path) for path in paths}
        return Access(operator_token, policy, tokens, own)


def _read_token(path: Path) -> str:
    try:
        token = read_secret(path)
    except OSError as error:
        raise BadInput(f"cannot read a token from {path}: {error.strerror}") from error
    if not TOKEN.fullmatch(token):
        raise BadInput(f"{path} must hold one token of 8 or more ASCII characters, with no spaces")
    return token
