"""The daemon's life: bind, load, serve and drain."""

import re
import secrets
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType

import uvicorn

from replaycert.audit.key_file import create_once, read_secret
from replaycert.certs.protocol import Protocol
from replaycert.daemon.desk import Desk
from replaycert.daemon.guard import Guard
from replaycert.daemon.metrics import Metrics
from replaycert.daemon.routes import make_app
from replaycert.daemon.scheduler import Scheduler
from replaycert.daemon.settings import Settings
from replaycert.errors import BadInput
from replaycert.runtime.events import log
from replaycert.runtime.service import Service

LAST_REPLIES_SECONDS = 5
TOKEN = re.compile(r"[!-~]{8,}")


class Daemon(uvicorn.Server):
    """Listens from the moment it is made, and answers while `serve_until_drained` runs."""

    def __init__(
        self, service: Service, token: str, settings: Settings, protocols: Sequence[Protocol]
    ) -> None:
        metrics = Metrics()
        self.scheduler = Scheduler(service, settings, metrics)
        app = make_app(Desk(service, self.scheduler, settings, protocols), self.scheduler, metrics)
        app.add_middleware(Guard, token, settings, metrics)
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_graceful_shutdown=LAST_REPLIES_SECONDS,
            )
        )
        self._socket = _listen(settings.host, settings.port)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"

    def serve_until_drained(self) -> None:
        log.info("listening", url=self.url)
        with ThreadPoolExecutor(1, "model") as thread:
            working = thread.submit(self.scheduler.run)
            working.add_done_callback(lambda _: setattr(self, "should_exit", True))
            try:
                self.run([self._socket])
            finally:
                self.scheduler.drain()
        working.result()
        log.info("stopped")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Go on answering polls and health checks until the scheduler has drained."""
        self.scheduler.drain()


def load_token(path: Path) -> str:
    try:
        if not path.exists():
            create_once(path, secrets.token_urlsafe(32))
        token = read_secret(path)
    except OSError as error:
        raise BadInput(f"cannot keep a token in {path}: {error.strerror}") from error
    if not TOKEN.fullmatch(token):
        raise BadInput(f"{path} must hold one token of 8 or more ASCII characters, with no spaces")
    return token


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise BadInput(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
