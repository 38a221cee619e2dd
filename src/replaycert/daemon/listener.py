"""The socket and the token. Neither needs torch, so both are ready before it has been imported."""

import secrets
import socket
from pathlib import Path

from replaycert.audit.private_file import create_once, read_secret
from replaycert.client.messages import TOKEN
from replaycert.errors import BadInput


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


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise BadInput(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
