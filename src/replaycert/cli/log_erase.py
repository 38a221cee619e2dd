"""`log erase`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from replaycert.cli.log_options import open_store
from replaycert.defaults import key_path
from replaycert.errors import BadInput
from replaycert.terminal import options
from replaycert.terminal.output import FAILED, NEGATIVE, SUCCESS, print_facts, print_json
from replaycert.terminal.records import with_records

if TYPE_CHECKING:
    from replaycert.audit.erasure import Erased

MOST_NAMED = 20
"""Of the runs that are gone. Those that are left are all named, since they ask for a next step."""
WHY_KEPT = {
    "open": "it is still open. Let it end, or cancel it, and erase it then",
    "study": "it belongs to a study, whose seal holds the same text and whose verdict rests on it",
}
OUT_OF_REACH = (
    "backups, exports, pages, receipts and result files that were made earlier, and what the "
    "file system keeps of deleted data"
)


@click.command()
@click.option("--run", "run_id", metavar="RUN_ID", help="This run.")
@click.option("--id", "cell_id", metavar="ID", help="Every run whose cell has this id.")
@click.option(
    "--until", metavar="TIME", help="Every run through this date, or before this time, in UTC."
)
@options.store
@options.key_file
@options.output
@with_records
def erase(
    run_id: str | None,
    cell_id: str | None,
    until: str | None,
    log: options.StoreOptions,
    as_json: bool,
) -> int:
    """Remove runs' text and evidence for good, and log that. It needs the signing key.

    \b
    Example:
      replaycert log erase --id ticket-4821
    """
    from replaycert.audit.erasure import Eraser
    from replaycert.audit.ledger import Ledger
    from replaycert.reading.filters import Filters, parse_period

    if sum(each is not None for each in (run_id, cell_id, until)) != 1:
        raise click.UsageError("give one of --run, --id and --until")
    end = Filters.parse(parse_period(None, None, until), cell_id=cell_id).period.until
    with open_store(log.store) as opened:  # a ledger would make one where there is none
        folder = opened.folder
    with closing(Ledger(folder, key_path(log.key_file))) as ledger:
        eraser = Eraser(ledger)
        if run_id is not None:
            eraser.erase_run(run_id)
        elif cell_id is not None:
            eraser.erase_cell(cell_id)
        elif end is not None:
            eraser.erase_until(end)
        done = eraser.finish()
    if cell_id is not None and not (done.erased or done.kept or done.failed):
        raise BadInput(f"no run in {folder} has the id {cell_id!r}. One that was erased has none")
    if run_id is not None:
        for name, why in done.kept.items():
            raise BadInput(f"the run {name} cannot be erased: {WHY_KEPT[why]}")
    if as_json:
        print_json(asdict(done) | {"out_of_reach": OUT_OF_REACH})
    else:
        click.echo(f"Erased {len(done.erased):,} run(s).")
        print_facts(*facts_of(done), ("out of reach", OUT_OF_REACH))
    return exit_code(done)


def exit_code(done: "Erased") -> int:
    if done.failed:
        return FAILED
    return NEGATIVE if done.kept or done.damaged else SUCCESS


def facts_of(done: "Erased") -> list[tuple[str, str]]:
    facts = _named("erased", _first(done.erased))
    facts += _named("erased before", done.already_erased)
    for why, words in WHY_KEPT.items():
        kept = [name for name in done.kept if done.kept[name] == why]
        facts += _named("NOT ERASED", kept, f"for each of these, {words}")
    facts += _named("NOT ERASED", [f"{name}: {why}" for name, why in done.failed.items()])
    facts += _named("DAMAGED", done.damaged, "blobs that their trajectories named may be left")
    facts += _named("shared with", done.sharing, "what these runs also need stays")
    facts += _named("quoted by", done.quoting, "these later runs hold a message or a reply of them")
    facts += _named(
        "public",
        _first(done.exposed),
        "an earlier release logged these with public numbers, which stay. From them, anyone "
        "who has the model can confirm a guessed prompt",
    )
    return facts


def _first(ids: Sequence[str]) -> Sequence[str]:
    more = len(ids) - MOST_NAMED
    return [*ids[:MOST_NAMED], f"and {more:,} more"] if more > 0 else ids


def _named(label: str, ids: Sequence[str], note: str | None = None) -> list[tuple[str, str]]:
    lines = [f"{note}:"] if note and ids else []
    lines += ids
    return [("" if number else label, line) for number, line in enumerate(lines)]
