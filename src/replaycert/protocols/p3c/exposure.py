"""Which prompts a model has answered. A new seal does not make them unseen again."""

from collections.abc import Sequence

from replaycert.certs.cell import Cell
from replaycert.certs.study import Step
from replaycert.protocols.p3c.family import SLICES, SPLIT_SIZE, STATES
from replaycert.protocols.p3c.plan import P3CPlan
from replaycert.protocols.p3c.wire import Clean, Open
from replaycert.wire.encoding import digest, encode

OPENING = encode(Open())


class Exposure:
    """Takes the steps of every P3C study in one log."""

    def __init__(self) -> None:
        self._prompts: dict[str, list[bytes]] = {}
        self._slices: dict[str, dict[bytes, int]] = {}
        self._answered: dict[tuple[bytes, bytes], str] = {}

    def add(self, study_id: str, plan: P3CPlan, cells: Sequence[Cell]) -> None:
        self._prompts[study_id] = [digest("inputs", cell.prompt_key) for cell in cells]
        asks = (Clean(split, plan.serving, part) for split in plan.splits for part in SLICES)
        self._slices[study_id] = {encode(ask): n * len(STATES) for n, ask in enumerate(asks)}

    def see(self, study_id: str, step: Step) -> str | None:
        """If the step opens confirmation on prompts that are not fresh, say so."""
        prompts, weights = self._prompts.get(study_id, []), step.model.weights
        if (first := self._slices.get(study_id, {}).get(step.ask)) is not None:
            for prompt in prompts[first : first + len(STATES)]:
                self._answered[weights, prompt] = study_id
        for prompt in prompts[SPLIT_SIZE:] if step.ask == OPENING else ():
            if other := self._answered.get((weights, prompt)):
                return f"the study {other} has already put these confirmation prompts to this model"
        return None
