"""Text that nothing certifies or logs: the model's own, or under a static vector."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

from replaycert.abi.vector import Vector
from replaycert.certs.protocol import Protocol
from replaycert.certs.sampling import Sampling
from replaycert.engine import replay
from replaycert.engine.engine import Engine
from replaycert.engine.state import State
from replaycert.engine.steered_state import SteeredState, prefixes_under
from replaycert.runtime.final_replay import refusing_without_memory
from replaycert.runtime.sizing import RUNS_TOGETHER
from replaycert.wire.v1 import Ids

STEERED_PREFIX_BYTES = 2**28
"""So much is kept of prompts under a vector, so that a shared system prompt is read once."""


class TextRequest(NamedTuple):
    prompt_ids: Ids
    max_tokens: int
    sampling: Sampling | None = None


def generate_texts(
    engine: Engine,
    protocol: Protocol,
    requests: Sequence[TextRequest],
    vector: Vector | None = None,
) -> Generator[str, None, None]:
    """In order. Each request is a run of its own to the scheduler, which batches their rows.

    As one ends, the next begins. So only `RUNS_TOGETHER` hold any of the KV cache at a time.
    """
    abi = protocol.abi(engine.identity.depth, engine.identity.hidden)
    budget = min(STEERED_PREFIX_BYTES, engine.scheduler.capacity // 4)
    prefixes = prefixes_under(engine, vector.directions, budget) if vector else None
    is_stopping, threads = Event(), engine.client().threads

    def text_for(request: TextRequest) -> str:
        client = engine.client(is_stopping.is_set, threads)
        state = State(
            engine, client, request.prompt_ids, abi, request.sampling, precisions=[protocol.serving]
        )
        if prefixes:
            state = SteeredState(state, prefixes)
        ids = replay.generate(state, protocol.serving, (), None, request.max_tokens)
        return engine.tokens.text_after(request.prompt_ids, ids)

    with (
        refusing_without_memory(engine, "no more text was generated"),
        ThreadPoolExecutor(RUNS_TOGETHER, "generate") as runs,
    ):
        try:
            yield from runs.map(text_for, requests)
        finally:
            is_stopping.set()
