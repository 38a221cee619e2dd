"""JSON in and out, within the limits on a body's size and time."""

import asyncio
from codecs import BOM_UTF8
from typing import Annotated, TypeVar

import msgspec
from fastapi import Header, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from replaycert.certs.outcome import Outcome
from replaycert.daemon.settings import BODY_SECONDS, MAX_BODY_BYTES
from replaycert.errors import BadInput

T = TypeVar("T")

Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


async def read_body(request: Request, kind: type[T]) -> T:
    data = bytearray()
    too_large = HTTPException(413, f"a body may hold {MAX_BODY_BYTES:,} bytes at most")
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
        return msgspec.json.decode(data.removeprefix(BOM_UTF8), type=kind)
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, f"a body must arrive within {BODY_SECONDS} seconds") from error
    except msgspec.ValidationError as error:
        raise BadInput(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(400, f"the body is not JSON in UTF-8: {error}") from error


def as_json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    content = msgspec.json.encode(body.to_dict() if isinstance(body, Outcome) else body)
    return Response(content, status, headers, "application/json")
