"""The Hugging Face hub, played by a server on loopback."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "1" * 40


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        _, owner, name, *rest = map(unquote, f"{path}/".removeprefix("/api/models").split("/"))
        model, revision, file = f"{owner}/{name}", rest[1] if len(rest) > 2 else "main", "/".join(rest[2:-1])
        if failure := hub.fail(self.command, path):
            return self.answer(failure[0], b"", failure[1])
        if model not in hub.repositories:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        commit, files = hub.commit, hub.repositories[model]
        if revision not in ("main", commit):
            found = [each for ref, each in hub.revisions.items() if revision in (ref, each[0])]
            if not found:
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            commit, files = found[0]
        if path.startswith("/api/"):
            listing = {"id": model, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(listing).encode(), {})
        if file not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body, headers = files[file], {"ETag": hashlib.sha1(files[file]).hexdigest(), "X-Repo-Commit": commit}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, end = int(asked[1]), min(int(asked[2]) + 1, len(body))
            hub.ranges.append((file, start, end))
            if hub.has_ranges:
                extent = f"bytes {start}-{end - 1}/{len(body)}"
                return self.answer(206, body[start:end], headers | {"Content-Range": extent})
        elif self.command == "GET":
            hub.downloads.add(file)
        self.answer(200, body, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        if status is None:  # the connection is dropped
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client has all that it wants
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(repositories, home):
    """Yield a server for `repositories`, a map from ids to files. Its `online` and `unreachable` are environments.

    A test may set `commit`, `revisions`, which maps a ref to a commit and its files, and `fail`, which gets a request's
    method and path and may return a status and headers. Requests for a part of a file go to `ranges`, and not to
    `downloads`. Without `has_ranges`, they are answered with the whole file.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and never listening
        server.downloads, server.requests, server.commit, server.repositories = set(), 0, COMMIT, repositories
        server.revisions, server.fail = {}, lambda method, path: None
        server.ranges, server.has_ranges = [], True
        shared = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}
        shared |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        server.online = shared | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.unreachable = shared | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def use_environment(monkeypatch, variables):
    """Set the hub's variables for children, and for this process, whose huggingface_hub has read its own already."""
    from huggingface_hub import close_session, constants

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, variables["HF_ENDPOINT"])
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", variables["HF_ENDPOINT"])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", variables["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", variables["HF_HUB_OFFLINE"] == "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    close_session()
