"""Workers as Ray actors, each holding the model. They get no key and no store."""

import logging
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
import torch
from ray import cloudpickle
from ray._private.state import available_resources_per_node
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from replaycert.certs.study import WorkerLost
from replaycert.engine.loading import CACHE_BYTES, load
from replaycert.errors import BadInput, ReplayCertError
from replaycert.model.kernel_choice import Kernels, choose_kernels
from replaycert.model.source import BaseSource, ModelSource, silence_loading
from replaycert.protocols.cohort.measure import PoolMessage
from replaycert.protocols.cohort.placement import WorkerSize, size_workers
from replaycert.runtime.sizing import RUNS_TOGETHER
from replaycert.runtime.worker import Task, TaskEnded, Worker, WorkerMessage

LOSSES_OF_ONE_CELL = 3
START_SECONDS = 1800
FEWEST_IN_A_SHARE = 4
STALE_SECONDS = 2
"""Ray's count of what is free lags behind a pool that has just closed."""
PROCESS_BYTES = 2**29
"""Python, torch and the kernels, beside the weights and the cache."""
LOCAL_OBJECT_BYTES = 2**28
"""Only events pass through Ray's object store, which would take 30% of the machine."""


class _Actor:
    def __init__(
        self,
        name: str,
        revision: str | None,
        device: str,
        kernels: Kernels | None,
        threads: int,
    ) -> None:
        silence_loading()
        torch.set_num_threads(threads)
        source = ModelSource(name, revision, device)
        self._worker = Worker(source, load(source, kernels))

    def work(self, tasks: list[Task]) -> Iterator[list[WorkerMessage]]:
        yield from self._worker.work(tasks)

    def weights(self) -> list[tuple[bytes, bytes]]:
        return self._worker.weights()


class _Busy(NamedTuple):
    actor: Any
    unfinished: dict[int, Task]


class RayPool:
    def __init__(self, source: BaseSource, kernels: Kernels | None, workers: int) -> None:
        gpus = 1 if source.device.type == "cuda" else 0
        threads, _, reserved = _sized(workers, gpus, _worker_bytes(source, kernels))
        remote: Any = ray.remote(num_cpus=threads, num_gpus=gpus, memory=reserved)(_Actor)
        model = source.name, source.revision, source.device.type
        self._start_actor = partial(remote.remote, *model, kernels, threads)
        self._actors = [self._start_actor() for _ in range(workers)]
        try:
            ray.get([actor.__ray_ready__.remote() for actor in self._actors], timeout=START_SECONDS)
        except (RayError, GetTimeoutError) as error:
            self.close()
            cause = str(error).strip().splitlines()[-1]
            raise BadInput(f"a Ray worker could not load {source.name}: {cause}") from error

    def work(self, tasks: Iterable[Task]) -> Generator[Sequence[PoolMessage], None, None]:
        shares = _shares(tasks)
        lost_shares: deque[list[Task]] = deque()
        idle = list(self._actors)
        busy: dict[Any, _Busy] = {}  # by the stream of its messages
        losses: Counter[int] = Counter()
        while True:
            while idle:
                share = lost_shares.popleft() if lost_shares else next(shares, None)
                if share is None:
                    break
                actor = idle.pop()
                busy[actor.work.remote(share)] = _Busy(actor, {task.item: task for task in share})
            if not busy:
                return
            ready, _ = ray.wait(list(busy))
            stream: Any = ready[0]
            actor, unfinished = busy.pop(stream)
            try:
                messages = ray.get(next(stream))
            except StopIteration:
                idle.append(actor)
            except RayTaskError as error:
                raise ReplayCertError(f"a Ray worker failed: {error.cause!r}") from error
            except RayError as error:
                yield [WorkerLost(tuple(unfinished))]
                losses.update(unfinished.keys())
                if max(losses.values(), default=0) >= LOSSES_OF_ONE_CELL:
                    raise ReplayCertError(
                        f"{LOSSES_OF_ONE_CELL} workers were lost on the same cells, perhaps for "
                        "lack of memory. Repeat the command to continue, with fewer --workers"
                    ) from error
                if unfinished:
                    lost_shares.append(list(unfinished.values()))
                idle.append(self._replace(actor))
            else:
                busy[stream] = _Busy(actor, unfinished)  # at the back, so that none is starved
                for message in messages:
                    if isinstance(message, TaskEnded):
                        unfinished.pop(message.item, None)
                yield messages

    def weights(self) -> list[tuple[bytes, bytes]]:
        """Of the workers that are alive and answer."""
        found = []
        for asked in [actor.weights.remote() for actor in self._actors]:
            with suppress(RayError):
                found += ray.get(asked, timeout=60)
        return found

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _replace(self, actor: Any) -> Any:
        ray.kill(actor)
        replacement = self._start_actor()
        self._actors[self._actors.index(actor)] = replacement
        return replacement


