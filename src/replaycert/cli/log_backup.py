"""`log backup` and `log accept-restore`: a copy of the store, and going back to one."""

from pathlib import Path

import click

from replaycert.cli.log_erase import exit_code, facts_of
from replaycert.cli.log_options import open_store
from replaycert.defaults import key_path
from replaycert.terminal import options
from replaycert.terminal.output import print_facts, print_json, printable

UNKNOWN_LOG = (
    "This machine has no record of the log, so nothing is logged. If the store is an older copy, "
    "repeat any erasure made since, and tell your auditors."
)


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
) -> int:
    """Go on from an older copy of the store: log the loss, and repeat the erasures made since.

    If the copy is from before a change of key, this rotates the key again.

    \b
    Example:
      replaycert log accept-restore
    """
    from replaycert.audit import restore

    with open_store(store) as opened:
        before, kept = str(opened.verifier()), opened.verifier().open(opened.checkpoint()).size
        entry, erasure, is_log_known = restore.accept_restore(opened, key_path(key_file), state)
        key = str(opened.verifier())
    if as_json:
        print_json(
            {
                "accepted": bool(entry),
                "size": kept,
                "lost_size": entry.lost_size if entry else None,
                "key": key,
                "log_known": is_log_known,
                "erased_again": erasure.erased,
                "not_erased": [*erasure.kept, *erasure.failed],
            }
        )
        return exit_code(erasure)
    if entry:
        click.echo(
            f"Logged that a log of {entry.lost_size:,} entries went back to one of {kept:,}.\n"
            "Checkpoints from the lost part no longer verify against this log, so tell your "
            "auditors. Restart any daemon."
        )
    elif is_log_known:
        click.echo("The store holds all that is known to have been signed. No loss is logged.")
    else:
        click.echo(UNKNOWN_LOG)
    if key != before:
        click.echo(f"The copy's key had been retired, so it was rotated again, to:\n  {key}")
    if facts := facts_of(erasure):
        click.echo(f"Erased {len(erasure.erased):,} run(s) again.")
        print_facts(*facts)
    return exit_code(erasure)
