"""`cohort`: many cells, one verdict."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaycert.terminal import options
from replaycert.terminal.output import EXIT_CODES, SUCCESS, print_facts, print_json, printable

if TYPE_CHECKING:
    from replaycert.formats.cohort_file import Cells
    from replaycert.protocols.cohort.summary import Summary

PANELS = "restarts", "transfer", "rediscovery", "proposals", "cascade"

cohort_options = options.together(
    options.cells,
    click.option("--out", metavar="DIR", type=options.FOLDER, help="The folder for the results."),
    click.option("--dry-run", is_flag=True, help="Print the cells, and load and log nothing."),
    click.option("--first-proposal", type=options.FILE, help="Try this action before searching."),
    options.least_energy,
    options.model,
    click.option(
        "--protocol", metavar="NAME", help="`default` (for a panel, `paper`) or a TOML file."
    ),
    options.store,
    options.key_file,
    options.output,
)
run_options = options.together(
    options.device,
    click.option(
        "--ray", metavar="ADDRESS", help="Spread the work over Ray: `local` or a cluster."
    ),
    click.option(
        "--workers", type=click.IntRange(1, 4096), default=2, show_default=True, help="Ray workers."
    ),
)


@click.group()
def cohort() -> None:
    """Run a file of cells, and judge them as a whole.

    \b
    Example:
      replaycert cohort run examples/two-digit.jsonl --protocol paper --out results/
    """


@cohort.command()
@cohort_options
@run_options
def run(device: str, ray: str | None, workers: int, **given: Any) -> int:
    """Seal a cohort, run it and write its results. The same command continues an interrupted run.

    CELLS is JSON Lines, JSON or CSV of our cells, or a file of CAA, model-written evals,
    function-vector pairs, MMLU, BIG-batch or TruthfulQA.

    \b
    Example:
      replaycert cohort run pairs.json --template "The capital of {} is" --out results/
    """
    return _study({"device": device, "ray": ray, "workers": workers}, **given)


@cohort.command()
@cohort_options
def seal(**given: Any) -> int:
    """Freeze a cohort, its protocol and its criteria in the log. `run` takes the same options.

    \b
    Example:
      replaycert cohort seal cells.csv --plan strict.toml --out results/
    """
    return _study(None, **given)


@cohort.command()
@click.argument("panel", type=click.Choice(PANELS))
@cohort_options
@run_options
def panel(device: str, ray: str | None, workers: int, **given: Any) -> int:
    """Run one of the paper's panels on a cohort. It certifies and measures, and commits nothing.

    \b
    restarts     eight random starts for each cell, and how far apart they end
    transfer     each action replayed in every other context; needs a grid
    rediscovery  reference witnesses replayed, then sought again on a short budget
    proposals    every proposal, by the first gate that it failed
    cascade      the tiers against three other solvers, in coverage and cost; needs a grid

    \b
    Example:
      replaycert cohort panel transfer examples/two-digit.jsonl --out transfer/
    """
    return _study({"device": device, "ray": ray, "workers": workers}, **given)


@cohort.command()
@click.argument("out", metavar="DIR", type=options.FOLDER)
@click.option("--store", type=options.FOLDER, help="The log's folder, if it has moved.")
@options.output
def report(out: Path, store: Path | None, as_json: bool) -> int:
    """Write a cohort's results again from the log, finished or not. This needs no model.

    \b
    Example:
      replaycert cohort report results/
    """
    from replaycert.protocols.cohort.api import report_cohort

    return _print(report_cohort(out, store=store), out, as_json)


def _study(
    running: dict[str, Any] | None,
    file: Path,
    out: Path | None,
    dry_run: bool,
    plan: Path | None,
    protocol: str | None,
    least_energy: bool,
    as_json: bool,
    **given: Any,
) -> int:
    from replaycert.formats.action_file import load_action
    from replaycert.formats.protocol_file import load_protocol
    from replaycert.protocols.cohort.api import Cohort
    from replaycert.terminal.progress import progress_bar

    if out is None and not dry_run:
        raise click.UsageError("Missing option '--out'.")
    cells = read_given_cells(file, given)
    chosen = load_protocol(protocol or ("paper" if given.get("panel") else "default"))
    chosen = chosen.for_least_energy() if least_energy else chosen
    given["first_proposal"] = given["first_proposal"] and load_action(given["first_proposal"])
    study = Cohort(cells, out or "", protocol=chosen, criteria=plan, **given)
    if out is None or dry_run:
        return _show(study.cells, as_json)
    if running is None:
        summary = study.seal()
    else:
        with progress_bar(f"Checking the cells and loading {given['model']}") as advance:
            from replaycert.engine.loading import silence_loading

            silence_loading()
            try:
                summary = study.run(on_progress=advance, **running)
            except KeyboardInterrupt:
                click.echo("Repeat the command to continue.", err=True)
                raise
    _warn(study.cells, [(row, f"skipped: {cause}") for row, cause in study.cells.unusable])
    return _print(summary, out, as_json)


def _show(cells: "Cells", as_json: bool) -> int:
    documents = [cell.to_dict() for cell in cells.cells]
    for document in [{"cells": documents}] if as_json else documents:
        print_json(document)
    skipped = [(row, f"skipped: {cause}") for row, cause in cells.unusable]
    _warn(cells, sorted([*skipped, *cells.warnings()]))
    return SUCCESS


def _warn(cells: "Cells", notes: list[tuple[int, str]]) -> None:
    for row, note in notes:
        click.echo(printable(f"{cells.name}, row {row}: {note}"), err=True)


def _print(summary: "Summary", out: Path, as_json: bool) -> int:
    from replaycert.protocols.cohort.adjudication import REASONS
    from replaycert.report.page import figure

    if as_json:
        print_json(summary.to_dict())
        return EXIT_CODES[summary.status]
    s, reasons = summary, "; ".join(REASONS[reason] for reason in summary.reasons)
    click.secho(s.status + (f": {reasons}" if reasons else ""), bold=True)
    counts = {
        "certified" if s.panel else "committed": s.certified,
        "of them unsteered": s.unsteered,
        "abstained": s.abstained,
        "failed closed": s.failed_closed,
        "not yet run": s.missing,
    }
    facts = [
        ("coverage", f"{s.coverage:.1%}; Pass needs {s.criteria.coverage:.1%}"),
        (
            "energy",
            f"median {figure(s.energy_median)}, P99 {figure(s.energy_p99)}; "
            f"Pass allows {s.criteria.energy_p99:g}",
        ),
        ("by tier", figure(s.tiers)),
        (
            "cost",
            f"median {figure(s.cost_median)} paired replays, {figure(s.seconds_per_cell)} s a run",
        ),
        *((name.replace("_", " "), figure(value)) for name, value in s.figures.items()),
    ]
    print_facts(
        ("cells", f"{s.cells:,}: " + ", ".join(f"{n:,} {what}" for what, n in counts.items() if n)),
        *(facts if s.status != "sealed" else []),
        *([("left out", f"{s.skipped:,} unusable row(s)")] if s.skipped else []),
        *([("retried", f"{s.retried:,} run(s) that were cut off")] if s.retried else []),
        ("model", f"{s.model}, protocol {s.protocol}"),
        ("study", s.study_id),
        ("report", str(out / "report.html")),
    )
    return EXIT_CODES[s.status]


COMMANDS = (cohort,)
STUDY_COMMANDS = ()
