"""The scheduler: one thread that owns the model, and fills each pass from whoever is waiting.

It knows no prompts and no decoding, only rows that are still to be run. A run is plain code on a
thread of its own, which asks for rows through its `SchedulerHandle` and waits.
"""

import threading
import time
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import count
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

from replaycert.engine.backend import Backend, Work
from replaycert.engine.rows import Context, Floats, Gradient, Result, Rows
from replaycert.engine.throughput import Throughput
from replaycert.model.tokens import Tokens

ROWS_ALONE = 128
ROWS_BESIDE_OTHERS = 64
"""Long work is cut to fill a pass this far, so that other runs' tokens come between its parts."""
LEAST_SHARE = 16
MOST_ROWS = 512
PATIENCE = 0.5
"""For this share of a pass's time, the next waits for the runs that were just answered."""
ACTIVE_SECONDS = 0.25
"""A run that has been away for longer holds nobody back from the KV cache."""
POLL_SECONDS = 0.02
IDLE_SECONDS = 2.0


class Stopped(Exception):
    """The run was cancelled or met its deadline while its rows were waiting."""


class _Preempted(Exception):
    """A context lost its keys and values before the rows after it were begun."""


class SchedulerHandle:
    """One run's way to the model."""

    def __init__(
        self, scheduler: "Scheduler", age: int, threads: int, is_stopped: Callable[[], object]
    ) -> None:
        self.age, self.threads, self.is_stopped = age, threads, is_stopped
        self._contexts: WeakSet[Context] = WeakSet()
        self._holding = threading.Lock()
        self.last_answered = 0.0
        self.rows = 0
        """How many have been run for it."""
        self._scheduler = scheduler

    @property
    def has_spare_rows(self) -> bool:
        """Whether passes are so small that a few more rows cost nothing."""
        return self._scheduler.runs_in_a_pass < 2

    def run(self, *rows: Rows) -> list[Result]:
        """They may share passes, with each other and with any other run's."""
        while True:
            for each in rows:
                self.restore(each.after)
            with suppress(_Preempted):
                results: list[Result] = self._scheduler.wait_for(self, rows)
                self.hold(*(each.context for each in results if each.context is not None))
                return results

    def pull_back(self, *gradients: Gradient) -> list[list[Floats]]:
        return self._scheduler.wait_for(self, gradients)

    def hold(self, *contexts: Context) -> None:
        """These lose their caches if this run is preempted."""
        with self._holding:
            self._contexts.update(contexts)

    def held(self) -> set[Context]:
        with self._holding:
            return set(self._contexts)

    def preempt(self, spared: Set[Context] = frozenset()) -> bool:
        """Returns whether it had anything to lose."""
        held = [context for context in self.held() - spared if context.cache is not None]
        for context in held:
            context.cache = None
        return bool(held)

    def restore(self, context: Context) -> Context:
        """Its keys and values, computed again to the same bits if they were taken away.

        No preemption reaches the copy that this returns.
        """
        self.hold(context)
        whole = replace(context)
        while whole.ids and whole.cache is None:
            base = self.restore(context.base) if context.base else Context(context.precision)
            start, stop = len(base), len(context)
            writes = [write.within(start, stop, -start) for write in context.writes]
            rows = Rows(
                base,
                context.ids[start:],
                positions=context.positions[start:].tolist(),
                writes=[write for write in writes if write.rows],
                logits_from=stop - start,
                keeps=True,
                owner=next(iter(context.owners), None),
            )
            with suppress(_Preempted):
                found = self._scheduler.wait_for(self, [rows])[0].context if rows.ids else base
                if context.is_snapshot:  # or later rows could go on in its last block
                    self._scheduler.backend.seal(found)
                context.cache = whole.cache = found.cache
        return whole


class _WaitingRows:
    def __init__(self, client: SchedulerHandle, asked: Sequence[Rows | Gradient]) -> None:
        self.client, self.asked = client, asked
        self.is_backward = isinstance(asked[0], Gradient)
        self.works: list[Work] = []
        self.is_abandoned = False
        self.answer: SimpleQueue[list[Any] | BaseException] = SimpleQueue()
        """A future would keep its error, and that cycle a stopped run's blocks."""


