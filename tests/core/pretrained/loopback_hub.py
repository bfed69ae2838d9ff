"""A stand-in for Hugging Face's hub on the loopback address, which its real client talks to."""

import hashlib
import http.server
import json
import re
import threading

import huggingface_hub.constants
import pytest

COMMIT = "1" * 40


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.models, self.gated = {}, set()
        self.requests = []
        """The name and the first byte of each file that was fetched."""
        self.cut_after = None
        """If set, the next transfer of weights stops after so many bytes."""
        self.heeds_ranges = True

    def Publish(self, name, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.models[name] = {str(path.relative_to(folder)): path.read_bytes() for path in files}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/.*)?", path)
        name, rest = (api or re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)).groups("")
        files = self.server.models.get(name)
        if files is None:
            self.Send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif api:
            self.Send(200, json.dumps(Listing(name, files, rest.startswith("/tree"))).encode())
        elif name in self.server.gated:
            self.Send(403, b"", {"X-Error-Code": "GatedRepo"})
        elif rest not in files:
            self.Send(404, b"")  # As from a mirror, without the hub's own headers.
        else:
            self.SendFile(rest, files[rest])

    do_HEAD = do_GET

    def SendFile(self, name, content):
        hub, cut = self.server, None
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(asked[1]) if asked and hub.heeds_ranges else 0
        if self.command == "GET":
            hub.requests.append((name, start))
            if name.endswith(".safetensors"):
                cut, hub.cut_after = hub.cut_after, None
        headers = {"ETag": f'"{Checksum(content)}"', "X-Repo-Commit": COMMIT}
        status = 416 if start and start >= len(content) else 206 if start else 200
        self.Send(status, content[start:], headers, cut)

    def Send(self, status, body, headers=None, cut=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


def Checksum(content):
    return hashlib.sha256(content).hexdigest()


def Listing(name, files, as_tree):
    if as_tree:
        return [
            {"type": "file", "path": file, "size": len(content), "oid": Checksum(content)}
            for file, content in files.items()
        ]
    return {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, key, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
