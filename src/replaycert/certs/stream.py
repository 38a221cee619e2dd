"""A stream: a run's text as the log releases it, and then its outcome."""

from collections import deque
from collections.abc import Iterator
from typing import Protocol, Self

from replaycert.certs.outcome import Outcome, Piece


class Streamed(Protocol):
    """A run that is to be committed, here or at a daemon."""

    run_id: str

    def next_pieces(self) -> list[Piece]:
        """Wait for one or more. There are none once the run has ended."""

    def abandon(self) -> None: ...

    def result(self) -> Outcome: ...


class Stream:
    """Iterate over it for each `Piece`. Leaving the loop or its block early cancels the run."""

    def __init__(self, run: Streamed) -> None:
        self.run_id = run.run_id
        self._run = run
        self._pieces: deque[Piece] = deque()
        self._outcome: Outcome | None = None

    def __iter__(self) -> Iterator[Piece]:
        try:
            while self._pieces or self._outcome is None:
                if self._pieces:
                    yield self._pieces.popleft()
                else:
                    self._advance()
        except (GeneratorExit, KeyboardInterrupt):
            self.close()
            raise

    def result(self) -> Outcome:
        """Wait for the run to end. Unless it committed, `released` has any text that it gave."""
        while self._outcome is None:
            self._advance()
        return self._outcome

    def close(self) -> None:
        """Cancel the run, unless it has ended."""
        if self._outcome is None:
            self._run.abandon()
            self.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _advance(self) -> None:
        pieces = self._run.next_pieces()
        self._pieces += pieces
        if not pieces:
            self._outcome = self._run.result()
