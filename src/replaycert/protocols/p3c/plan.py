"""What the P3C study seals."""

from collections.abc import Sequence
from itertools import product

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import TABLE_DRIFT, Drift, StepPlan
from replaycert.protocols.p3c import wire
from replaycert.protocols.p3c.wire import (
    ALPHA,
    SLICES,
    SPLIT_SIZE,
    SYMBOL_INDICES,
    Slice,
    Split,
)
from replaycert.wire.v1 import Label


class P3CPlan(StepPlan, frozen=True, kw_only=True, tag="p3c"):
    is_design: bool
    depth: wire.P3CDepth
    serving: Precision
    ending: Label | None
    """The text that closes an answer, if not the tokenizer's end token."""
    shuffle: dict[str, str]
    """The wrong transfer that controls each real one."""
    answer_transfer: wire.AnswerTransfer
    replicate: wire.Replicate
    diagnostic: str | None
    """The hypothesis to measure if a gate closes before any causal test."""

    def __post_init__(self) -> None:
        wire.check_settings(self.shuffle, self.diagnostic, self.is_design, self.cells)

    @property
    def splits(self) -> tuple[Split, ...]:
        return wire.splits_of(self.is_design)

    @property
    def kind(self) -> str:
        return "p3c design" if self.is_design else "p3c"

    @property
    def needs(self) -> str:
        if self.is_design:
            return "an eligible formal candidate"
        backends = ", ".join(("hooks", *self.replicate))
        return f"Holm p <= {ALPHA} in both splits, through {backends}"

    def table_drift(self, request: MeasurementRequest, is_same_environment: bool) -> Drift:
        if isinstance(request, wire.Clean | wire.Buckets):
            return TABLE_DRIFT[request.precision]
        return TABLE_DRIFT[self.serving]

    def modules_for(self, request: MeasurementRequest) -> Precision | None:
        is_through_a_library = isinstance(request, wire.Buckets) and request.backend != "hooks"
        return self.serving if is_through_a_library else None

    @property
    def model_depth(self) -> int:
        return self.depth

    def cell_number(self, split: Split, part: Slice, symbol_index: int) -> int:
        """The cells are split after split, slice after slice, symbol after symbol."""
        split_start = self.splits.index(split) * SPLIT_SIZE
        return split_start + SLICES.index(part) * len(SYMBOL_INDICES) + symbol_index

    def fits(self, cells: Sequence[Cell]) -> bool:
        answers = [part.answer(index) for part, index in product(SLICES, SYMBOL_INDICES)]
        if [cell.target for cell in cells] != answers * len(self.splits):
            return False
        prompts = [cell.prompt_key for cell in cells]
        return set(prompts[:SPLIT_SIZE]).isdisjoint(prompts[SPLIT_SIZE:])
