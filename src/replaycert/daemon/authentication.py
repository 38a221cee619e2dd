"""What every request passes through: Host, Origin and token checks, and a line in the log."""

import time
from urllib.parse import urlsplit

from fastapi import Request
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replaycert.daemon.callers import Callers
from replaycert.daemon.metrics import Metrics
from replaycert.daemon.problems import HttpRefusal, refusal_of
from replaycert.daemon.scopes import OPEN_PATHS
from replaycert.daemon.settings import LOOPBACK_NAMES, DaemonSettings
from replaycert.runtime.diagnostics import log

HEADERS_FOR_PAGES = "Location", "Preference-Applied", "Retry-After"


class Authentication:
    def __init__(
        self, app: ASGIApp, callers: Callers, settings: DaemonSettings, metrics: Metrics
    ) -> None:
        self._app, self._callers, self._metrics = app, callers, metrics
        names = *LOOPBACK_NAMES, settings.host, *settings.allowed_hosts
        self._hosts = {name.lower() for name in names}
        self._origins = settings.allowed_origins
        # It goes round the checks: a preflight has no token, and a page must read a refusal too.
        self._answer_page = CORSMiddleware(
            self._answer,
            allow_origins=self._origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=HEADERS_FOR_PAGES,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 0
        if scope["method"] == "HEAD":  # uvicorn leaves the body out, by its own copy
            scope = {**scope, "method": "GET"}

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        is_page = Request(scope).headers.get("Origin") in self._origins
        await (self._answer_page if is_page else self._answer)(scope, receive, watch)
        route, seconds = getattr(scope.get("route"), "path", "none"), time.perf_counter() - began
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        if route not in (*OPEN_PATHS, "/metrics"):
            caller = getattr(Request(scope).state, "caller", None)
            name = caller.token.name if caller and caller.token else None
            log.info("request", route=route, status=status, seconds=round(seconds, 4), caller=name)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def watch(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            refusal = self._refusal(Request(scope))
            await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, watch)
        except Exception as error:
            answer = refusal_of(error).response(scope["path"])
            if not has_begun:
                await answer(scope, receive, send)

    def _refusal(self, request: Request) -> HttpRefusal | None:
        if request.scope["path"] in OPEN_PATHS:  # an orchestrator asks by whatever address it gave
            return None
        host = request.headers.get("Host", "")
        if _host_name(host) not in self._hosts:
            return HttpRefusal(403, "this Host is not allowed; the operator can pass --allow-host")
        origins = None, f"http://{host}", f"https://{host}", *self._origins
        if request.headers.get("Origin") not in origins:
            return HttpRefusal(
                403, "this Origin is not allowed; the operator can pass --allow-origin"
            )
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        caller = self._callers.find(token.strip()) if scheme.lower() == "bearer" else None
        if caller:
            request.state.caller = caller
            return None
        return HttpRefusal(
            401, "the bearer token is missing or wrong", {"WWW-Authenticate": "Bearer"}
        )


def _host_name(header: str) -> str | None:
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return None
    return parts.hostname if parts.netloc == header and "@" not in header else None
