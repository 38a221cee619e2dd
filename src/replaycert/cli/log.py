"""`log`: reading a store or an export, and exporting. These need no signing key or torch."""

import shlex
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.cli import log_backup, log_options, log_rotate_key
from replaycert.cli.log_options import FilterOptions, PeriodOptions, SourceOptions, open_store
from replaycert.errors import BadInput
from replaycert.protocols import registry
from replaycert.terminal import options
from replaycert.terminal.output import FAILED, SUCCESS, print_json, printable
from replaycert.terminal.records import with_records

if TYPE_CHECKING:
    from replaycert.reading.audited_run import AuditedRun

FILTERED_RUNS = 50
RUNS_ON_A_PAGE = 200
MOST_RUNS_ON_A_PAGE = 5000


@click.group()
def log() -> None:
    """Read or export the log.

    \b
    Example:
      replaycert log list
    """


for command in (log_backup.backup, log_backup.accept_restore, log_rotate_key.rotate_key):
    log.add_command(command)


@log.command("list")
@log_options.filters
@click.option("--hardest", is_flag=True, help="List steered runs, from the most energy down.")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**62),
    help=f"Only this many of the newest runs.  [default: all, or {FILTERED_RUNS} with a filter]",
)
@click.option("--all", "lists_all", is_flag=True, help="List every run that passes the filters.")
@log_options.source
@options.output
@with_records
def list_runs(
    asked: FilterOptions,
    hardest: bool,
    limit: int | None,
    lists_all: bool,
    source: SourceOptions,
    as_json: bool,
) -> int:
    """List the studies and the runs, oldest first, with totals. Each run listed is audited.

    \b
    Example:
      replaycert log list --store evidence/ --key log.key --day 2026-03-14 --hardest
    """
    from msgspec.structs import replace

    from replaycert.cli.log_view import print_list
    from replaycert.reading import listing

    if limit and lists_all:
        raise click.UsageError("give --limit or --all, and not both")
    filters = replace(asked.parse(), steered=asked.steered or hardest)
    is_runs_alone = limit is not None and filters.study is None
    if filters.in_words() and not lists_all:
        limit = limit or FILTERED_RUNS
    waiting = nullcontext() if limit else _status("Auditing each run; --limit N lists fewer")
    with waiting, source.open() as evidence:
        found = listing.list_runs(evidence, filters, limit, hardest=hardest)
    if not hardest:
        found = replace(found, runs=found.runs[::-1])
    if as_json:
        print_json(found.to_dict())
    else:
        print_list(replace(found, studies=()) if is_runs_alone else found, filters)
    return FAILED if found.unverified else SUCCESS


@log.command()
@click.argument("run_id")
@click.option("--save-action", type=options.FILE, help="Write the run's certified action here.")
@log_options.source
@options.output
@with_records
def show(run_id: str, save_action: Path | None, source: SourceOptions, as_json: bool) -> None:
    """Audit and show one run: its conversation, outcome and proposals. Or one study, by its id.

    \b
    Example:
      replaycert log show 5f0c2a91
    """
    from replaycert.certs.json_values import to_json_values
    from replaycert.cli.log_view import print_run, print_study
    from replaycert.reading.assurance import assurance_of
    from replaycert.reading.audited_run import AuditedRun
    from replaycert.reading.studies import whole_study

    with source.open() as evidence:
        name = evidence.find(run_id)
        if name in evidence.studies():
            if save_action:
                raise BadInput(f"{run_id!r} is a study, and --save-action takes a run")
            study = whole_study(evidence, name, registry.kinds())
            verified = assurance_of(
                evidence, studies=1, recomputed=int(study.recomputed), is_withheld=study.withheld
            )
            if as_json:
                return print_json(to_json_values(study) | {"verified": to_json_values(verified)})
            return print_study(study, verified)
        run = AuditedRun(evidence, name)
        if save_action:
            _save_witness(run, save_action)
        verified = assurance_of(
            evidence, runs=1, is_withheld=evidence.blobs.is_redacted, erased=int(run.is_erased)
        )
        if as_json:
            return print_json(run.to_dict() | {"verified": to_json_values(verified)})
        return print_run(run, verified)


@log.command()
@click.option("--out", metavar="PAGE", type=options.FILE, required=True, help="The file to write.")
@log_options.filters
@click.option(
    "--limit",
    type=click.IntRange(1, MOST_RUNS_ON_A_PAGE),
    default=RUNS_ON_A_PAGE,
    show_default=True,
    help="Show this many of the newest runs in full.",
)
@log_options.source
@options.output
@with_records
def report(
    out: Path, asked: FilterOptions, limit: int, source: SourceOptions, as_json: bool
) -> int:
    """Write one HTML page that says in plain words what was steered, and how hard.

    \b
    Example:
      replaycert log report --store evidence/ --key log.key --day 2026-03-14 --out day.html
    """
    from replaycert.certs.json_values import to_json_values
    from replaycert.cli.log_view import print_failures
    from replaycert.reading.page import make_page, write_page

    filters = asked.parse()
    with source.open() as evidence:
        page = make_page(evidence, filters, registry.kinds(), limit)
    write_page(page, out)
    totals = page.totals
    if as_json:
        facts = {"page": str(out), "shown": page.shown, "totals": totals}
        print_json(to_json_values(facts | {"unverified": page.unverified}))
    else:
        counts = f"{totals.runs:,} run(s), {totals.steered:,} steered, {page.shown:,} on the page"
        click.echo(printable(f"Wrote {out}: {counts}."))
        print_failures(page.unverified)
    return FAILED if page.unverified else SUCCESS


