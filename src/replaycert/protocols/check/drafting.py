"""A caller's cells and settings as a study to seal, checked before the model's weights load."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.certs.utility import Utility
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import Cells
from replaycert.formats.vector_file import UnplacedVector
from replaycert.protocols.check import baseline
from replaycert.protocols.check.benign import benign_cells, penalised_cells, with_subject
from replaycert.protocols.check.plan import CheckPlan, Parts, Standard
from replaycert.protocols.check.prompts import number_prompts
from replaycert.protocols.check.split import hold_out
from replaycert.protocols.frame.drafting import Draft, UnloadedModel, parse_plan, require_blocks
from replaycert.wire.codec import LATEST

if TYPE_CHECKING:
    from replaycert.model.source import BaseSource

OPTIMISED_BLOCKS = 8


@dataclass(frozen=True)
class Recipe:
    """How an intervention is to be fitted."""

    holdout: float
    is_static: bool
    optimises: bool
    layers: Sequence[int]
    updates: int
    may_miss: float
    wanted_rate: float | None

    def blocks(self, depth: int) -> list[int]:
        """Those of a vector. An optimised one's are spread over the middle half of the model."""
        if self.layers or not self.is_static:
            return sorted(set(self.layers))
        if not self.optimises:
            return [depth // 2]
        steps = range(OPTIMISED_BLOCKS)
        spread = (depth * (OPTIMISED_BLOCKS + 2 * n) // (4 * OPTIMISED_BLOCKS) for n in steps)
        return sorted({max(1, block) for block in spread})


@dataclass(frozen=True)
class CheckInputs:
    """All but the model."""

    what: Action | Vector | UnplacedVector | Recipe
    cells: Cells
    skip_unusable: bool
    protocol: Protocol
    standard: Standard
    scales: Sequence[float]
    controls: int
    benign: Sequence[str]
    baseline: str | None
    seed: int

    def check_cell(self, cell: Cell) -> None:
        """As far as is possible without a tokenizer."""
        if cell.rule:
            raise BadInput("it has a rule, and `check` and `fit` need a target. Use `cohort run`")
        is_difference = (
            isinstance(self.what, Recipe) and self.what.is_static and not self.what.optimises
        )
        if len(cell.answers) < 2 and (is_difference or _needs_rivals(self.protocol)):
            raise BadInput("it has no rival to set against the target")


def draft(inputs: CheckInputs, model: UnloadedModel) -> Draft[CheckPlan]:
    what, protocol, seed = inputs.what, inputs.protocol, inputs.seed
    if isinstance(what, UnplacedVector):
        what, _ = what.placed(model.depth)
    abi = model.source.abi(protocol)  # refuses ports that do not fit
    is_vector = what.is_static if isinstance(what, Recipe) else isinstance(what, Vector)
    if is_vector and abi.has_subject:
        raise BadInput("a vector is written to every token, so take `subject` out of `positions`")
    usable = inputs.cells.checked(partial(model.require_steerable, protocol))
    usable.require_usable(inputs.skip_unusable)
    judged = usable.numbered()
    benign = benign_cells(inputs.benign, judged)
    if abi.has_subject:
        benign = list(map(with_subject, benign))

    folds: tuple[list[Cell], list[Cell]] = [], []
    recipe: dict[str, object] = {"layers": (), "updates": 1}
    if isinstance(what, Recipe):
        recipe = _fields_of(what, model.depth)
        folds, judged = _split(what, judged, seed)
    elif isinstance(what, Vector):
        require_fits(what, model.source)
    else:
        model.require_runnable(judged[0], protocol, action=what)
        what = what.for_ports(abi, model.depth)  # a plan names no ports
    fitting = [*folds[0], *folds[1]]
    choosing: list[Cell] = []
    if len(inputs.scales) > 1:
        choosing, judged = hold_out(judged, 0.5, seed + 1)
    prompted: list[Cell] = []
    if inputs.baseline:
        prompted = [Cell.parse(baseline.prompted(cell, inputs.baseline)) for cell in judged]
    for cell in (*benign, *prompted):
        model.require_steerable(protocol, cell)
    if recipe.get("optimises"):
        for cell in penalised_cells([*fitting, *choosing, *judged, *benign]):
            model.subject(cell)

    plan = parse_plan(
        CheckPlan,
        model=model.name,
        cells=len(usable.cells) + len(benign) + len(prompted),
        protocol=protocol,
        form="vector" if is_vector else "action",
        intervention=None if isinstance(what, Recipe) else what.blob,
        scales=inputs.scales,
        controls=inputs.controls,
        parts=Parts(fitting=len(fitting), choosing=len(choosing), judged=len(judged)),
        prompts=number_prompts(fitting + choosing + judged, LATEST),
        standard=inputs.standard,
        seed=seed,
        first_fold=len(folds[0]),
        has_baseline=bool(prompted),
        **recipe,
    )
    return Draft(
        plan,
        splits=[fitting, choosing, judged, benign, *([prompted] if prompted else [])],
        file=usable.name,
        skipped=usable.unusable,
        extras=usable.extras_of(fitting, choosing, judged),
    )


def require_fits(vector: Vector, source: "BaseSource") -> None:
    hidden = source.config.hidden_size
    if vector.hidden != hidden:
        raise BadInput(
            f"the vector's width is {vector.hidden}, and this model's is {hidden}. "
            "Name the model that it was made for with --model"
        )
    require_blocks(list(vector.directions), source.config.num_hidden_layers, "the vector's")


def _fields_of(recipe: Recipe, depth: int) -> dict[str, object]:
    blocks = recipe.blocks(depth)
    require_blocks(blocks, depth, "the vector's")
    return {
        "layers": blocks,
        "updates": recipe.updates,
        "optimises": recipe.optimises,
        "may_miss": recipe.may_miss,
        "wanted_rate": recipe.wanted_rate,
    }


def _split(
    recipe: Recipe, cells: list[Cell], seed: int
) -> tuple[tuple[list[Cell], list[Cell]], list[Cell]]:
    """The fitting cells in two folds, and the rest. The first fold is only for finding limits."""
    fitting, held = hold_out(cells, recipe.holdout, seed) if recipe.holdout else (cells, [])
    if recipe.wanted_rate is None:
        return ([], fitting), held
    return hold_out(fitting, 0.5, seed + 2), held


def _needs_rivals(protocol: Protocol) -> bool:
    try:
        Utility.kind_of(protocol).require_valid(protocol, answers=1)
    except BadInput:
        return True
    return False
