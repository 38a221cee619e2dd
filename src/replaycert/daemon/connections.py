"""Connections that ask nothing are closed, and never crowd out those that do."""

import asyncio
import resource
from contextlib import suppress
from itertools import islice
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from replaycert.daemon.settings import MAX_CONNECTIONS, SILENT_SECONDS, UNREAD_SECONDS

ACCEPTED_AT_ONCE = 32
SPARE_FILES = 128 + 4 * ACCEPTED_AT_ONCE
"""For the store and the model, and for connections that are on their way in or out."""


def connection_type() -> type[H11Protocol]:
    """For one server. It first takes as many open files as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + SPARE_FILES
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
            )
        wanted = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    class OwnConnection(Connection):
        most = max(wanted - SPARE_FILES, ACCEPTED_AT_ONCE)
        silent: ClassVar[dict[Connection, asyncio.TimerHandle]] = {}

    return OwnConnection


class Connection(H11Protocol):
    """uvicorn times a connection only from a response to the next byte."""

    most: ClassVar[int]
    silent: ClassVar[dict["Connection", asyncio.TimerHandle]]
    """Those that await a whole request's head, the longest waiting first."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._note_state()
        if len(self.connections) > self.most:
            self._least_missed()._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._note_state()

    def on_response_complete(self) -> None:
        self._stop_waiting()
        super().on_response_complete()
        self._note_state()

    def _least_missed(self) -> "Connection":
        """One that has asked before may be asking again, so it goes only if most are such."""
        half = islice(self.silent, len(self.silent) // 2 + 1)
        return next((each for each in half if each.cycle is None), next(iter(self.silent)))

    def _note_state(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._stop_waiting()
        elif self not in self.silent and self in self.connections:
            seconds = UNREAD_SECONDS if self.transport.get_write_buffer_size() else SILENT_SECONDS
            self.silent[self] = self.loop.call_later(seconds, self._drop)

    def _stop_waiting(self) -> None:
        if self in self.silent:
            self.silent.pop(self).cancel()

    def _drop(self) -> None:
        self._stop_waiting()
        self.connections.discard(self)
        self.transport.abort()
