"""The token ids of the offset study's cells, and the checks on them before it is sealed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput
from replaycert.protocols.offset.plan import OffsetPlan
from replaycert.wire.v1 import Ids

if TYPE_CHECKING:
    from replaycert.model.source import BaseSource

ANY_DATE = "2000-01-01"
"""Only a chat template is told it, and these cells are raw prompts."""


def prompt_ids(source: "BaseSource", plan: OffsetPlan, cell: Cell) -> Ids:
    tokenizer = source.tokens.tokenizer
    text = (cell.prompt or "").rstrip(" ")
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if not ids:
        raise BadInput(f"the prompt for {cell.id!r} is empty")
    return (tokenizer.bos_token_id, *ids) if plan.bos else tuple(ids)


def answer_token(source: "BaseSource", plan: OffsetPlan, cell: Cell) -> int:
    subject = source.tokens.subject(Cell.parse(cell), bytes(32), ANY_DATE, plan.version)
    first = source.tokens.text_after(subject.prompt_ids, subject.target_ids[:1], plan.version)
    if not first.strip():
        raise BadInput(
            f"only an answer's first token is judged, and that of {cell.target!r} is a bare space. "
            "End the template with a newline"
        )
    return subject.target_ids[0]


def check_tokens(
    source: "BaseSource", plan: OffsetPlan, bare: Sequence[Cell], prefixed: Sequence[Sequence[Cell]]
) -> None:
    """`prefixed` holds the same inputs as `bare`, once for each prefix."""
    if plan.bos and source.tokens.tokenizer.bos_token_id is None:
        raise BadInput("`bos` is true, and this model's tokenizer has no BOS token")
    if not plan.fits(bare):
        raise BadInput("two inputs give the same prompt")
    for number, cell in enumerate(bare):
        length = len(prompt_ids(source, plan, cell))
        extra = [len(prompt_ids(source, plan, cells[number])) - length for cells in prefixed]
        if len(set(extra)) > 1 or min(extra) <= 0:
            sizes = ", ".join(f"{name} {n}" for name, n in zip(plan.prefixes, extra, strict=True))
            raise BadInput(
                f"the prefixes must be of equal token length, above 0. They add: {sizes}"
            )
        if length + max(extra) > source.tokens.window:
            raise BadInput(f"the prompt for {cell.id!r} is longer than the model's window")
        if number >= plan.fit:
            answer_token(source, plan, cell)
