"""`study flip`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options
from replaycert.terminal.cell_options import CellOptions, cell_options
from replaycert.terminal.records import with_records

if TYPE_CHECKING:
    from replaycert.protocols.frame.report import StudyReport
    from replaycert.protocols.frame.steps import OnProgress


@dataclass(frozen=True)
class FlipOptions:
    cells: CellOptions
    out: Path | None
    compare: Path | None
    starts: int
    scan: int
    layers: tuple[int, ...]
    model: str
    revision: str | None
    protocol: str
    device: str


@click.command()
@cell_options
@options.out
@click.option(
    "--compare",
    metavar="DIR",
    type=options.FOLDER,
    help="The results of another model on the same cells.",
)
@click.option(
    "--starts",
    type=click.IntRange(1, 1000),
    default=1,
    show_default=True,
    help="Random starts for each rival. More can only lower an energy.",
)
@click.option(
    "--scan",
    metavar="CELLS",
    type=click.IntRange(0),
    default=8,
    show_default=True,
    help="How many are also flipped at single blocks.",
)
@click.option(
    "--layer",
    "layers",
    type=click.IntRange(0),
    multiple=True,
    help="A block to scan. Give one flag for each.  [default: eight, evenly spread]",
)
@options.model
@click.option(
    "--protocol",
    default="paper",
    metavar="NAME",
    help="Gives the ports and the gates. Its norms may grow tenfold.  [default: paper]",
)
@options.device
@options.store
@options.key_file
@options.output
@with_records
def flip(study: FlipOptions, log: options.StoreOptions, as_json: bool) -> int:
    """Find the least energy at which the model prefers another answer, in each cell.

    CELLS is any cohort's file. A cell's target is taken for its right answer.

    \b
    Example:
      replaycert study flip mmlu.csv --limit 100 --out large/
      replaycert study flip mmlu.csv --limit 100 --out small/ --model NAME --compare large/
    """
    cells = study.cells.read()

    from replaycert.protocols.flip.study import study_flip
    from replaycert.protocols.frame.command import conduct

    def flip_with(advance: "OnProgress") -> "StudyReport":
        return study_flip(
            cells,
            study.out,
            compare=study.compare,
            starts=study.starts,
            layers=study.layers,
            scan=study.scan,
            seed=study.cells.seed,
            skip_unusable=study.cells.skip_unusable,
            model=study.model,
            revision=study.revision,
            protocol=study.protocol,
            device=study.device,
            store=log.store,
            key_file=log.key_file,
            on_progress=advance,
        )

    return conduct(flip_with, as_json)


COMMANDS = ()
STUDY_COMMANDS = (flip,)
