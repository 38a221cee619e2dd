"""`log rotate-key`: the old key signs the log over to a new one."""

from pathlib import Path

import click

from replaycert.cli.log_options import open_store
from replaycert.defaults import key_path
from replaycert.terminal import options
from replaycert.terminal.output import print_json, printable


@click.command("rotate-key")
@options.store
@options.key_file
@options.output
def rotate_key(store: Path | None, key_file: Path | None, as_json: bool) -> None:
    """Replace the signing key. Whoever holds the old verifier key or the new can verify the log.

    \b
    Example:
      replaycert log rotate-key
    """
    from replaycert.audit.checkpoint import Verifier
    from replaycert.audit.key_file import kept_file
    from replaycert.audit.writer import LogWriter

    with open_store(store) as opened:
        writer = LogWriter(opened, key_path(key_file))
        rotation = writer.rotate_key()
    kept = kept_file(writer.key_file, Verifier.parse(rotation.old))
    if as_json:
        return print_json({"key": rotation.new, "old_key": rotation.old, "old_key_file": str(kept)})
    click.echo(f"The log is now signed by:\n  {rotation.new}")
    click.echo("Give that to your auditors, and back the new signing key up.")
    advice = "Delete it once no backup and no other store is under it."
    return click.echo(printable(f"The old signing key is in {kept}. {advice}"))
