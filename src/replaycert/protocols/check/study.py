"""`check` and `fit`: from users' cells and files to a sealed study and its report.

Only reading the model imports torch, so a mistake that needs no model is told at once.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypedDict, Unpack

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL, AnyPath
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import AnyCells, Cells
from replaycert.formats.criteria_file import load_criteria
from replaycert.formats.protocol_file import load_protocol
from replaycert.formats.text_file import shown_name
from replaycert.formats.vector_file import UnplacedVector
from replaycert.protocols.check.benign import benign_prompts
from replaycert.protocols.check.destination import require_writable, save_fitted
from replaycert.protocols.check.drafting import Recipe, Settings, draft
from replaycert.protocols.check.plan import CheckPlan, Standard
from replaycert.protocols.check.report import present
from replaycert.protocols.frame.report import StudyReport, conclude_and_report
from replaycert.protocols.frame.steps import OnProgress
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel

UPDATES = 48


class Options(TypedDict, total=False):
    scales: Sequence[float]
    controls: int
    benign: Iterable[str] | AnyPath
    baseline: str | None
    standard: Standard | AnyPath | None
    seed: int
    skip_unusable: bool
    report: AnyPath | None
    model: AnyModel
    revision: str | None
    protocol: Protocol | AnyPath | None
    device: str | None
    store: AnyPath | None
    key_file: AnyPath | None
    on_progress: OnProgress


def check(
    intervention: Action | Vector | UnplacedVector,
    cells: AnyCells,
    *,
    name: str | None = None,
    **options: Unpack[Options],
) -> StudyReport:
    """Replay one action or static vector on every cell, beside its controls, with no search.

    `name` is what the report calls it. `benign` is unrelated prompts, or a file of them, in place
    of the built-in ones, and `baseline` a system prompt to beat.
    """
    if not isinstance(intervention, Action | Vector | UnplacedVector):
        raise BadInput("give an `Action` or a `Vector`, or read the file with `load_intervention`")
    if isinstance(intervention, Action) and intervention.steps is not None:
        raise BadInput(
            "this action was made under a rule, for the steps of one reply, and `check` takes "
            "one made for a target. To replay it on its own prompt, use `certify --action`"
        )
    with _measured(intervention, cells, options) as opened:
        if isinstance(intervention, UnplacedVector):
            _, how = intervention.placed(opened.source.config.num_hidden_layers)
            name = f"{name or 'its file'}, where {how}"
        return _report(opened, name)


def fit(
    cells: AnyCells,
    out: AnyPath,
    *,
    holdout: float = 0.5,
    static: bool = False,
    optimise: bool = False,
    layers: Sequence[int] = (),
    updates: int = UPDATES,
    may_miss: float = 0.0,
    find_limits: float | None = None,
    **options: Unpack[Options],
) -> StudyReport:
    """Fit one action, or a static vector, check it on prompts that were held out, and save it.

    `may_miss` is the share of the fitting cells that an action may give up. With `find_limits`,
    its limits grow until that share of other prompts can be expected to pass.
    """
    recipe = Recipe(holdout, static, optimise, layers, updates, may_miss, find_limits)
    _check_recipe(recipe, options)
    out = Path(out)
    require_writable(out, static)
    with _measured(recipe, cells, options) as opened:
        return _report(opened, save_fitted(opened, out))


def _check_recipe(recipe: Recipe, options: Options) -> None:
    scales = set(options.get("scales") or [1])
    if not 0 <= recipe.holdout < 1:
        raise BadInput(f"the share to hold out is at least 0 and under 1, not {recipe.holdout}")
    if not 0 <= recipe.may_miss < 1:
        raise BadInput(f"the share that may miss is at least 0 and under 1, not {recipe.may_miss}")
    if recipe.wanted_rate is not None and not 0 < recipe.wanted_rate <= 1:
        raise BadInput(f"--find-limits takes a share of 1 at most, not {recipe.wanted_rate}")
    if not recipe.holdout and (len(scales) > 1 or options.get("baseline")):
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


@contextmanager
def _measured(
    what: Action | Vector | UnplacedVector | Recipe, cells: AnyCells, options: Options
) -> Iterator[OpenStudy[CheckPlan]]:
    """Measure all that is due, and hold the study while its results are written."""
    unknown = options.keys() - Options.__annotations__.keys()
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    model = StudyModel(
        options.get("model", MODEL),
        options.get("revision"),
        options.get("store"),
        options.get("key_file"),
    )
    settings = Settings(
        what=what,
        cells=Cells.given(cells),
        skip_unusable=options.get("skip_unusable", False),
        protocol=load_protocol(options.get("protocol") or model.protocol),
        standard=load_criteria(options.get("standard") or Standard(), Standard),
        scales=list(dict.fromkeys(map(float, options.get("scales") or [1]))),
        controls=options.get("controls", 3),
        benign=benign_prompts(options.get("benign")),
        baseline=options.get("baseline"),
        seed=options.get("seed", 0),
    )
    settings = replace(settings, cells=settings.cells.checked(settings.check_cell))
    settings.cells.require_usable(settings.skip_unusable)
    model.check_places(options.get("report"))

    from replaycert.protocols.check.measure import CheckMeasure
    from replaycert.protocols.frame.step_runner import run_steps

    make_draft = partial(draft, settings)
    with model.open(make_draft, options.get("report"), options.get("device")) as opened:
        run_steps(opened, CheckMeasure, options.get("on_progress"))
        yield opened


def _report(opened: OpenStudy[CheckPlan], file: str | None) -> StudyReport:
    from replaycert.protocols.check.replies import sample_replies

    return conclude_and_report(
        opened.session, partial(present, file and shown_name(file), sample_replies(opened))
    )
