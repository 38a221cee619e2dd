"""One line of progress on a terminal's standard error. A pipe gets none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from replaycert.certs.outcome import Outcome, Piece
from replaycert.terminal.output import printable
from replaycert.terminal.startup import quieten_engine

if TYPE_CHECKING:
    from replaycert.runtime.job import Job

Show = Callable[[str], None]


@contextmanager
def status(first: str) -> Iterator[Show]:
    with Console(stderr=True).status(Text(printable(first))) as line:
        yield lambda text: line.update(Text(printable(text)))


@contextmanager
def progress_bar(first: str) -> Iterator[Callable[..., None]]:
    """A bar with the time left, advanced by a count done, a total, and what they count."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(printable(first), total=None)

        def advance(done: int, total: int, label: str = "Running") -> None:
            if (bar.tasks[0].description, bar.tasks[0].total) != (label, total):
                # What an earlier command or stage did says nothing of the pace.
                bar.reset(task, total=total, completed=done, description=label)
            bar.update(task, completed=done)

        yield advance


@contextmanager
def study_progress(first: str) -> Iterator[Callable[..., None]]:
    with progress_bar(first) as advance:
        quieten_engine()
        try:
            yield advance
        except KeyboardInterrupt:
            click.echo("Repeat the command to continue.", err=True)
            raise


def follow(job: "Job", show: Show, write: Callable[[Piece], None] | None = None) -> Outcome:
    """`write` is given each piece as the log releases it."""

    def catch_up() -> None:
        if write:
            for piece in job.new_pieces():
                write(piece)

    show("Running the unsteered model")
    try:
        for tier, finder, updates, budget, slack in job:
            catch_up()
            if job.awaits_commit:
                show("Replaying once more to commit")
            elif slack is not None:
                gap = "the reply does not end yet" if slack == -inf else f"slack {slack:+.2f}"
                show(f"Tier {tier} ({finder}): update {updates} of {budget}, {gap}")
    except KeyboardInterrupt:
        job.cancel()
        job.forgo_commit()
        job.result()
        raise
    catch_up()
    return job.result()
