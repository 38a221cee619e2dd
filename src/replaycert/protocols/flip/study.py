"""`study_flip`: from cells to a report."""

from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

from msgspec.structs import replace

from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL, AnyPath
from replaycert.formats.cells.cells import Cells
from replaycert.formats.protocol_file import load_protocol
from replaycert.protocols.flip.choices import as_choices
from replaycert.protocols.flip.comparison import OtherStudy
from replaycert.protocols.flip.plan import FlipPlan
from replaycert.protocols.flip.report import present
from replaycert.protocols.flip.wire import Starts
from replaycert.protocols.frame.conduct import conduct
from replaycert.protocols.frame.drafting import Draft, UnloadedModel, parse_plan, require_blocks
from replaycert.protocols.frame.keywords import (
    Blocks,
    CellsGiven,
    CellStudyKeywords,
    ResultsFolder,
)
from replaycert.protocols.frame.report import StudyReport
from replaycert.protocols.frame.reporting import write_report
from replaycert.protocols.frame.study_model import AnyModel, StudyModel
from replaycert.protocols.methods.least_wire import CEILING
from replaycert.protocols.methods.norms import with_norms
from replaycert.terminal import options
from replaycert.terminal.declaration import Flags, Option, declared
from replaycert.wire.v1 import Count

SCAN_LAYERS = 8


@declared
def study_flip(
    cells: CellsGiven,
    out: ResultsFolder = None,
    *,
    compare: Annotated[
        AnyPath | None,
        Option("The results of another model on these cells.", metavar="DIR", type=options.FOLDER),
    ] = None,
    starts: Annotated[
        Starts, Option("Random starts for each rival. More can only lower an energy.")
    ] = 1,
    scan: Annotated[
        Count, Option("How many are also flipped at single blocks.", metavar="CELLS")
    ] = 8,
    layers: Annotated[
        Blocks,
        Option("A block to scan, one a flag.  [default: eight, evenly spread]", flag="--layer"),
    ] = (),
    model: Annotated[AnyModel, Flags(options.model)] = MODEL,
    protocol: Annotated[
        Protocol | AnyPath,
        Option("Gives the ports and the gates. Its norms may grow tenfold.", metavar="NAME"),
    ] = "paper",
    **shared: Unpack[CellStudyKeywords],
) -> StudyReport:
    """Find the least energy at which the model prefers another answer, in each cell.

    The cells are any cohort's. A cell's target is taken for its right answer.

    Example:
      replaycert study flip mmlu.csv --limit 100 --out large/
      replaycert study flip mmlu.csv --limit 100 --out small/ --model NAME --compare large/
    """
    chosen = StudyModel.of(model, shared)
    ceiling = with_norms(_selecting(load_protocol(protocol)), CEILING)
    choices = as_choices(Cells.given(cells))
    choices.cells.require_usable(shared["skip_unusable"])
    other = OtherStudy.read(Path(compare), chosen.store) if compare else None

    def draft(model: UnloadedModel) -> Draft[FlipPlan]:
        model.source.abi(ceiling)  # refuses ports that do not fit
        require_blocks(layers, model.depth, "the scan's")
        usable = choices.cells.checked(partial(model.require_steerable, ceiling))
        usable.require_usable(shared["skip_unusable"])
        plan = parse_plan(
            FlipPlan,
            model=model.name,
            cells=len(usable.cells),
            protocol=ceiling,
            depth=model.depth,
            starts=starts,
            seed=shared["seed"],
            scan_layers=sorted(set(layers or _spread_layers(model.depth))),
            scan_cells=scan,
            unlabelled=[n for n, row in enumerate(usable.rows) if row in choices.unlabelled],
            borrows_rivals=choices.borrows_rivals,
        )
        if other:
            other.require_comparable(plan, usable.cells)
        extras = usable.extras_of(usable.cells)
        return Draft(plan, [usable.numbered()], usable.name, usable.unusable, extras=extras)

    report = partial(write_report, partial(present, other))
    return conduct(chosen, out, shared, draft=draft, report=report)


def _selecting(protocol: Protocol) -> Protocol:
    if protocol.shipped_utility == "select" and not protocol.accept_unsteered:
        return protocol
    name = f"{protocol.name[:170]}-select"
    custom = protocol.custom
    if custom:  # a flip must then keep the user's conditions too
        custom = replace(custom, extends="select").attach(custom.code)
    return replace(protocol, name=name, utility=custom or "select", accept_unsteered=False)


def _spread_layers(depth: int) -> list[int]:
    """The middle of each of some equal parts of the model."""
    return [(2 * part + 1) * depth // (2 * SCAN_LAYERS) for part in range(SCAN_LAYERS)]
