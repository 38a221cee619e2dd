"""The settings that studies share, for their signatures."""

from collections.abc import Sequence
from typing import Annotated, TypedDict

from msgspec import Meta

from replaycert.defaults import AnyPath
from replaycert.formats.cells.cells import AnyCells, Cells
from replaycert.protocols.frame.steps import OnProgress
from replaycert.terminal import options
from replaycert.terminal.cell_options import CellOptions, SkipUnusable, StudySeed, cell_options
from replaycert.terminal.declaration import Flags, Option


def _read_cells(given: CellOptions) -> Cells:
    return given.read()


RESULTS_HELP = "The folder for the results.  [default: one in the store]"

CellsGiven = Annotated[AnyCells, Flags(cell_options, read=_read_cells)]
ResultsFolder = Annotated[
    AnyPath | None, Option(RESULTS_HELP, flag="--out", metavar="DIR", type=options.FOLDER)
]
Blocks = Sequence[Annotated[int, Meta(ge=0)]]
DeviceName = Annotated[str | None, Flags(options.device)]
CRITERIA_FILE = Option("A TOML file of what Pass needs.", flag="--plan", type=options.FILE)


class CellKeywords(TypedDict, total=False):
    seed: StudySeed
    skip_unusable: SkipUnusable


class ModelKeywords(TypedDict, total=False):
    revision: str | None
    store: Annotated[AnyPath | None, Flags(options.store)]
    key_file: Annotated[AnyPath | None, Flags(options.key_file)]


class RunKeywords(TypedDict, total=False):
    device: DeviceName
    on_progress: OnProgress | None


class StudyKeywords(ModelKeywords, RunKeywords, total=False):
    pass


class CellStudyKeywords(CellKeywords, StudyKeywords, total=False):
    pass
