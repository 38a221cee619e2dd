"""A server on loopback that stands for the Hugging Face hub, with an empty cache beside it."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

LOOPBACK = "127.0.0.1"
INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
TREE = re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)/?(.*)")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub:
    def __init__(self, patch, cache):
        self.cache = cache
        self.commits = {}
        self.refs = {}
        self.gated = set()
        self.downloads = []
        self._patch = patch

    def push(self, name, folder, tag=None):
        """Make the folder's files the head of `main`, and give the commit."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        for ref in ("main", commit, commit[:8], tag or "main"):
            self.refs[name, ref] = commit
        return commit

    def go_offline(self, is_offline=True):
        """What HF_HUB_OFFLINE=1 sets when the library is imported."""
        self._patch.setattr(constants, "HF_HUB_OFFLINE", is_offline)

    def answer(self, path):
        """A status, headers and a body."""
        tree, info, file = TREE.fullmatch(path), INFO.fullmatch(path), FILE.fullmatch(path)
        route = tree or info or file
        if not route or (route[1], "main") not in self.refs:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        name, commit = route[1], self.refs.get((route[1], route[2] or "main"))
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = self.commits[commit], {"X-Repo-Commit": commit}
        if tree:
            listed = [
                {"type": "file", "path": path, "size": len(data), "oid": _oid(data)}
                for path, data in files.items()
                if path.startswith(tree[3])
            ]
            return 200, headers, json.dumps(listed).encode()
        if info:
            siblings = [{"rfilename": path} for path in files]
            described = {"id": name, "sha": commit, "siblings": siblings, "tags": []}
            return 200, headers, json.dumps(described).encode()
        if name in self.gated:  # anyone may list its files, as on the real hub
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file[3] not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        self.downloads.append((commit, file[3]))
        return 200, headers | {"ETag": f'"{_oid(files[file[3]])}"'}, files[file[3]]


def _oid(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, body = self.server.hub.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache):
    """The library reads HF_ENDPOINT when it is imported, so its constants are set in its place."""
    look_up = socket.getaddrinfo

    def on_loopback(host, *rest, **keywords):
        assert host == LOOPBACK, f"a test asked for {host}"
        return look_up(host, *rest, **keywords)

    with (
        ThreadingHTTPServer((LOOPBACK, 0), _Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        url = f"http://{LOOPBACK}:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(socket, "getaddrinfo", on_loopback)
        patch.setenv("no_proxy", LOOPBACK)
        patch.setattr(hf_api.api, "endpoint", url)
        patch.setattr("transformers.utils.hub._hf_api", None)  # it keeps its first endpoint
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.hub = Hub(patch, cache)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