class Scheduler:
    def __init__(
        self, backend: Backend, tokens: Tokens, capacity: int, free_spare: Callable[[], bool]
    ) -> None:
        """`capacity` is the KV cache's, in bytes. `free_spare` gives up some that no run needs."""
        self.capacity, self._tokens = capacity, tokens
        self.runs_in_a_pass = 0
        self.preemptions = 0
        self.throughput = Throughput()
        self._rows_in_the_pass = 0
        self.backend, self._free_spare = backend, free_spare
        self.between_passes = threading.RLock()
        """No pass runs while another thread holds this."""
        self._changed = threading.Condition()
        self._requests: list[_WaitingRows] = []
        self._clients: WeakSet[SchedulerHandle] = WeakSet()
        self._expected: set[int] = set()
        """The runs that the last pass answered, and that have not asked again."""
        self._ages = count()
        self._was_backward = self._is_closing = False
        self._thread: threading.Thread | None = None

    def client(self, threads: int, is_stopped: Callable[[], object]) -> SchedulerHandle:
        with self._changed:
            client = SchedulerHandle(self, next(self._ages), threads, is_stopped)
            self._clients.add(client)
        return client

    def wait_for(self, client: SchedulerHandle, asked: Sequence[Rows | Gradient]) -> list[Any]:
        if not asked:
            return []
        for rows in (each for each in asked if isinstance(each, Rows)):
            rows.require_within(self._tokens.vocabulary, self._tokens.window)
        request = _WaitingRows(client, asked)
        with self._changed:
            self._requests.append(request)
            self._expected.discard(client.age)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, name="scheduler", daemon=True)
                self._is_closing = False
                self._thread.start()
            if not self._expected:
                self._changed.notify()
        try:
            answer = request.answer.get()
            if isinstance(answer, BaseException):
                raise answer
            return answer
        finally:
            request.is_abandoned = True  # which matters only after an interrupt
            answer = []  # an error's traceback holds this frame

    def close(self) -> None:
        """Let its thread end once nothing is waiting, so that the model can be freed."""
        with self._changed:
            thread, self._is_closing = self._thread, True
            self._changed.notify()
        if thread and not self._requests:
            thread.join()

    def _serve(self) -> None:
        patience = 0.0
        while True:
            with self._changed:
                gathering = time.monotonic()
                self._changed.wait_for(lambda: not self._expected or self._is_closing, patience)
                gathered = time.monotonic() - gathering
                self._expected.clear()
                self._changed.wait_for(lambda: self._requests or self._is_closing, IDLE_SECONDS)
                if not self._requests:
                    self._thread = None
                    return
            with self.between_passes:
                began, self._rows_in_the_pass = time.monotonic(), 0
                self._step()
            took = time.monotonic() - began
            self.throughput.note(self._rows_in_the_pass, gathered + took)
            patience = PATIENCE * took

    def _step(self) -> None:
        for request in sorted(self._requests[:], key=lambda each: each.client.age):
            self._guarded(self._admit, request)
        begun = [request for request in self._requests[:] if request.works]
        if not begun:
            time.sleep(POLL_SECONDS if self._requests else 0)
            return
        # Gradients go first, so that searches fall into step, but not twice while others wait.
        kinds = {request.is_backward for request in begun}
        self._was_backward = kinds == {True} or (True in kinds and not self._was_backward)
        chosen = [request for request in begun if request.is_backward == self._was_backward]
        self.runs_in_a_pass = len(begun)
        try:
            self._run(chosen if self.backend.is_portable else chosen[:1])
        except BaseException as error:  # if this thread ended, its callers would wait for ever
            if len(chosen) == 1 or not self.backend.is_portable:
                self._answer(chosen[0], error)
            else:  # one request's failure is no other's
                for request in chosen:
                    self._guarded(lambda alone: self._run([alone]), request)

    def _guarded(self, action: Callable[[_WaitingRows], None], request: _WaitingRows) -> None:
        try:
            if request in self._requests:
                action(request)
        except BaseException as error:
            self._answer(request, error)

    def _admit(self, request: _WaitingRows) -> None:
        """Take its slots in the KV cache, all at once, so that what is begun can be finished."""
        if request.is_abandoned or request.client.is_stopped():
            raise Stopped
        if request.works:
            return
        rows = [each for each in request.asked if isinstance(each, Rows)]
        if any(each.after.ids and each.after.cache is None for each in rows):
            raise _Preempted
        if self._make_room(request.client, rows):
            request.works = [self.backend.begin(each) for each in request.asked]

    def _make_room(self, client: SchedulerHandle, rows: Sequence[Rows]) -> bool:
        """Newer runs give way, newest first. The oldest at work may go past the capacity."""
        needed = sum(map(self.backend.bytes_for, rows))

        def fits() -> bool:
            return not needed or self.backend.cache_bytes() + needed <= self.capacity

        while not fits() and self._free_spare():
            pass
        if fits():
            return True
        with self._changed:
            others = sorted(self._clients, key=lambda each: -each.age)
            waiting = {request.client for request in self._requests}
        for newer in (other for other in others if other.age > client.age):
            self.preemptions += 1 if newer.preempt(spared=client.held()) else 0
            if fits():
                return True
        lately = time.monotonic() - ACTIVE_SECONDS
        older = (other for other in others if other.age < client.age)
        return not any(other in waiting or other.last_answered > lately for other in older)

    def _run(self, requests: Sequence[_WaitingRows]) -> None:
        works = sorted((w for each in requests for w in each.works if w.left), key=lambda w: w.left)
        scale = self.backend.pass_scale
        budget = scale * (ROWS_ALONE if self.runs_in_a_pass == 1 else ROWS_BESIDE_OTHERS)
        shares: list[tuple[Work, int]] = []
        taken = 0
        for place, work in enumerate(works):
            share = max(LEAST_SHARE, (budget - taken) // (len(works) - place))
            rows = work.left if requests[0].is_backward else min(work.left, share)
            if shares and taken + rows > scale * MOST_ROWS:
                break
            shares.append((work, rows))
            taken += rows
        if shares:  # a request's rows may all have been run in a pass that then failed
            self.backend.run(shares, requests[0].client.threads)
        self._rows_in_the_pass += taken
        ran = {id(work): rows for work, rows in shares}
        for request in requests:
            request.client.rows += sum(ran.get(id(work), 0) for work in request.works)
            if not any(work.left for work in request.works):
                self._answer(request, [work.result() for work in request.works])

    def _answer(self, request: _WaitingRows, answer: list[Any] | BaseException) -> None:
        request.works, request.client.last_answered = [], time.monotonic()
        with self._changed:
            self._requests.remove(request)
            self._expected.add(request.client.age)
        request.answer.put(answer)
