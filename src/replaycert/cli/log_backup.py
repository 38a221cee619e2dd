"""`log backup` and `log accept-restore`: a copy of the store, and going back to one."""

from pathlib import Path

import click

from replaycert.cli.log_options import open_store
from replaycert.defaults import key_path
from replaycert.terminal import options
from replaycert.terminal.output import print_json, printable


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.store
@options.output
def backup(file: Path, store: Path | None, as_json: bool) -> None:
    """Copy the store's database to a new file, even while it is written to. It holds no key.

    To restore it, stop every writer, put it in the store's folder as log.sqlite3, delete any
    log.sqlite3-journal, and run `log accept-restore`.

    \b
    Example:
      replaycert log backup monday.sqlite3
    """
    from replaycert.audit.backup import back_up

    with open_store(store) as opened:
        size = back_up(opened, file).size
    if as_json:
        return print_json({"file": str(file), "entries": size})
    return click.echo(
        printable(f"Wrote {size:,} entries to {file}. Back the signing key up apart.")
    )


@click.command("accept-restore")
@click.option(
    "--state",
    type=options.FOLDER,
    help="Where the newest checkpoint is kept.  [default: $REPLAYCERT_STATE, or the user's own]",
)
@options.store
@options.key_file
@options.output
def accept_restore(
    state: Path | None, store: Path | None, key_file: Path | None, as_json: bool
) -> None:
    """Go on from an older copy of the store, and log that signed entries were lost.

    If the copy is from before a change of key, this rotates the key again.

    \b
    Example:
      replaycert log accept-restore
    """
    from replaycert.audit.writer import Writer

    with open_store(store) as opened:
        writer, before = Writer(opened, key_path(key_file), state), str(opened.verifier())
        kept = opened.verifier().open(opened.checkpoint()).size
        restore = writer.accept_restore()
        key = str(opened.verifier())
    if as_json:
        lost = restore.lost_size if restore else None
        return print_json({"accepted": bool(restore), "size": kept, "lost_size": lost, "key": key})
    if restore is None:
        return click.echo(
            "The store holds all that is known to have been signed. Nothing is logged."
        )
    click.echo(f"Logged that a log of {restore.lost_size:,} entries went back to one of {kept:,}.")
    if key != before:
        click.echo(f"The copy's key had been retired, so it was rotated again, to:\n  {key}")
    return click.echo(
        "Checkpoints from the lost part no longer verify against this log, so tell your auditors.\n"
        "Repeat any erasure made since the copy, and restart any daemon."
    )
