"""Workers as Ray actors, each holding the model. They get no key and no store."""

import logging
import os
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import groupby, islice
from typing import Any
from unittest.mock import patch

import ray
import torch
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from replaycert.certs.study import WorkerLost
from replaycert.engine.loading import ModelSource, silence_loading
from replaycert.errors import BadInput, ReplayCertError
from replaycert.runtime.worker import RUNS_TOGETHER, Ended, Report, Task, Worker

LOSSES_OF_ONE_CELL = 3
START_SECONDS = 1800
FEWEST_IN_A_SHARE = 4


class _Actor:
    def __init__(self, name: str, revision: str | None, device: str, threads: int) -> None:
        silence_loading()
        torch.set_num_threads(threads)
        self._worker = Worker(ModelSource(name, revision, device))

    def work(self, tasks: list[Task]) -> Iterator[list[Report]]:
        yield from (reports for reports in self._worker.work(tasks) if reports)

    def weights(self) -> list[tuple[bytes, bytes]]:
        return self._worker.weights()


class RayCrew:
    def __init__(self, source: ModelSource, workers: int) -> None:
        resources = ray.cluster_resources()
        gpus = int(source.device.type == "cuda")
        if workers > (room := int(resources.get("GPU" if gpus else "CPU", 0))):
            raise BadInput(f"the Ray cluster has room for {room} worker(s), not {workers}")
        smallest = min(filter(None, (n["Resources"].get("CPU") for n in ray.nodes() if n["Alive"])))
        threads = max(1, int(min(resources["CPU"] // workers, smallest)))
        remote: Any = ray.remote(num_cpus=threads, num_gpus=gpus)(_Actor)
        device = source.device.type
        self._hire = partial(remote.remote, source.name, source.revision, device, threads)
        self._actors = [self._hire() for _ in range(workers)]
        try:
            ray.get([actor.__ray_ready__.remote() for actor in self._actors], timeout=START_SECONDS)
        except (RayError, GetTimeoutError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise BadInput(f"a Ray worker could not load {source.name}: {cause}") from error

    def work(self, tasks: Iterable[Task]) -> Generator[Sequence[Report | WorkerLost], None, None]:
        shares, again, idle = _shares(tasks), deque[list[Task]](), list(self._actors)
        busy: dict[Any, tuple[Any, dict[int, Task]]] = {}
        losses: Counter[int] = Counter()
        while True:
            while idle and (share := again.popleft() if again else next(shares, None)):
                actor = idle.pop()
                busy[actor.work.remote(share)] = actor, {task.item: task for task in share}
            if not busy:
                return
            stream: Any = ray.wait(list(busy))[0][0]
            actor, unfinished = busy[stream] = busy.pop(stream)  # to the back, so none is starved
            try:
                reports = ray.get(next(stream))
            except StopIteration:
                idle.append(busy.pop(stream)[0])
            except RayTaskError as error:
                raise ReplayCertError(f"a Ray worker failed: {error.cause!r}") from error
            except RayError as error:
                del busy[stream]
                yield [WorkerLost(tuple(unfinished))]
                losses.update(unfinished.keys())
                if max(losses.values(), default=0) >= LOSSES_OF_ONE_CELL:
                    raise ReplayCertError(
                        f"{LOSSES_OF_ONE_CELL} workers were lost on the same cells, perhaps for "
                        "lack of memory. Repeat the command to continue, with fewer --workers"
                    ) from error
                again.extend([[*unfinished.values()]] if unfinished else [])
                idle.append(self._replace(actor))
            else:
                for report in reports:
                    if isinstance(report, Ended):
                        del unfinished[report.item]
                yield reports

    def weights(self) -> list[tuple[bytes, bytes]]:
        """Of the workers that are alive and answer."""
        found = []
        for asked in [actor.weights.remote() for actor in self._actors]:
            with suppress(RayError):
                found += ray.get(asked, timeout=60)
        return found

    def dismiss(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _replace(self, actor: Any) -> Any:
        ray.kill(actor)
        self._actors[self._actors.index(actor)] = hired = self._hire()
        return hired


@contextmanager
def ray_crew(address: str, source: ModelSource, workers: int) -> Iterator[RayCrew]:
    """On the cluster at `address`, or with `local`, on a new one that listens on loopback."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            cpus = None
            if address == "local":
                _stay_on_loopback(stack)
                cpus = max(workers, torch.get_num_threads())
            try:
                ray.init(address, num_cpus=cpus, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise BadInput(f"cannot reach Ray at {address!r}: {error}") from error
            stack.callback(ray.shutdown)
        stack.callback((crew := RayCrew(source, workers)).dismiss)
        yield crew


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
    """Whole contexts, though a large one is split and small ones are joined."""
    share: list[Task] = []
    for _, context in groupby(tasks, lambda task: task.subject.prompt_ids):
        while more := list(islice(context, RUNS_TOGETHER)):
            if len(share := share + more) >= FEWEST_IN_A_SHARE:
                yield share
                share = []
    if share:
        yield share
