"""`--server`: the options that send a command to a daemon, and the client that they make."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from replaycert.terminal import options

if TYPE_CHECKING:
    from replaycert.client.client import Client

THE_OPERATORS = "model", "revision", "device", "store", "key_file"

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


@dataclass(frozen=True)
class ServerOptions:
    server: str | None
    token_file: Path | None
    key: str | None

    def client(self) -> "Client | None":
        """None means that the command runs here."""
        if self.server is None:
            if self.token_file or self.key:
                raise click.UsageError("--token-file and --key go with --server")
            return None
        theirs = [f"--{name.replace('_', '-')}" for name in THE_OPERATORS if is_given(name)]
        if theirs:
            flags = ", ".join(theirs)
            raise click.UsageError(f"with --server, the daemon's operator chooses {flags}")
        token = os.environ.get("REPLAYCERT_TOKEN")
        if self.token_file:
            token = options.read_text(self.token_file)
        if not token:
            raise click.UsageError("--server needs the daemon's token: pass --token-file")
        from replaycert.client.client import Client

        return Client(self.server, token, key=options.text_or_file(self.key))


def is_given(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) is ParameterSource.COMMANDLINE
