"""`check` and `fit`: from users' cells and files to a sealed study and its report."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

from blake3 import blake3
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL
from replaycert.engine.loading import ModelSource
from replaycert.errors import BadInput
from replaycert.formats.action_file import check_destination, save_action
from replaycert.formats.cohort_file import Cells
from replaycert.formats.criteria_file import load_standard
from replaycert.formats.gguf_file import was_fitted_here, write_gguf
from replaycert.formats.protocol_file import load_protocol
from replaycert.protocols.check.measure import CheckApparatus
from replaycert.protocols.check.plan import CheckPlan, Standard, number_prompts
from replaycert.protocols.check.report import present
from replaycert.protocols.lifecycle.step_runner import (
    AnyPath,
    OnProgress,
    Session,
    checked,
    session,
)
from replaycert.protocols.lifecycle.steps import StepJudge
from replaycert.protocols.lifecycle.study_report import StudyReport
from replaycert.runtime.requests import make_request, make_subject

AnyCells = Cells | Iterable[Cell | dict[str, Any]]
UPDATES = 48
PLACEHOLDER = "a"
"""A benign prompt is sealed as a cell, and its target is never read."""


class Options(TypedDict, total=False):
    scales: Sequence[float]
    controls: int
    benign: Sequence[str]
    standard: Standard | AnyPath | None
    seed: int
    skip_unusable: bool
    report: AnyPath | None
    model: AnyPath
    protocol: Protocol | AnyPath
    device: str
    store: AnyPath | None
    key_file: AnyPath | None
    on_progress: OnProgress


def check(
    intervention: Action | Vector,
    cells: AnyCells,
    *,
    name: str | None = None,
    **options: Unpack[Options],
) -> StudyReport:
    """Replay one action or static vector on every cell, beside its controls, with no search.

    `name` is what the report calls it.
    """
    if not isinstance(intervention, Action | Vector):
        raise BadInput("give an `Action` or a `Vector`, or read the file with `load_intervention`")
    study = _Study(cells, options)
    if isinstance(intervention, Vector):
        study.check_layers(list(intervention.directions))
        if intervention.hidden != (hidden := study.source.config.hidden_size):
            raise BadInput(
                f"the vector's width is {intervention.hidden}, and this model's is {hidden}"
            )
    else:
        subject = make_subject(study.source, study.cells[0])
        make_request(study.source, subject, study.protocol, action=intervention)
    form = "vector" if isinstance(intervention, Vector) else "action"
    settings = {"form": form, "intervention": intervention.blob, "layers": (), "updates": 1}
    with study.run(1.0, **settings) as held:
        return held.report(partial(present, name))


def fit(
    cells: AnyCells,
    out: AnyPath,
    *,
    holdout: float = 0.5,
    static: bool = False,
    layers: Sequence[int] = (),
    updates: int = UPDATES,
    **options: Unpack[Options],
) -> StudyReport:
    """Fit one action, or a static vector, check it on prompts that were held out, and save it."""
    if not 0 < holdout < 1:
        raise BadInput(f"the share to hold out is between 0 and 1, not {holdout}")
    if layers and not static:
        raise BadInput("--layer goes with --static. An action's layers are its protocol's")
    if not static and set(options.get("scales") or [1]) != {1}:
        raise BadInput("an action is fitted and saved at scale 1. Give --scale to `check`")
    _check_destination(out := Path(out), static)
    study = _Study(cells, options, needs_rivals=static)
    if static:
        study.check_layers(
            layers := sorted({*layers}) or [study.source.config.num_hidden_layers // 2]
        )
        if 0 in layers:
            raise BadInput("llama.cpp takes no vector for block 0: name a later --layer")
    form = "vector" if static else "action"
    with study.run(holdout, form=form, intervention=None, layers=layers, updates=updates) as held:
        return held.report(partial(present, study.save(held.judge, out, static)))


def _check_destination(out: Path, static: bool) -> None:
    if not static and out.suffix.lower() == ".gguf":
        raise BadInput(
            "an action writes to three positions only, so it is never saved as GGUF. Use --static"
        )
    if out.suffix.lower() != (suffix := ".gguf" if static else ".safetensors"):
        raise BadInput(f"name a file that ends in {suffix}, so that `check` can read it")
    if not static:
        return check_destination(out)
    if not os.access(out.parent, os.W_OK):
        raise BadInput(f"cannot write {out}: its folder is missing or read-only")
    if out.exists() and out.stat().st_size and not was_fitted_here(out):
        raise BadInput(f"{out} was not made by `fit`, so it is not overwritten")
    return None


class _Study:
    def __init__(self, cells: AnyCells, options: Options, needs_rivals: bool = False) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if isinstance(cells, str | os.PathLike):
            raise BadInput("read the file with `read_cells` first")
        self._options, self.protocol = options, load_protocol(options.get("protocol", "default"))
        self._standard = load_standard(options.get("standard") or Standard())
        self.source = ModelSource(
            os.fspath(options.get("model", MODEL)), None, options.get("device", "cpu")
        )
        port_layers(self.source, self.protocol)
        read = cells if isinstance(cells, Cells) else Cells.of(cells)
        self._read = read = read.checked(partial(self._check_cell, needs_rivals))
        read.require_usable(options.get("skip_unusable", False))
        rows = zip(read.cells, read.rows, strict=True)
        self.cells = [replace(cell, id=row if cell.id is None else cell.id) for cell, row in rows]

    def check_layers(self, layers: Sequence[int]) -> None:
        depth = self.source.config.num_hidden_layers
        if not 0 <= min(layers) <= max(layers) < depth:
            raise BadInput(
                f"this model's blocks are 0 to {depth - 1}, and the vector's are {layers}"
            )

    @contextmanager
    def run(self, holdout: float, **settings: Any) -> Iterator[Session[CheckPlan]]:
        options, seed = self._options, self._options.get("seed", 0)
        scales = list(dict.fromkeys(map(float, options.get("scales") or [1])))
        fitting, held = _split(self.cells, holdout, seed) if holdout < 1 else ([], self.cells)
        choosing, judged = _split(held, 0.5, seed + 1) if len(scales) > 1 else ([], held)
        is_chat = all(cell.chat or cell.messages for cell in self.cells)
        benign = [
            Cell(prompt=text, target=PLACEHOLDER, chat=is_chat)
            for text in options.get("benign", ())
        ]
        for cell in benign:
            make_subject(self.source, cell)
        parts = [fitting, choosing, judged, benign]
        plan = checked(
            CheckPlan,
            model=self.source.name,
            cells=sum(map(len, parts)),
            protocol=self.protocol,
            scales=scales,
            controls=options.get("controls", 3),
            parts=list(map(len, parts[:3])),
            prompts=number_prompts([*fitting, *choosing, *judged]),
            standard=self._standard,
            seed=seed,
            **settings,
        )
        places = options.get("report"), options.get("store"), options.get("key_file")
        with session(plan, parts, self._read.name, *places, self._read.unusable) as held_study:
            held_study.advance(self.source, CheckApparatus, options.get("on_progress"))
            yield held_study

    def save(self, judge: StepJudge, out: Path, static: bool) -> str | None:
        """Write what was fitted, if it may be kept, and say where."""
        first, result, blob = judge.first, judge.result, judge.state.intervention
        if not (first and result) or result.status == "invalid" or "fit" in result.reasons:
            return None
        if static:
            write_gguf(out, Vector.from_blob(blob), self.source.config.model_type)
        else:
            layers = port_layers(self.source, self.protocol)
            save_action(out, Action.from_blob(blob, layers), first.model)
        return str(out)

    def _check_cell(self, needs_rivals: bool, cell: Cell) -> None:
        if len(cell.answers) < 2 and (needs_rivals or self.protocol.utility == "select"):
            raise BadInput("it has no rival to set against the target")
        make_subject(self.source, cell)


def _split(cells: Sequence[Cell], share: float, seed: int) -> tuple[list[Cell], list[Cell]]:
    """The second part has this share of the distinct prompts, drawn by the seed."""
    numbers = number_prompts(cells)
    if (count := len({*numbers})) < 2:
        raise BadInput("there are too few distinct prompts to hold some out")
    drawn = sorted({*numbers}, key=lambda number: blake3(ascii((seed, number)).encode()).digest())
    held = {*drawn[: min(max(round(share * count), 1), count - 1)]}
    pairs = list(zip(cells, numbers, strict=True))
    return [c for c, n in pairs if n not in held], [c for c, n in pairs if n in held]
