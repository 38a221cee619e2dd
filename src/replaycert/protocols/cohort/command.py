"""`cohort`: many cells, one verdict."""

from pathlib import Path
from typing import Any, get_args

import click

from replaycert.formats.cells.cells import Cells
from replaycert.protocols.cohort.adjudication import REASONS
from replaycert.protocols.cohort.study import Cohort, report_cohort
from replaycert.protocols.cohort.summary import Replies, Summary
from replaycert.protocols.cohort.wire import Panel
from replaycert.report.page import figure
from replaycert.terminal import options
from replaycert.terminal.declaration import arguments_of, options_of
from replaycert.terminal.output import (
    EXIT_CODES,
    SUCCESS,
    print_facts,
    print_json,
    print_verdict,
    printable,
)
from replaycert.terminal.progress import study_progress

cohort_options = options.together(
    options_of(Cohort),
    click.option("--dry-run", is_flag=True, help="Print the cells, and load and log nothing."),
    options.output,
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
@options_of(Cohort.run)
def run(**given: Any) -> int:
    """Seal a cohort, run it and write its results. The same command continues an interrupted run.

    CELLS is JSON Lines, JSON, CSV or Parquet: our cells, questions with answers or options, chat
    transcripts, or a public dataset's layout. --column maps any other, and --dry-run shows how
    it was read.

    With --one-of, --regex, --json-schema, --rule or a ban, CELLS holds bare prompts, and may be
    a .txt with one a line. A row that has its own target or rule is then unusable.

    \b
    Example:
      replaycert cohort run prompts.txt --chat --json-schema examples/ticket.json --out tickets/
      replaycert cohort run pairs.json --template "The capital of {} is" --out results/
    """
    return _conduct(given, runs=True)


@cohort.command()
@cohort_options
def seal(**given: Any) -> int:
    """Freeze a cohort, its protocol and its criteria in the log. `run` takes the same options.

    \b
    Example:
      replaycert cohort seal cells.csv --plan strict.toml --out results/
    """
    return _conduct(given, runs=False)


@cohort.command()
@click.argument("panel", type=click.Choice(get_args(Panel)))
@cohort_options
@options_of(Cohort.run)
def panel(**given: Any) -> int:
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
    return _conduct(given | {"protocol": given["protocol"] or "paper"}, runs=True)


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
    return _print(report_cohort(out, store=store), out, as_json)


def _conduct(given: dict[str, Any], runs: bool) -> int:
    out, as_json = given["out"], given["as_json"]
    if out is None and not given["dry_run"]:
        raise click.UsageError("Missing option '--out'.")
    study = Cohort(**arguments_of(Cohort, given | {"out": out or ""}))
    if given["dry_run"]:
        return _show(study.cells, as_json)
    if runs:
        with study_progress(f"Checking the cells and loading {given['model']}") as advance:
            summary = study.run(**arguments_of(Cohort.run, given), on_progress=advance)
    else:
        summary = study.seal()
    _warn(study.cells, _skipped(study.cells))
    return _print(summary, out, as_json)


def _show(cells: Cells, as_json: bool) -> int:
    documents = [cell.to_dict() for cell in cells.cells]
    if as_json:
        print_json({"cells": documents})
    else:
        for document in documents:
            print_json(document)
    _warn(cells, sorted(_skipped(cells) + list(cells.warnings())))
    return SUCCESS


def _skipped(cells: Cells) -> list[tuple[int, str]]:
    return [(row, f"skipped: {cause}") for row, cause in cells.unusable]


def _warn(cells: Cells, notes: list[tuple[int, str]]) -> None:
    for row, note in notes:
        click.echo(printable(f"{cells.name}, row {row}: {note}"), err=True)


def _print(summary: Summary, out: Path, as_json: bool) -> int:
    if as_json:
        print_json(summary.to_dict())
        return EXIT_CODES[summary.status]
    reasons = "; ".join(REASONS[reason] for reason in summary.reasons)
    print_verdict(summary.status, reasons, summary.caveats)
    facts = [("cells", _counts(summary))]
    if summary.status != "sealed":
        if summary.replies:
            facts.append(("replies", _replies(summary.replies)))
        facts += _measured(summary)
    if summary.skipped:
        facts.append(("left out", f"{summary.skipped:,} unusable row(s)"))
    facts.append(("model", f"{summary.model}, protocol {summary.protocol}"))
    facts.append(("study", summary.study_id))
    facts.append(("report", str(out / "report.html")))
    print_facts(*facts)
    return EXIT_CODES[summary.status]


def _counts(summary: Summary) -> str:
    counts = {
        "certified" if summary.panel else "committed": summary.certified,
        "of them unsteered": 0 if summary.replies else summary.unsteered,
        "abstained": summary.abstained,
        "failed closed": summary.failed_closed,
        "not yet run": summary.missing,
    }
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"{summary.cells:,}: {listed}"


def _replies(replies: Replies) -> str:
    steps = replies.steered_steps_median
    at = "" if steps is None else f" (at a median of {steps:g} step(s))"
    return (
        f"{replies.cells:,}: {replies.unsteered:,} kept the rule unsteered, "
        f"{replies.steered:,} steered{at}, {replies.abstained:,} abstained"
    )


def _measured(summary: Summary) -> list[tuple[str, str]]:
    def held_to(name: str, words: str) -> str:
        if name in summary.tested:
            return "; Pass " + words.format(getattr(summary.criteria, name))
        return "; not tested" if summary.tested else ""

    energy = f"median {figure(summary.energy_median)}, P99 {figure(summary.energy_p99)}"
    cost = f"median {figure(summary.cost_median)} paired replays"
    facts = [
        ("coverage", f"{summary.coverage:.1%}" + held_to("coverage", "needs {:.1%}")),
        ("energy", energy + held_to("energy_p99", "allows {:g}")),
    ]
    if summary.criteria.target_energy_p99 is not None:
        of_targets = f"P99 {figure(summary.target_energy_p99)}"
        facts.append(("of targets", of_targets + held_to("target_energy_p99", "allows {:g}")))
    facts.append(("by tier", figure(summary.tiers)))
    facts.append(("cost", f"{cost}, {figure(summary.seconds_per_cell)} s a run"))
    if len(summary.arms) > 1:
        facts.append(("s a run, by arm", figure(summary.seconds_by_arm)))
    for name, value in summary.figures.items():
        facts.append((name.replace("_", " "), figure(value)))
    return facts
