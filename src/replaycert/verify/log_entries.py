"""Whether the entries that belong to no run or study are in order, and what they report."""

from collections import Counter

from replaycert.audit.checkpoint import Checkpoint
from replaycert.certs.entries import Entry, LogEntry, Restore, Rotation
from replaycert.errors import EvidenceError


class LogEntries:
    """Takes a log's entries in order. If it `is_whole`, none may be missing."""

    def __init__(self, checkpoint: Checkpoint, is_whole: bool) -> None:
        self.restores: list[Restore] = []
        self._is_whole = is_whole
        self._steps: Counter[str] = Counter()
        self._handovers = {each.position: each for each in checkpoint.handovers}

    def see(self, position: int, entry: Entry) -> None:
        handover = self._handovers.get(position)
        signed = (handover.old, handover.new) if handover else None
        logged = (entry.old, entry.new) if isinstance(entry, Rotation) else None
        if signed != logged:  # as when a retired key signs a log that holds its own rotation
            detail = (
                "the checkpoint and the entries differ on where the key was rotated, or to what"
            )
            raise EvidenceError("rotation", detail)
        if not isinstance(entry, LogEntry):
            return
        due = self._steps[entry.id]
        if entry.step < due or (self._is_whole and entry.step > due):
            raise EvidenceError("order", f"the log skips or repeats its {entry.id} {due}")
        self._steps[entry.id] = entry.step + 1
        if isinstance(entry, Restore):
            self.restores.append(entry)
