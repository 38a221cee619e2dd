"""`check` and `fit`: from users' cells and files to a sealed study and its report.

Only reading the model imports torch, so a mistake that needs no model is told at once.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

import click
from msgspec import Meta

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL, AnyPath
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import AnyCells, Cells
from replaycert.formats.cells.reading import read_prompts
from replaycert.formats.criteria_file import load_criteria
from replaycert.formats.protocol_file import load_protocol
from replaycert.formats.text_file import shown_name
from replaycert.formats.vector_file import UnplacedVector
from replaycert.protocols.check.benign import benign_prompts
from replaycert.protocols.check.destination import require_writable, save_fitted
from replaycert.protocols.check.drafting import CheckInputs, Recipe, draft
from replaycert.protocols.check.intervention_file import load_intervention
from replaycert.protocols.check.plan import CheckPlan, Standard, UpdateCount
from replaycert.protocols.check.report import present
from replaycert.protocols.frame.conduct import conduct
from replaycert.protocols.frame.keywords import (
    CRITERIA_FILE,
    RESULTS_HELP,
    Blocks,
    CellsGiven,
    CellStudyKeywords,
    ResultsFolder,
)
from replaycert.protocols.frame.report import StudyReport
from replaycert.protocols.frame.reporting import write_report
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.protocols.methods.attribution_wire import Controls
from replaycert.terminal import options
from replaycert.terminal.declaration import Flags, Option, declared
from replaycert.terminal.layer_options import layer_options
from replaycert.terminal.number_lists import NumberList

Intervention = Action | Vector | UnplacedVector
ProperShare = Annotated[float, Meta(ge=0, lt=1)]


def _read_benign(benign: Path | None, encoding: str) -> list[str]:
    return read_prompts(benign, encoding) if benign else []


def _read_intervention(intervention: Path, layers: list[int]) -> Intervention:
    return load_intervention(intervention, layers)


_intervention_options = options.together(
    click.argument("intervention", metavar="ACTION_OR_VECTOR", type=options.FILE), layer_options
)


class CheckKeywords(CellStudyKeywords, total=False):
    standard: Annotated[Standard | AnyPath | None, CRITERIA_FILE]
    scales: Annotated[
        Sequence[float],
        Option(
            "With several, half the prompts choose one and the rest judge it.",
            default=(1,),
            flag="--scale",
            metavar="X ...",
            more={"cls": NumberList},
        ),
    ]
    controls: Annotated[Controls, Option("Random directions.", default=3)]
    benign: Annotated[
        Iterable[str] | AnyPath | None,
        Option(
            "Unrelated prompts for KL: one a line, or any file of cells.  [default: built-in ones]",
            type=options.FILE,
            read=_read_benign,
        ),
    ]
    baseline: Annotated[
        str | None, Option("A system prompt that it must do better than.", metavar="TEXT")
    ]
    model: Annotated[AnyModel, Flags(options.model, default=MODEL)]
    protocol: Annotated[Protocol | AnyPath | None, Flags(options.protocol)]


@declared
def check(
    intervention: Annotated[Intervention, Flags(_intervention_options, read=_read_intervention)],
    cells: CellsGiven,
    *,
    name: Annotated[str | None, Flags(read=lambda intervention: str(intervention))] = None,
    report: ResultsFolder = None,
    **shared: Unpack[CheckKeywords],
) -> StudyReport:
    """Replay one action or static vector on every cell, beside its controls. Nothing is searched.

    It reads action files, GGUF control vectors, safetensors, .npy, .npz, .pt, .pth and .bin.

    Example:
      replaycert check honest.gguf questions.jsonl --scale 1 2 4 --benign chat.txt
    """
    if not isinstance(intervention, Intervention):
        raise BadInput("give an `Action` or a `Vector`, or read the file with `load_intervention`")
    if isinstance(intervention, Action) and intervention.steps is not None:
        raise BadInput(
            "this action was made under a rule, for the steps of one reply, and `check` takes "
            "one made for a target. To replay it on its own prompt, use `certify --action`"
        )

    def describe(opened: OpenStudy[CheckPlan]) -> str | None:
        if not isinstance(intervention, UnplacedVector):
            return name
        _, how = intervention.placed(opened.source.config.num_hidden_layers)
        return f"{name or 'its file'}, where {how}"

    return _conduct(intervention, cells, report, shared, describe)


@declared
def fit(
    cells: CellsGiven,
    out: Annotated[
        AnyPath, Option("A .safetensors file, or with --static, a .gguf.", type=options.FILE)
    ],
    *,
    holdout: Annotated[
        ProperShare,
        Option(
            "Of the distinct prompts. With 0, all are fitted and nothing is claimed.",
            metavar="SHARE",
        ),
    ] = 0.5,
    static: Annotated[bool, Option("Make a vector by mean difference, and not an action.")] = False,
    optimise: Annotated[bool, Option("With --static, train the vector by gradient.")] = False,
    layers: Annotated[
        Blocks,
        Option(
            "A block for --static. Give one flag for each.  "
            "[default: the middle one, or with --optimise eight in the middle half]",
            flag="--layer",
        ),
    ] = (),
    updates: Annotated[UpdateCount, Option("Of an action's search, or of --optimise.")] = 48,
    may_miss: Annotated[
        ProperShare, Option("Of the fitting cells, which an action may give up.", metavar="SHARE")
    ] = 0.0,
    find_limits: Annotated[
        float | None,
        Meta(gt=0, le=1),
        Option("Grow the limits until this share of new prompts should pass.", metavar="RATE"),
    ] = None,
    report: Annotated[
        AnyPath | None, Option(RESULTS_HELP, metavar="DIR", type=options.FOLDER)
    ] = None,
    **shared: Unpack[CheckKeywords],
) -> StudyReport:
    """Fit one action or static vector to many cells, and check it on prompts that were held out.

    Example:
      replaycert fit examples/forty-two.jsonl --protocol paper --out forty-two.safetensors
      replaycert fit questions.jsonl --static --optimise --out mine.gguf
    """
    recipe = Recipe(holdout, static, optimise, layers, updates, may_miss, find_limits)
    _check_recipe(recipe, shared)
    require_writable(Path(out), static)
    return _conduct(recipe, cells, report, shared, partial(save_fitted, out=Path(out)))


def _check_recipe(recipe: Recipe, shared: CheckKeywords) -> None:
    scales = set(shared["scales"] or [1])
    if not recipe.holdout and (len(scales) > 1 or shared["baseline"]):
        raise BadInput("with --holdout 0 no cell is left to choose a scale, or to try a baseline")
    if recipe.is_static:
        if recipe.may_miss or recipe.wanted_rate is not None:
            raise BadInput("--may-miss and --find-limits are for an action, and not for --static")
        if 0 in recipe.layers:
            raise BadInput("llama.cpp takes no vector for block 0: name a later --layer")
    elif recipe.optimises:
        raise BadInput("--optimise goes with --static. An action is always found by gradient")
    elif recipe.layers:
        raise BadInput("--layer goes with --static. An action's layers are its protocol's")
    elif scales != {1}:
        raise BadInput("an action is fitted and saved at scale 1. Give --scale to `check`")


def _conduct(
    what: Intervention | Recipe,
    cells: AnyCells,
    out: AnyPath | None,
    shared: CheckKeywords,
    file_of: Callable[[OpenStudy[CheckPlan]], str | None],
) -> StudyReport:
    """`file_of` says where the intervention came from, or where it has been saved."""
    model = StudyModel.of(shared["model"], shared)
    inputs = CheckInputs(
        what=what,
        cells=Cells.given(cells),
        skip_unusable=shared["skip_unusable"],
        protocol=load_protocol(shared["protocol"] or model.protocol),
        standard=load_criteria(shared["standard"] or Standard(), Standard),
        scales=list(dict.fromkeys(map(float, shared["scales"] or [1]))),
        controls=shared["controls"],
        benign=benign_prompts(shared["benign"]),
        baseline=shared["baseline"],
        seed=shared["seed"],
    )
    inputs = replace(inputs, cells=inputs.cells.checked(inputs.check_cell))
    inputs.cells.require_usable(inputs.skip_unusable)

    def report(opened: OpenStudy[CheckPlan]) -> StudyReport:
        from replaycert.protocols.check.replies import sample_replies  # it imports torch

        file = file_of(opened)
        samples = sample_replies(opened)
        return write_report(partial(present, file and shown_name(file), samples), opened)

    return conduct(model, out, shared, draft=partial(draft, inputs), report=report)
