"""`--server`: the options that send a command to a daemon, and the client that they make."""

import os
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from replaycert.terminal import options

if TYPE_CHECKING:
    from replaycert.client.client import Client

THE_OPERATORS = "model", "device", "store", "key_file"

server_options = options.together(
    click.option("--server", metavar="URL", help="Ask this daemon, and load no model here."),
    click.option(
        "--token-file",
        type=options.FILE,
        help="The daemon's token.  [default: the text of $REPLAYCERT_TOKEN]",
    ),
    click.option(
        "--key", help="The verifier key that the daemon's proofs must be under, or a file."
    ),
)


def client_for(given: dict[str, Any]) -> "Client | None":
    """Take the server's options out of `given`. None means that the command runs here."""
    url, token_file, key = (given.pop(name) for name in ("server", "token_file", "key"))
    if url is None:
        if token_file or key:
            raise click.UsageError("--token-file and --key go with --server")
        return None
    if theirs := [f"--{name.replace('_', '-')}" for name in THE_OPERATORS if is_given(name)]:
        raise click.UsageError(f"with --server, the daemon's operator chooses {', '.join(theirs)}")
    token = options.read_text(token_file) if token_file else os.environ.get("REPLAYCERT_TOKEN")
    if not token:
        raise click.UsageError("--server needs the daemon's token: pass --token-file")

    from replaycert.client.client import Client

    return Client(url, token, key=options.text_or_file(key))


def is_given(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) is ParameterSource.COMMANDLINE
