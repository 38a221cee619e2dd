"""A few rows of the head, as a small matrix of their own, so that a pass need not read the rest."""

import numpy as np
import torch
from numpy.typing import NDArray

from replaycert.engine.rows import Integers
from replaycert.kernels.cpu.library import address_of, aligned
from replaycert.kernels.program import BINARY, PADDING, Program
from replaycert.kernels.records import Instruction
from replaycert.kernels.tape import Tape

FIELDS = [Instruction._fields.index(name) for name in ("panels", "is_bf16", "outputs")]


class HeadPart:
    """It copies whole panels, so each token comes with its neighbours."""

    def __init__(self, bf16_panels: torch.Tensor, tokens: Integers) -> None:
        groups, places = np.unique(tokens // PADDING, return_inverse=True)
        self.columns: Integers = places * PADDING + tokens % PADDING
        """Where each token's logit then stands."""
        inputs = bf16_panels.shape[1]
        whole = bf16_panels.view(torch.uint8).numpy().reshape(-1, 2 * inputs * PADDING)
        self._panels = aligned(len(groups) * whole.shape[1]).reshape(len(groups), -1)
        np.take(whole, groups, axis=0, out=self._panels, mode="clip")

    def put_into(self, tape: Tape, head: int) -> NDArray[np.int64]:
        """The tape's instructions, with this as the matrix of the one at `head`."""
        instructions = tape.instructions.copy()
        instructions[head, FIELDS] = address_of(self._panels), True, len(self._panels) * PADDING
        return instructions


def treats_logits_alike(program: Program, head: int) -> bool:
    """Whether all that follows the head is the same for each token: a scale or a cap, no bias."""
    logits = {program.ops[head].out}
    for op in program.ops[head + 1 :]:
        if op.kind not in ("function", *BINARY):
            return False
        for value in set(op.inputs) - logits:
            numbers = program.constants.get(value, b"")
            if not numbers or numbers != numbers[:4] * (len(numbers) // 4):
                return False
        logits.add(op.out)
    return True
