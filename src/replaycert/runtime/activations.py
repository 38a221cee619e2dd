"""A prompt's logits and hidden states, steered or not. Nothing is logged, and nothing is cached."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from replaycert.abi.abi import Abi
from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import PRECISIONS, Precision, Protocol
from replaycert.certs.terms import written_subject_token
from replaycert.engine.engine import Engine
from replaycert.engine.rows import Context, Floats, Result, Rows, Site, Write
from replaycert.engine.tree import port_writes
from replaycert.errors import BadInput
from replaycert.model.source import BaseSource
from replaycert.model.text.roles import require_known_roles
from replaycert.runtime.requests import check_action, today
from replaycert.runtime.sizing import require_room_to_read
from replaycert.wire.v1 import Ids


@dataclass(frozen=True, eq=False)
class Activations:
    """What `Runtime.read` gives. Each array is FP32, and the caller's own."""

    ids: Ids
    """The prompt as the model is given it, with any start token and chat template."""
    tokens: tuple[str, ...]
    """Each one's text. Part of a character reads as U+FFFD."""
    logits: Floats  # [tokens, vocabulary]
    hidden: dict[int, Floats]  # each [tokens, hidden]
    """By block, what it receives, and so after any write to its input."""
    final: Floats  # [tokens, hidden]
    """The last block's output, before the final norm."""
    subject_token: int | None
    """If the cell names a `subject`, the row of its last token."""


class ReadRequest(NamedTuple):
    """A read that has passed every check that needs no weights."""

    ids: Ids
    subject_token: int | None
    blocks: list[int]
    writes: list[Write]
    precision: Precision
    logits_from: int
    snapshot_size: int
    """How many of the tokens a run's snapshot would hold."""


def make_read_request(
    source: BaseSource,
    protocol: Protocol,
    cell: str | Cell | dict[str, Any],
    blocks: Iterable[SupportsIndex] | SupportsIndex,
    action: Action | Vector | None,
    precision: Precision,
    logits_to_keep: int,
) -> ReadRequest:
    if precision not in PRECISIONS:
        raise BadInput(f"a precision is 'fp32' or 'bf16', not {precision!r}")
    if not _is_whole(logits_to_keep) or logits_to_keep < 0:
        raise BadInput(
            f"`logits_to_keep` is a number of rows, or 0 for all, not {logits_to_keep!r}"
        )
    chosen = _checked_blocks(blocks, source.config.num_hidden_layers)
    if isinstance(cell, list | tuple):
        raise BadInput(
            '`read` takes one prompt: text, or a cell such as {"messages": [...]}. '
            "For several, call it for each"
        )
    cell = Cell.parse({"prompt": cell} if isinstance(cell, str) else cell, needs_answer=False)
    if cell.conversation:
        require_known_roles(source.tokens.tokenizer, cell.conversation)
    given, may_think = cell.conversation or cell.prompt or "", cell.rule is not None
    date = today()
    prompt = source.tokens.prompt(given, date, cell.joiner, may_think)
    ids, token = prompt.ids, source.tokens.subject_token(cell, prompt, date)
    logits_from = max(len(ids) - int(logits_to_keep), 0) if logits_to_keep else 0
    require_room_to_read(source, len(ids), len(ids) - logits_from, len(chosen) + 1)
    writes, snapshot_size = [], len(ids) - 1
    if isinstance(action, Vector):
        writes = _vector_writes(source, action, len(ids))
    elif action is not None:
        writes = _action_writes(source, protocol, action, ids, token)
        snapshot_size = min((write.rows[0] for write in writes), default=snapshot_size)
    return ReadRequest(ids, token, chosen, writes, precision, logits_from, snapshot_size)


def read_activations(engine: Engine, request: ReadRequest) -> Activations:
    """Stock code's bits depend on where a pass begins, so it is cut where a run's is."""
    ids, client, sites = request.ids, engine.client(), list(map(Site, request.blocks))
    last = Site(engine.identity.depth - 1, "output")
    context, start, results = Context(request.precision), 0, list[Result]()
    cuts = [] if engine.is_portable or not request.snapshot_size else [request.snapshot_size]
    for stop in (*cuts, len(ids)):
        parts = (write.within(start, stop, -start) for write in request.writes)
        rows = Rows(
            context,
            ids[start:stop],
            writes=[write for write in parts if write.rows],
            captures=[*sites, last],
            logits_from=min(max(request.logits_from, start), stop) - start,
            keeps=stop < len(ids),
        )
        results += client.run(rows)
        context, start = results[-1].context or context, stop
    return Activations(
        ids=ids,
        tokens=tuple(engine.tokens.text_after((), [token]) for token in ids),
        logits=np.concatenate([each.logits for each in results]),
        subject_token=request.subject_token,
        hidden={s.block: np.concatenate([each.captured[s] for each in results]) for s in sites},
        final=np.concatenate([each.captured[last] for each in results]),
    )


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _checked_blocks(blocks: Any, depth: int) -> list[int]:
    chosen = []
    for block in blocks if np.iterable(blocks) and not isinstance(blocks, str) else [blocks]:
        if not _is_whole(block) or not 0 <= block < depth:
            raise BadInput(f"this model's blocks are 0 to {depth - 1}, and {block!r} is not one")
        chosen.append(int(block))
    return list(dict.fromkeys(chosen))


def _vector_writes(source: BaseSource, vector: Vector, size: int) -> list[Write]:
    depth, hidden = source.config.num_hidden_layers, source.config.hidden_size
    if vector.hidden != hidden:
        raise BadInput(f"the vector's width is {vector.hidden}, and this model's is {hidden}")
    _checked_blocks(vector.directions, depth)
    return [
        Write(Site(block, "output"), range(size), values, relative=False)
        for block, values in vector.directions.items()
    ]


def _action_writes(
    source: BaseSource, protocol: Protocol, action: Action, ids: Ids, subject_token: int | None
) -> list[Write]:
    """Those that fall on the prompt. An action that does not say where takes the protocol's."""
    if not isinstance(action, Action):
        raise BadInput("`action` is an `Action` or a `Vector` whose blocks are known")
    depth, has_rule = source.config.num_hidden_layers, action.steps is not None
    abi = protocol.abi(depth, source.config.hidden_size, has_rule)
    abi = Abi(action.layers or abi.layers, abi.hidden, action.positions or abi.positions)
    abi.require_fit(depth)
    check_action(action, abi, has_rule)
    values = action.for_ports(abi, depth).values
    if action.steps is not None and action.steps[:1] != (0,):
        return []
    subject_token = written_subject_token(abi.positions, subject_token, ids)
    rows = [] if subject_token is None else [subject_token]
    if "last" in abi.positions:
        rows.append(len(ids) - 1)
    return [
        write for phase, row in enumerate(rows) for write in port_writes(values[phase], abi, [row])
    ]
