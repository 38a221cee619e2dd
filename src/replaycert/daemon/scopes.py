"""Which routes each scope may call. The operator may call all, and alone any that is not here."""

from fastapi import Request
from starlette.exceptions import HTTPException

from replaycert.daemon.callers import Scope, caller_of

OPEN_PATHS = "/healthz", "/readyz"
"""These need no token."""

_MODELS = {"GET /v1/models", "GET /v1/models/{name:path}"}
_RECEIPTS = {"GET /v1/runs/{run_id}/receipt"}
_CHAT = {
    "POST /v1/chat/completions",
    "POST /v1/responses",
    "GET /v1/responses/{rest:path}",
    "DELETE /v1/responses/{rest:path}",
}
_WORK = {"POST /v1/certify", "POST /v1/run", "POST /v1/commit", "POST /v1/runs/{run_id}/cancel"}
_EVIDENCE = {
    "GET /v1/runs",
    "GET /v1/runs/{run_id}",
    "GET /v1/runs/{run_id}/action",
    "GET /v1/runs/{run_id}/proof",
    "GET /v1/checkpoint",
    "GET /v1/consistency",
    "GET /openapi.json",
}
ROUTES: dict[Scope, set[str]] = {
    "chat": _MODELS | _RECEIPTS | _CHAT,
    "run": _MODELS | _RECEIPTS | _CHAT | _WORK | _EVIDENCE,
    "audit": _MODELS | _RECEIPTS | _EVIDENCE | {"GET /metrics"},
}


async def require_scope(request: Request) -> None:
    """Every route depends on this, so it comes before a body is read or a run is looked for."""
    path = request.scope["route"].path
    if path in OPEN_PATHS:
        return
    scope, route = (await caller_of(request)).scope, f"{request.method} {path}"
    if scope != "operator" and route not in ROUTES[scope]:
        raise HTTPException(
            403,
            f"a token of the scope `{scope}` may not {route}",
            {"WWW-Authenticate": 'Bearer error="insufficient_scope"'},
        )
