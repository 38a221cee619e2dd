"""The file of named tokens. It holds the digest of each, and never the token itself."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from replaycert.audit.path_lock import PathLock, require_platform
from replaycert.audit.period import now, spell_time
from replaycert.audit.private_file import create_once, read_secret, replace_secret
from replaycert.errors import BadInput
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Id
from replaycert.wire.v3 import TokenName

MAX_TOKENS = 10_000
MAX_CHARACTERS = 2**26
PREFIX = "rc_"
"""So that one can be told in a leak, and none begins like an option."""

TokenScope = Literal["chat", "run", "audit"]


class NamedToken(Record, frozen=True, kw_only=True):
    name: TokenName
    id: Id
    """Its runs and idempotency keys go by this, since a name may be given again."""
    scope: TokenScope
    policy: str | None = None
    """The path of its own policy."""
    created: str
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}\\Z")]


class _TokenFile(Record, frozen=True):
    version: Literal[1]
    tokens: Annotated[Sequence[NamedToken], Meta(max_length=MAX_TOKENS)]


def digest_of(token: str) -> str:
    """A named token has 256 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


def create_token_file(path: Path) -> None:
    """With no tokens, unless it exists."""
    with _reported(path):
        if not path.exists():
            create_once(path, _text_of([]))


def read_tokens(path: Path) -> Sequence[NamedToken]:
    with _reported(path):
        text = read_secret(path, MAX_CHARACTERS)
    try:
        tokens = msgspec.json.decode(text, type=_TokenFile).tokens
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not a file that `token add` wrote: {error}") from error
    for field in ("name", "id", "sha256"):
        if len({getattr(each, field) for each in tokens}) < len(tokens):
            raise BadInput(f"two tokens in {path} have the same `{field}`")
    return tokens


def add_token(path: Path, name: str, scope: str, policy: Path | None) -> tuple[NamedToken, str]:
    """Returns its record and the token, which cannot be had again."""
    try:
        msgspec.convert(name, TokenName)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(
            "a token's name has 1 to 64 ASCII letters, digits or `._@-`, "
            "and begins with a letter or a digit"
        ) from error
    if policy and scope == "audit":
        raise BadInput("an `audit` token begins no run, so it takes no policy")
    token = PREFIX + secrets.token_urlsafe(32)
    added = NamedToken(
        name=name,
        id=secrets.token_hex(16),
        scope=msgspec.convert(scope, TokenScope),
        policy=_spelt(policy) if policy else None,
        created=spell_time(now()),
        sha256=digest_of(token),
    )
    create_token_file(path)
    with _edited(path) as tokens:
        if any(each.name == name for each in tokens):
            raise BadInput(f"{path} already has a token named {name!r}. Revoke it first")
        if len(tokens) >= MAX_TOKENS:
            raise BadInput(f"a file may hold {MAX_TOKENS:,} tokens at most")
        tokens.append(added)
    return added, token


def revoke_token(path: Path, name: str) -> NamedToken:
    with _edited(path) as tokens:
        revoked = next((each for each in tokens if each.name == name), None)
        if revoked is None:
            raise BadInput(f"{path} has no token named {name[:64]!r}. `token list` lists them")
        tokens.remove(revoked)
    return revoked


@contextmanager
def _edited(path: Path) -> Iterator[list[NamedToken]]:
    require_platform()
    with _reported(path), closing(PathLock.awaited(path)):
        tokens = list(read_tokens(path))
        yield tokens
        replace_secret(path, _text_of(tokens))


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot use the tokens in {path}: {error.strerror}") from error


def _spelt(policy: Path) -> str:
    """A link is not followed, since it may be pointed at a later version."""
    spelt = str(policy.absolute())
    if not spelt.isprintable():
        raise BadInput("the policy's path must be printable UTF-8")
    return spelt


def _text_of(tokens: Sequence[NamedToken]) -> str:
    return msgspec.json.format(msgspec.json.encode(_TokenFile(1, tokens))).decode()