def _sized(workers: int, gpus: int, memory: int) -> WorkerSize:
    """By what is free now, since Ray would wait in silence for what is not."""
    with suppress(BadInput):
        return size_workers(_free_nodes(), workers, gpus, memory)
    time.sleep(STALE_SECONDS)
    return size_workers(_free_nodes(), workers, gpus, memory)


def _free_nodes() -> list[dict[str, float]]:
    return list(available_resources_per_node().values())


def _worker_bytes(source: BaseSource, kernels: Kernels | None) -> int:
    """Of a node's own memory. A GPU's worker holds the weights there as it loads."""
    return PROCESS_BYTES + CACHE_BYTES + source.weight_bytes(choose_kernels(kernels))


@contextmanager
def ray_pool(
    address: str,
    source: BaseSource,
    kernels: Kernels | None,
    workers: int,
    own_code: Sequence[object] = (),
) -> Iterator[RayPool]:
    """On the cluster at `address`, or with `local`, on a new one that listens on loopback."""
    with ExitStack() as stack:
        stack.enter_context(_by_value(own_code))
        if not ray.is_initialized():
            cpus = objects = None
            if address == "local":
                _stay_on_loopback(stack)
                cpus, objects = max(workers, torch.get_num_threads()), LOCAL_OBJECT_BYTES
            try:
                ray.init(
                    address,
                    num_cpus=cpus,
                    object_store_memory=objects,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            except (ConnectionError, ValueError) as error:
                raise BadInput(f"cannot reach Ray at {address!r}: {error}") from error
            stack.callback(ray.shutdown)
        pool = RayPool(source, kernels, workers)
        stack.callback(pool.close)
        yield pool


def require_shippable(own_code: Sequence[object]) -> None:
    """A user's finders and Utility."""
    with _by_value(own_code):
        for each in own_code:
            try:
                cloudpickle.loads(cloudpickle.dumps(each))
            except Exception as error:
                name = getattr(each, "__name__", type(each).__name__)
                raise BadInput(
                    f"Ray cannot send {name} to its workers: {error}. Let it use nothing that "
                    "cannot be pickled, such as a Runtime, or leave out `ray`"
                ) from error


@contextmanager
def _by_value(own_code: Sequence[object]) -> Iterator[None]:
    """Send the code itself and not its module's name, which another machine may lack."""
    names = {getattr(each, "__module__", "") for each in own_code} & sys.modules.keys()
    with ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value():
            if name.partition(".")[0] not in ("replaycert", *sys.stdlib_module_names):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def _stay_on_loopback(stack: ExitStack) -> None:
    """Ray has no setting for either of these, on Linux."""
    # It replaces a loopback address that it is given with the machine's outward one.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    stack.enter_context(patch.dict(os.environ, settings))
    stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    # Its API server asks cloud metadata addresses where it is, even with usage statistics off.
    stack.enter_context(patch("ray._private.node.Node.start_api_server", _no_api_server))


def _no_api_server(node: Any, **_: object) -> None:
    node._webui_url = ""


def _shares(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    """The tasks of whole prompts, though a large group is split and small ones are joined."""
    share: list[Task] = []
    for _, group in groupby(tasks, lambda task: task.subject.prompt_ids):
        same_prompt = list(group)
        for first in range(0, len(same_prompt), RUNS_TOGETHER):
            share += same_prompt[first : first + RUNS_TOGETHER]
            if len(share) >= FEWEST_IN_A_SHARE:
                yield share
                share = []
    if share:
        yield share
