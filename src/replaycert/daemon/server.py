"""The daemon's life: bind, load, serve, reload and drain."""

import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

from replaycert.certs.protocol import Protocol
from replaycert.daemon.access import Access, AccessFiles
from replaycert.daemon.authentication import Authentication
from replaycert.daemon.bodies import BodyBudget
from replaycert.daemon.callers import Callers
from replaycert.daemon.connections import ACCEPTED_AT_ONCE, connection_type
from replaycert.daemon.dispatcher import Dispatcher
from replaycert.daemon.metrics import Metrics
from replaycert.daemon.request_handler import RequestHandler
from replaycert.daemon.retention import Retention
from replaycert.daemon.routes import make_app
from replaycert.daemon.settings import MAX_LARGE_BODIES, SILENT_SECONDS, DaemonSettings
from replaycert.runtime.diagnostics import log, log_failure
from replaycert.runtime.service import Service

LINGER_SECONDS = 1
LAST_REPLIES_SECONDS = 4


class Daemon(uvicorn.Server):
    """Answers on a listening socket while `serve_until_drained` runs."""

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        access: Access,
        settings: DaemonSettings,
        protocols: Sequence[Protocol],
    ) -> None:
        self._metrics = metrics = Metrics()
        self.dispatcher = Dispatcher(service, settings, metrics)
        self.handler = handler = RequestHandler(service, self.dispatcher, settings, protocols)
        self.callers = Callers(access, lambda policy: service.salted(policy, protocols[0]))
        app = make_app(service, handler, self.dispatcher, metrics)
        app.state.bodies = BodyBudget(min(settings.queue, MAX_LARGE_BODIES))
        app.add_middleware(Authentication, self.callers, settings, metrics)
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                loop="asyncio",
                http=connection_type(),
                backlog=ACCEPTED_AT_ONCE,
                log_config=None,
                log_level="error",
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=SILENT_SECONDS,  # longer than clients keep one, so they close it
                timeout_graceful_shutdown=LAST_REPLIES_SECONDS,
            )
        )
        self._retention = Retention(service, settings.retain)
        self._socket = listener
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"

    def serve_until_drained(self) -> None:
        log.info("listening", url=self.url)
        with self._retention.running(), ThreadPoolExecutor(1, "upkeep") as thread:
            working = thread.submit(self._work)
            try:
                self.run([self._socket])
            finally:
                self.dispatcher.drain()
        working.result()
        log.info("stopped")

    def reload(self, files: AccessFiles) -> None:
        """Put the tokens and policies in force as their files now are, or else change nothing."""
        try:
            access = files.read()
            self.callers.put_in_force(access)
        except Exception as error:
            log_failure("config_refused", error)
            self._metrics.config_reloads.labels("refused").inc()
            self._metrics.config_ok.set(0)
        else:
            policies = filter(None, [access.policy, *access.own_policies.values()])
            names = [policy.name for policy in policies]
            log.info("config_reloaded", tokens=len(access.tokens), policies=names)
            self._metrics.config_reloads.labels("applied").inc()
            self._metrics.config_ok.set(1)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._socket.listen(socket.SOMAXCONN)  # asyncio has one number for this and for a batch

    def _work(self) -> None:
        try:
            self.dispatcher.run()
            if self.server_state.connections:  # a client that has its outcome now wants the proof
                time.sleep(LINGER_SECONDS)
        finally:
            self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Go on answering polls and health checks until the dispatcher has drained."""
        self.dispatcher.drain()
