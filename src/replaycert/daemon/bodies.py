"""JSON in and out, within the limits on a body's size and time."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, TypeVar

import msgspec
from fastapi import Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from replaycert.certs.outcome import Outcome
from replaycert.certs.sent import body_digest
from replaycert.daemon.settings import BODY_SECONDS, MAX_BODY_BYTES, SMALL_BODY_BYTES
from replaycert.errors import BadInput

T = TypeVar("T")

Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


class BodyBudget:
    """No more large bodies arrive at once than the queue could hold. Small ones are not counted."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._arriving = 0

    @contextmanager
    def place_held(self) -> Iterator[None]:
        if self._arriving >= self._most:
            raise HTTPException(429, f"{self._most} large bodies are already arriving")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1


async def read_body(request: Request, kind: type[T]) -> T:
    return await run_in_threadpool(_parse, await _receive(request), kind)


async def read_with_digest(request: Request, kind: type[T]) -> tuple[T, bytes]:
    """For a body that begins a run, whose receipt names it."""
    data = await _receive(request)
    return await run_in_threadpool(lambda: (_parse(data, kind), body_digest(data)))


async def _receive(request: Request) -> bytearray:
    _require_uncompressed(request)
    data = bytearray()
    too_large = HTTPException(413, f"a body may hold {MAX_BODY_BYTES:,} bytes at most")
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    try:
        with ExitStack() as stack:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    if len(data) <= SMALL_BODY_BYTES < len(data) + len(chunk):
                        stack.enter_context(request.app.state.bodies.place_held())
                    data += chunk
                    if len(data) > MAX_BODY_BYTES:
                        raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, f"a body must arrive within {BODY_SECONDS} seconds") from error
    return data


def _require_uncompressed(request: Request) -> None:
    coding = ", ".join(request.headers.getlist("Content-Encoding"))
    if coding.lower() not in ("", "identity"):
        why = f"a body may not be compressed, and this one has Content-Encoding: {coding}"
        raise HTTPException(415, why, {"Accept-Encoding": "identity"})


def _parse(data: bytearray, kind: type[T]) -> T:
    """It runs the records' own checks, which may be slow."""
    try:
        return msgspec.json.decode(data.removeprefix(BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise BadInput(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(400, f"the body is not JSON in UTF-8: {error}") from error


def as_json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    content = msgspec.json.encode(body.to_dict() if isinstance(body, Outcome) else body)
    return Response(content, status, headers, "application/json")