@log.command()
@options.store
@options.output
def key(store: Path | None, as_json: bool) -> None:
    """Print the public verifier key. Give it to auditors by a way that they trust.

    \b
    Example:
      replaycert log key > log.key
    """
    with open_store(store) as opened:
        text = str(opened.verifier())
    return print_json({"key": text}) if as_json else click.echo(text)


@log.command()
@options.store
@options.output
def checkpoint(store: Path | None, as_json: bool) -> None:
    """Print the latest signed checkpoint. Whoever keeps it can later detect a rewrite.

    \b
    Example:
      replaycert log checkpoint > today.checkpoint
    """
    with open_store(store) as opened:
        note = opened.checkpoint()
        opened.verifier().open(note)
    return print_json({"checkpoint": note.decode()}) if as_json else click.echo(note, nl=False)


@log.command()
@options.store
@options.output
def reindex(store: Path | None, as_json: bool) -> None:
    """Build the store's unsigned indexes again from its signed entries, if `verify` faults them.

    This also gives back the disk space of runs that were erased.

    \b
    Example:
      replaycert log reindex
    """
    with open_store(store) as opened:
        with opened.transaction():
            opened.reindex()
        opened.compact()
        runs = len(opened.ids())
    return print_json({"runs": runs}) if as_json else click.echo(f"Indexed {runs:,} run(s).")


@log.command("export")
@click.argument("folder", metavar="DIR", type=options.FOLDER)
@click.option("--run", "run_id", metavar="RUN_ID", help="Only this run, with inclusion proofs.")
@log_options.period
@click.option("--redact", is_flag=True, help="Withhold all text, actions and numbers.")
@options.store
@options.output
@with_records
def export_log(
    folder: Path,
    run_id: str | None,
    when: PeriodOptions,
    redact: bool,
    store: Path | None,
    as_json: bool,
) -> None:
    """Write a folder that a stranger can verify offline: the whole log, one run, or a period.

    \b
    Example:
      replaycert log export evidence/ --day yesterday --redact
    """
    from replaycert.audit.entry_range import completeness_in_words
    from replaycert.audit.export import export, export_period
    from replaycert.verify.erasures import again_if_erased_meanwhile

    period = when.parse()
    if run_id is not None and period.is_bounded:
        raise click.UsageError("give --run or a period, and not both")
    with open_store(store) as opened:
        public = str(opened.verifier())
        if period.is_bounded:
            write = partial(export_period, opened, folder, period, redact)
        else:
            write = partial(export, opened, folder, run_id, redact)
        found = again_if_erased_meanwhile(opened.folder, write)
    if as_json:
        facts = {"folder": str(folder), "entries": found.entries, "redacted": redact}
        if found.coverage:
            facts |= {"runs": len(found.coverage.runs), "complete": found.coverage.complete}
        return print_json(facts | {"exposed": found.exposed, "erased": found.erased, "key": public})
    if found.exposed:
        click.echo(
            "An earlier release logged these with public numbers, from which anyone who has the "
            "model can confirm a guessed prompt. Redacting cannot hide them:"
        )
        click.echo("\n".join(f"  {name}" for name in found.exposed))
    if found.coverage:
        complete, runs, latest = found.coverage
        click.echo(f"This holds the {len(runs):,} run(s) that started {period}, and no studies.")
        click.echo(f"It is {completeness_in_words(complete, latest)}.")
    click.echo(printable(f"Wrote {found.entries:,} entries to {folder}. To check them:"))
    flag = " --allow-redacted" if redact else ""
    flag += " --allow-erased" if found.erased else ""
    click.echo(printable(f"  replaycert verify {shlex.quote(str(folder))} --key {public}{flag}"))
    return click.echo("Give an auditor that key apart from the export.")


def _save_witness(run: "AuditedRun", path: Path) -> None:
    from replaycert.formats.action_file import load_action, save_action
    from replaycert.formats.destination import check_destination

    if run.is_withheld or run.row.status not in ("certified", "committed"):
        why_withheld = "erased" if run.is_erased else "withheld"
        state = why_withheld if run.is_withheld else run.row.status
        raise BadInput(f"the run is {state}, so there is no certified action to save")
    check_destination(path, "an action file", load_action)
    save_action(path, run.run.last_action, run.terms.model)


def _status(text: str) -> AbstractContextManager[object]:
    from replaycert.terminal.progress import status

    return status(text)
