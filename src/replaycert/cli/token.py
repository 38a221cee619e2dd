"""`token`: the named tokens of a daemon."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options
from replaycert.terminal.output import print_json, printable

if TYPE_CHECKING:
    from replaycert.formats.token_file import NamedToken

tokens_file = click.option(
    "--tokens", "path", type=options.FILE, required=True, help="The file that `serve` is given."
)


@click.group()
def token() -> None:
    """Add, list or revoke a daemon's named tokens. It reads them again on SIGHUP.

    \b
    Example:
      replaycert token add shop --tokens tokens.json --scope chat
    """


@token.command()
@click.argument("name")
@tokens_file
@click.option(
    "--scope",
    type=click.Choice(["chat", "run", "audit"]),
    required=True,
    help="Only chat; also certify, commit and read its own runs; or only read, everyone's.",
)
@click.option("--policy", type=options.FILE, help="Its own policy, in place of the daemon's.")
@options.output
def add(name: str, path: Path, scope: str, policy: Path | None, as_json: bool) -> None:
    """Make a token and print it. Only its digest is kept, so it is not shown again.

    \b
    Example:
      replaycert token add shop --tokens tokens.json --scope chat --policy policy.toml
    """
    from replaycert.formats.policy_file import read_policy
    from replaycert.formats.token_file import add_token

    if policy:  # a bad one would stop every reload
        read_policy(policy)
    added, secret = add_token(path, name, scope, policy)
    if as_json:
        print_json(_shown(added) | {"token": secret})
    else:
        click.echo(secret)
    click.echo("It is not shown again. A running daemon takes it after SIGHUP.", err=True)


@token.command("list")
@tokens_file
@options.output
def list_tokens(path: Path, as_json: bool) -> None:
    """List each token's name, scope, age and policy.

    \b
    Example:
      replaycert token list --tokens tokens.json
    """
    from replaycert.formats.token_file import read_tokens

    tokens = read_tokens(path)
    if as_json:
        print_json({"tokens": list(map(_shown, tokens))})
        return
    width = max((len(each.name) for each in tokens), default=0)
    for each in tokens:
        line = f"{each.name:<{width}}  {each.scope:<5}  {each.created}  {each.policy or ''}"
        click.echo(printable(line.rstrip()))


@token.command()
@click.argument("name")
@tokens_file
@options.output
def revoke(name: str, path: Path, as_json: bool) -> None:
    """Remove a token. Its runs stay in the log, and no later token inherits them.

    \b
    Example:
      replaycert token revoke shop --tokens tokens.json
    """
    from replaycert.formats.token_file import revoke_token

    revoked = revoke_token(path, name)
    if as_json:
        print_json(_shown(revoked))
    click.echo("Revoked. A running daemon still takes it until SIGHUP.", err=True)


def _shown(named: "NamedToken") -> dict[str, str | None]:
    return {field: getattr(named, field) for field in ("name", "id", "scope", "policy", "created")}
