"""`study_flip`: from cells to a report. Only reading the model imports torch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL, AnyPath
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import AnyCells, Cells
from replaycert.formats.protocol_file import load_protocol
from replaycert.protocols.flip.choices import as_choices
from replaycert.protocols.flip.comparison import OtherStudy
from replaycert.protocols.flip.plan import FlipPlan
from replaycert.protocols.flip.report import present
from replaycert.protocols.frame.report import StudyReport, conclude_and_report
from replaycert.protocols.frame.session import Draft, parse_plan
from replaycert.protocols.frame.steps import OnProgress
from replaycert.protocols.frame.study_model import AnyModel, StudyModel
from replaycert.protocols.methods.least_wire import CEILING
from replaycert.protocols.methods.norms import with_norms

if TYPE_CHECKING:
    from replaycert.model.source import BaseSource

SCAN_CELLS = 8
SCAN_LAYERS = 8


def study_flip(
    cells: AnyCells,
    out: AnyPath | None = None,
    *,
    compare: AnyPath | None = None,
    starts: int = 1,
    layers: Sequence[int] = (),
    scan: int = SCAN_CELLS,
    seed: int = 0,
    skip_unusable: bool = False,
    model: AnyModel = MODEL,
    revision: str | None = None,
    protocol: Protocol | AnyPath = "paper",
    device: str | None = None,
    store: AnyPath | None = None,
    key_file: AnyPath | None = None,
    on_progress: OnProgress | None = None,
) -> StudyReport:
    """Find the least energy at which the model prefers another answer in each cell.

    `compare` is the folder of an earlier study of the same cells. `scan` of the cells are also
    flipped at each of `layers` alone. The protocol gives the ports and gates, and a tenth of the
    ceiling's norms.
    """
    chosen = StudyModel(model, revision, store, key_file)
    ceiling = with_norms(_selecting(load_protocol(protocol)), CEILING)
    choices = as_choices(Cells.given(cells))
    choices.cells.require_usable(skip_unusable)
    chosen.check_places(out)
    other = OtherStudy.read(Path(compare), chosen.store) if compare else None

    from replaycert.protocols.flip.measure import FlipMeasure
    from replaycert.protocols.frame.step_runner import run_steps
    from replaycert.runtime.requests import make_subject

    def draft(source: "BaseSource") -> Draft[FlipPlan]:
        source.abi(ceiling)  # refuses ports that do not fit
        depth = source.config.num_hidden_layers
        if not all(0 <= layer < depth for layer in layers):
            raise BadInput(f"this model's blocks are 0 to {depth - 1}, and the scan's are {layers}")
        usable = choices.cells.checked(partial(make_subject, source))
        usable.require_usable(skip_unusable)
        plan = parse_plan(
            FlipPlan,
            model=source.name,
            cells=len(usable.cells),
            protocol=ceiling,
            depth=depth,
            starts=starts,
            seed=seed,
            scan_layers=sorted(set(layers or _spread_layers(depth))),
            scan_cells=scan,
            unlabelled=[n for n, row in enumerate(usable.rows) if row in choices.unlabelled],
            borrows_rivals=choices.borrows_rivals,
        )
        if other:
            other.require_comparable(plan, usable.cells)
        extras = usable.extras_of(usable.cells)
        return Draft(plan, [usable.numbered()], usable.name, usable.unusable, extras=extras)

    with chosen.open(draft, out, device) as opened:
        run_steps(opened, FlipMeasure, on_progress)
        return conclude_and_report(opened.session, partial(present, other))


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
