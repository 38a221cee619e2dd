"""One run, as far as a daemon's proofs have shown it."""

from replaycert.audit.blobs import Blobs
from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.proofs import RunProofs
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Entry, RunEntry, Start, read_entry
from replaycert.certs.events import Trial
from replaycert.certs.reply import Reply
from replaycert.client.messages import Proof
from replaycert.errors import EvidenceError
from replaycert.verify.runs import RunVerifier


class _WithoutReplies(Blobs):
    """A proof's, which has only the replies that were released."""

    def reply(self, trial: Trial, version: int) -> Reply | None:
        return (
            super().reply(trial, version)
            if trial.reply and self.fetch(trial.reply.digest)
            else None
        )


class ProvedRun:
    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self._stored: list[bytes] = []
        self._last_index = -1
        self._held: dict[str, bytes] = {}
        self.blobs = Blobs(lambda name: self._held.get(name.hex()))
        self._runs = RunVerifier(self.blobs, lacks_replies=True)

    @property
    def steps(self) -> int:
        return len(self._stored)

    def extend(self, proof: Proof, checkpoint: Checkpoint) -> list[Entry]:
        """Check the next entries' inclusion, audit them as `verify` would, and return them."""
        self._held |= proof.blobs
        entries: list[Entry] = []
        for index, data in RunProofs(entries=proof.entries).checked(checkpoint, self._last_index):
            entry = read_entry(data)
            if not isinstance(entry, RunEntry) or entry.id != self.id:
                raise EvidenceError("inclusion", "the proof is of another run")
            if isinstance(entry, Start) and entry.terms.protocol.custom:  # `serve` loads none
                name = entry.terms.protocol.custom.name
                detail = f"the client cannot check the Utility {name}. Use `verify --utility`"
                raise EvidenceError("conditions", detail)
            self._runs.see(entry, data)
            self._stored.append(data)
            self._last_index = index
            entries.append(entry)
        if not self._stored:
            raise EvidenceError("inclusion", "the proof is not of this run")
        return entries

    def so_far(self) -> StoredRun:
        run = StoredRun.read(self._stored, self.blobs)
        return (
            run if run.release else StoredRun.read(self._stored, _WithoutReplies(self.blobs.fetch))
        )
