"""`explain`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options
from replaycert.terminal.records import with_records

if TYPE_CHECKING:
    from replaycert.protocols.frame.report import StudyReport
    from replaycert.protocols.frame.steps import OnProgress


@dataclass(frozen=True)
class ExplainOptions:
    run_id: str
    others: tuple[str, ...]
    controls: int
    out: Path | None
    model: str | None
    revision: str | None
    device: str


@click.command()
@click.argument("run_id")
@click.option(
    "--other",
    "others",
    multiple=True,
    help="A target to compare the energy with. Give one flag for each.",
)
@click.option(
    "--controls",
    type=click.IntRange(1, 256),
    default=8,
    show_default=True,
    help="Random directions.",
)
@options.out
@options.logged_model
@options.device
@options.store
@options.key_file
@options.output
@with_records
def explain(study: ExplainOptions, log: options.StoreOptions, as_json: bool) -> int:
    """Take a certified action apart, and compare it with actions for arbitrary targets.

    \b
    Example:
      replaycert explain 5f0c2a91 --other Madrid
    """
    from replaycert.protocols.explain.certified_run import find_certified_run

    run = find_certified_run(study.run_id, log.store)  # before the slow imports

    from replaycert.protocols.frame.command import conduct
    from replaycert.protocols.frame.session import Places

    def explain_with(advance: "OnProgress") -> "StudyReport":
        from replaycert.protocols.explain.study import explain_run

        return explain_run(
            run,
            Places(study.out, log.store, log.key_file),
            others=study.others,
            controls=study.controls,
            model=study.model,
            revision=study.revision,
            device=study.device,
            on_progress=advance,
        )

    return conduct(explain_with, as_json)


COMMANDS = (explain,)
STUDY_COMMANDS = ()
