"""What a model says under a static vector. Nothing certifies such text, and no log holds it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import msgspec
import numpy as np

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.audit.private_file import write_private
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.defaults import MODEL
from replaycert.engine import replay
from replaycert.engine.engine import Engine
from replaycert.engine.state import State
from replaycert.errors import BadInput
from replaycert.formats.protocol_file import load_protocol
from replaycert.protocols.check.benign import PLACEHOLDER
from replaycert.protocols.check.drafting import require_fits
from replaycert.protocols.check.figures import Sample
from replaycert.protocols.check.plan import CheckPlan
from replaycert.protocols.check.procedure import CheckProcedure
from replaycert.protocols.check.steered_state import SteeredState, prefixes_under
from replaycert.protocols.check.vector_file import UnplacedVector
from replaycert.protocols.frame.measurer import date_of
from replaycert.protocols.frame.steps import StepJudge
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.runtime.requests import MAX_MORE_TOKENS, today
from replaycert.wire.v1 import Ids

SAMPLES_FILE = "replies.json"
SAMPLE_TOKENS = 32
SAMPLES_OF_EACH = 2
"""Of the study's own cells, and of the benign prompts."""


def generate(
    vector: Vector | UnplacedVector,
    prompt: str | Sequence[dict[str, Any]],
    *,
    chat: bool = False,
    system: str | None = None,
    scale: float = 1.0,
    max_tokens: int = 128,
    model: AnyModel = MODEL,
    revision: str | None = None,
    device: str | None = None,
) -> str:
    """The model's greedy reply to a prompt, or to messages, under a static vector."""
    if isinstance(vector, Action):
        raise BadInput("this takes a static vector. For an action, use `run --first-proposal`")
    if not isinstance(vector, Vector | UnplacedVector):
        raise BadInput("give a `Vector`, or read the file with `load_intervention`")
    if not math.isfinite(scale):
        raise BadInput(f"the scale must be finite, and is {scale}")
    if not 1 <= max_tokens <= MAX_MORE_TOKENS:
        raise BadInput(f"a reply has 1 to {MAX_MORE_TOKENS:,} tokens, not {max_tokens:,}")
    given = {"prompt": prompt, "chat": chat} if isinstance(prompt, str) else {"messages": prompt}
    cell = Cell.parse(given | {"target": PLACEHOLDER}).with_chat(system)
    chosen = StudyModel(model, revision)
    source, protocol = chosen.source(device), load_protocol(chosen.protocol)
    if isinstance(vector, UnplacedVector):
        vector, _ = vector.placed(source.config.num_hidden_layers)
    require_fits(vector, source)
    ids = source.tokens.prompt(cell.conversation or cell.prompt or "", today()).ids
    return _reply(chosen.load(source), protocol, ids, _scaled(vector, scale), max_tokens)


def sample_replies(opened: OpenStudy[CheckPlan]) -> list[Sample]:
    """A few, with and without the study's vector. The folder keeps them for a repeated command."""
    session, study = opened.session, opened.session.study
    judge, plan = cast(StepJudge, session.judge), study.plan
    procedure = cast(CheckProcedure, judge.procedure)
    if judge.verdict.status == "invalid" or not isinstance(procedure.intervention, Vector):
        return []
    path = session.out / SAMPLES_FILE
    with suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=list[Sample])

    cells, engine = list(study.cells), opened.load()
    by_target = {cells[n].stripped_target: n for n in plan.judged_cells or plan.fitting_cells}
    shown = [*list(by_target.values())[:SAMPLES_OF_EACH], *plan.benign_cells[:SAMPLES_OF_EACH]]
    scale = procedure.figures.scale if procedure.figures else plan.scales[0]
    samples = []
    for cell in map(cells.__getitem__, shown):
        date = date_of(study.sealed_at)
        ids = opened.source.tokens.subject(cell, bytes(32), date, plan.version).prompt_ids
        unsteered, steered = (
            _reply(engine, plan.protocol, ids, vector, SAMPLE_TOKENS)
            for vector in (None, _scaled(procedure.intervention, scale))
        )
        samples.append(Sample(cell.prompt_text, unsteered, steered))
    with suppress(OSError):  # the report is written next, and says so if the folder is at fault
        write_private(path, msgspec.json.encode(samples))
    return samples


def _reply(engine: Engine, protocol: Protocol, ids: Ids, vector: Vector | None, limit: int) -> str:
    abi = protocol.abi(engine.identity.depth, engine.identity.hidden)
    state = State(engine, engine.client(), ids, abi)
    if vector:
        state = SteeredState(state, prefixes_under(engine, vector.directions, budget=0))
    said = replay.generate(state, protocol.serving, (), None, limit)
    return engine.tokens.text_after(ids, said)


def _scaled(vector: Vector, scale: float) -> Vector:
    return Vector({n: np.float32(scale) * values for n, values in vector.directions.items()})
