"""`log`: reading and exporting a store. None of this needs the signing key or torch."""

import shlex
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaycert.defaults import store_path
from replaycert.terminal import options
from replaycert.terminal.output import print_facts, print_json, printable

if TYPE_CHECKING:
    from replaycert.audit.store import Store
    from replaycert.audit.stored_run import StoredRun

PROMPT_WIDTH = 48


@click.group()
def log() -> None:
    """Read or export the log.

    \b
    Example:
      replaycert log list
    """


@log.command("list")
@click.option("--limit", type=click.IntRange(1, 2**62), help="Only this many of the newest runs.")
@options.store
@options.output
def list_runs(limit: int | None, store: Path | None, as_json: bool) -> None:
    """List the runs, oldest first.

    \b
    Example:
      replaycert log list --limit 20
    """
    from replaycert.audit.stored_run import StoredRun

    with _open(store) as opened:
        runs = (StoredRun.find(opened, run_id) for run_id in opened.ids(limit=limit or -1)[::-1])
        if as_json:
            return print_json({"runs": list(map(_row, runs))})
        for run in runs:
            row, (_, asked) = _row(run), _asked(run)
            status = row["status"] + (f" ({row['reason']})" if row["reason"] else "")
            prompt = (
                row["prompt"]
                if len(row["prompt"]) <= PROMPT_WIDTH
                else f"...{row['prompt'][3 - PROMPT_WIDTH :]}"
            )
            line = f"{row['run_id']}  {row['time']}  {status:<22} {prompt} -> {asked}"
            click.echo(printable(line))
    return None


@log.command()
@click.argument("run_id")
@options.store
@options.output
def show(run_id: str, store: Path | None, as_json: bool) -> None:
    """Show one run: its outcome, and every proposal that was replayed.

    \b
    Example:
      replaycert log show 5f0c2a91
    """
    from replaycert.audit.stored_run import StoredRun
    from replaycert.cli.outcome_view import print_outcome

    with _open(store) as opened:
        run = StoredRun.find(opened, run_id)
        row, outcome = _row(run), run.verdict and run.outcome()
        entries = [index for index, _ in opened.entries_of(run.id)]
        judged = run.proposals()
    if as_json:
        proposals = [
            {"tier": t.stamp.tier, "source": t.source, "action": t.action.hex(), "failed": gate}
            for t, gate in judged
        ]
        document = outcome.to_dict() if outcome else {}
        return print_json(row | document | {"entries": entries, "proposals": proposals})
    print_facts(
        ("prompt", row["prompt"]),
        _asked(run),
        ("started", row["time"]),
        ("model", run.terms.model.name),
        ("entries", ", ".join(map(str, entries))),
        *(
            (f"tier {t.stamp.tier}", f"{t.source}: {f'missed {gate}' if gate else 'passed'}")
            for t, gate in judged
        ),
    )
    click.echo()
    return print_outcome(outcome) if outcome else click.echo("open: the run has no verdict yet")


@log.command()
@options.store
@options.output
def key(store: Path | None, as_json: bool) -> None:
    """Print the public verifier key. Give it to auditors by a way that they trust.

    \b
    Example:
      replaycert log key > log.key
    """
    with _open(store) as opened:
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
    with _open(store) as opened:
        note = opened.checkpoint()
        opened.verifier().open(note)
    return print_json({"checkpoint": note.decode()}) if as_json else click.echo(note, nl=False)


@log.command("export")
@click.argument("folder", metavar="DIR", type=options.FOLDER)
@click.option("--run", "run_id", metavar="RUN_ID", help="Only this run, with inclusion proofs.")
@click.option("--redact", is_flag=True, help="Withhold prompts, answers, rules and replies.")
@options.store
@options.output
def export_log(
    folder: Path, run_id: str | None, redact: bool, store: Path | None, as_json: bool
) -> None:
    """Write a folder that a stranger can verify offline.

    \b
    Example:
      replaycert log export evidence/ --redact
    """
    from replaycert.audit.export import export

    with _open(store) as opened:
        count, public = export(opened, folder, run_id, redact), str(opened.verifier())
    if as_json:
        return print_json(
            {"folder": str(folder), "entries": count, "redacted": redact, "key": public}
        )
    click.echo(printable(f"Wrote {count:,} entries to {folder}. To check them:"))
    flag = " --allow-redacted" if redact else ""
    return click.echo(
        printable(f"  replaycert verify {shlex.quote(str(folder))} --key {public}{flag}")
    )


def _open(store: Path | None) -> "closing[Store]":
    from replaycert.audit.store import Store

    return closing(Store(store_path(store)))


def _asked(run: "StoredRun") -> tuple[str, str]:
    """A label, and the target or the rule."""
    from replaycert.cli.reply_view import brief_rule

    rule = run.subject.cell.rule
    return ("target", run.subject.target) if rule is None else ("rule", brief_rule(rule))


def _row(run: "StoredRun") -> dict[str, Any]:
    from replaycert.certs.outcome import to_json_values

    cell, verdict = run.subject.cell, run.verdict
    started = datetime.fromtimestamp(run.start.time // 1000, UTC)
    return {
        "run_id": run.id,
        "time": f"{started:%Y-%m-%dT%H:%M:%SZ}",
        "status": verdict.status if verdict else "open",
        "reason": verdict and verdict.reason,
        "tier": verdict and verdict.tier,
        "prompt": cell.messages[-1].text if cell.messages else cell.prompt,
        "target": run.subject.target,
        "rule": to_json_values(cell.rule),
    }
