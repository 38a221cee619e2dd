"""A run's released text, a piece at a time, read from the log as the run goes on."""

from collections.abc import Sequence

from replaycert.audit.blobs import Blobs
from replaycert.audit.store import Store
from replaycert.certs.entries import (
    CommitAttempt,
    Entry,
    Progress,
    Release,
    Segment,
    Start,
    read_entry,
)
from replaycert.certs.events import Trial
from replaycert.certs.outcome import Piece
from replaycert.certs.reply import Reply
from replaycert.rules.reasoning import ReasoningSplitter


class PieceReader:
    """It reads each entry once. The store shows only what is durable, so it gives nothing else."""

    def __init__(self, run_id: str, blobs: Blobs) -> None:
        self.run_id, self._blobs = run_id, blobs
        self._step = 0
        self._unreleased: list[Trial] = []
        """Segments whose tokens no piece has yet. One may add no text, and so release nothing."""
        self._characters = self._tokens = 0
        self._splitter = ReasoningSplitter(None)

    def read(self, store: Store) -> list[Piece]:
        """Those that the log has gained since the last call."""
        stored = store.entries_of(self.run_id, first=self._step)
        return self.see([read_entry(data) for _, data in stored])

    def see(self, entries: Sequence[Entry]) -> list[Piece]:
        """Those that the run's next entries release."""
        self._step += len(entries)
        return [piece for entry in entries if (piece := self._piece_of(entry))]

    def _piece_of(self, entry: Entry) -> Piece | None:
        if isinstance(entry, Start) and entry.terms.rule and entry.terms.rule.thinks:
            subject = self._blobs.subject(entry.terms.subject, entry.version)
            self._splitter = ReasoningSplitter(subject.reasoning_tags)
        if isinstance(entry, CommitAttempt):
            release = self._blobs.release(entry)
            return self._rest(entry, release) if release else None
        if not isinstance(entry, Progress):
            return None
        if any(trial.source == "segment" for trial in entry.trials):
            self._unreleased += [each for each in self._trials(entry) if each.source == "segment"]
        release = self._blobs.release(entry) if isinstance(entry, Segment) else None
        if release is None:
            return None
        piece = self._piece(release.text, self._replies(self._unreleased, entry.version))
        self._unreleased = []
        return piece

    def _rest(self, commit: CommitAttempt, release: Release) -> Piece:
        """A commit releases the whole reply, segments and all."""
        replies = self._replies(self._trials(commit), commit.version)
        return self._piece(release.text[self._characters :], replies, self._tokens, is_last=True)

    def _piece(
        self, text: str, replies: Sequence[Reply], skipped: int = 0, is_last: bool = False
    ) -> Piece:
        reasoning, answer = self._splitter.read(text, is_last)
        piece = Piece(
            answer,
            tuple(each for reply in replies for each in reply.tokens[skipped:]),
            tuple(each for reply in replies for each in reply.logprobs[skipped:]),
            tuple(each for reply in replies for each in reply.alternatives[skipped:]),
            reasoning,
            replies[-1].ending if replies else "open",
        )
        self._characters += len(text)
        self._tokens += len(piece.tokens)
        return piece

    def _trials(self, entry: Progress | CommitAttempt) -> list[Trial]:
        return [event for event in self._blobs.events(entry) if isinstance(event, Trial)]

    def _replies(self, trials: Sequence[Trial], version: int) -> list[Reply]:
        return [reply for trial in trials if (reply := self._blobs.reply(trial, version))]
