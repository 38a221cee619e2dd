"""`study offset`."""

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
class OffsetOptions:
    plan: Path
    out: Path | None
    model: str | None
    revision: str | None
    device: str


@click.command()
@click.argument("plan", type=options.FILE)
@options.out
@options.planned_model
@options.device
@options.store
@options.key_file
@options.output
@with_records
def offset(study: OffsetOptions, log: options.StoreOptions, as_json: bool) -> int:
    """Fit a prefix's mean offset, and test whether it makes the model compute anything.

    \b
    Example:
      replaycert study offset examples/capitals.toml --out capitals/
    """
    from replaycert.protocols.frame.command import conduct

    def study_with(advance: "OnProgress") -> "StudyReport":
        from replaycert.protocols.offset.study import study_offset

        return study_offset(
            study.plan,
            study.out,
            model=study.model,
            revision=study.revision,
            device=study.device,
            store=log.store,
            key_file=log.key_file,
            on_progress=advance,
        )

    return conduct(study_with, as_json)


COMMANDS = ()
STUDY_COMMANDS = (offset,)
