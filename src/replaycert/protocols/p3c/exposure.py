"""Which prompts a model has answered. A new seal does not make them unseen again."""

from replaycert.certs.study import Step, StudyEvent
from replaycert.errors import EvidenceError
from replaycert.protocols.p3c.plan import P3CPlan
from replaycert.protocols.p3c.wire import SLICES, SYMBOL_INDICES, Clean, Open, Slice, Split
from replaycert.verify.study_kind import LogCheck, SealedCells
from replaycert.wire.encoding import digest, encode

OPENING = encode(Open())


class Exposure(LogCheck):
    """Takes every P3C study in one log. The verifier runs it, and so does the writer."""

    def __init__(self) -> None:
        # By study. A prompt is held as a digest, since a log may hold many studies.
        self._prompts_of_request: dict[str, dict[bytes, list[bytes]]] = {}
        self._confirmation_prompts: dict[str, list[bytes]] = {}
        # The study that last put a prompt to some weights.
        self._answered_in: dict[tuple[bytes, bytes], str] = {}

    def see_seal(self, study_id: str, plan: P3CPlan, cells: SealedCells | None) -> None:
        if cells is None:
            return
        prompts = [digest("inputs", cell.prompt_key) for cell in cells]

        def prompts_of(split: Split, part: Slice) -> list[bytes]:
            return [prompts[plan.cell_number(split, part, index)] for index in SYMBOL_INDICES]

        self._prompts_of_request[study_id] = {
            encode(Clean(split, plan.serving, part)): prompts_of(split, part)
            for split in plan.splits
            for part in SLICES
        }
        if not plan.is_design:
            self._confirmation_prompts[study_id] = [
                prompt for part in SLICES for prompt in prompts_of("confirmation", part)
            ]

    def see_event(self, study_id: str, event: StudyEvent) -> None:
        breach = self.breach(study_id, event)
        if breach:
            raise EvidenceError("study", breach)
        self.note_answers(study_id, event)

    def note_answers(self, study_id: str, event: StudyEvent) -> None:
        if isinstance(event, Step):
            for prompt in self._prompts_of_request.get(study_id, {}).get(event.ask, ()):
                self._answered_in[event.model.weights, prompt] = study_id

    def breach(self, study_id: str, event: StudyEvent) -> str | None:
        """If the event opens confirmation on prompts that are not fresh, say so."""
        if not isinstance(event, Step) or event.ask != OPENING:
            return None
        for prompt in self._confirmation_prompts.get(study_id, ()):
            other = self._answered_in.get((event.model.weights, prompt))
            if other:
                return f"the study {other} has already put these confirmation prompts to this model"
        return None
