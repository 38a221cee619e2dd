"""A real daemon on loopback, in a thread of this process or in a process of its own."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import httpx2
import openai

from replaycert import load_protocol
from replaycert.certs.sent import Sent
from replaycert.daemon.access import Access
from replaycert.daemon.listener import listen
from replaycert.daemon.server import Daemon
from replaycert.daemon.settings import DaemonSettings
from replaycert.runtime.service import Service

TOKEN = "a-token-for-tests"
SENT = Sent(bytes(32), "outcome")
"""For a request that is given to the handler, and so has no body."""
ENDLESS = """
extends = "default"
[[tiers]]
finder = "adam"
budget = 10000
"""
BRIEF = load_protocol("default").extend(name="brief", tiers=[{"finder": "stride", "budget": 24}])


def until(condition, seconds=60):
    gives_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < gives_up
        time.sleep(0.01)
    return found


def connect(url, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"}
    http = httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
    http.url = url

    def is_ready():
        with suppress(httpx2.TransportError):
            return http.get("/readyz").status_code == 200

    until(is_ready)
    return http


def chat_client(http, token=None):
    """The official client, as an application would make it."""
    token = token or http.headers["Authorization"].removeprefix("Bearer ")
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{http.url}/v1", api_key=token, max_retries=0, http_client=direct
    )


def endless_file(store):
    (path := store.parent / "endless.toml").write_text(ENDLESS)
    return path


@contextmanager
def in_thread(
    model, store, cache_bytes=2**30, policy=None, first=None, key_file=None, files=None, **settings
):
    """`first` is the protocol for requests that name none. `files` must hold `TOKEN`."""
    protocols = [load_protocol(name) for name in ("default", "paper", endless_file(store))]
    protocols = [*filter(None, [first]), *protocols, BRIEF]
    with Service(model, store=store, cache_bytes=cache_bytes, key_file=key_file) as service:
        daemon = Daemon(
            service,
            listen("127.0.0.1", 0),
            files.read() if files else Access(TOKEN, policy),
            DaemonSettings(port=0, drain=0.01, **settings),
            protocols,
        )
        (thread := threading.Thread(target=daemon.serve_until_drained)).start()
        try:
            http = connect(daemon.url)
            http.service, http.dispatcher, http.handler = service, daemon.dispatcher, daemon.handler
            http.daemon, http.operator = daemon, daemon.callers.find(TOKEN)
            yield http
            http.close()
        finally:
            daemon.dispatcher.drain()
            thread.join()


@contextmanager
def in_process(model, store, *flags, first="default"):
    token, log = store.parent / "token", store.parent / "daemon.log"
    command = [sys.executable, "-c", "from replaycert.cli.main import main; main()", "serve"]
    command += ["--port", "0", "--token-file", token, "--model", model, "--store", store]
    command += ["--protocol", first, "--protocol", endless_file(store), *flags]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            until(lambda: "\n" in log.read_text())
            http = connect(
                json.loads(log.read_text().splitlines()[0])["url"], token.read_text().strip()
            )
            http.process, http.log, http.token_file = process, log, token
            yield http
            http.close()
        finally:
            process.kill()
