import hashlib
import http.server
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lingo.core.data.download import Download
from lingo.errors import DataError, RunError, UserError

BODY = bytes(range(256)) * 5000
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/missing":
            self.send_error(404)
            return
        body = b"<html>Please log in</html>" if self.path == "/login" else BODY
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/file")
        self.send_header("Content-Length", str(0 if self.path == "/moved" else len(body)))
        self.end_headers()
        if self.path != "/moved":
            self.wfile.write(body[:100] if self.path in ("/cut", "/stall") else body)
        if self.path == "/stall":
            self.server.stalled.set()
            self.server.release.wait(30)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.stalled, server.release = [], threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new" / "file.bin"


@pytest.mark.parametrize("checksum", [SHA256, SHA256.upper(), hashlib.md5(BODY).hexdigest()])
def test_downloads_once(server, target, checksum, caplog):
    caplog.set_level(logging.INFO)
    for _ in range(2):
        Download(f"{server.url}/file", target, checksum)
    assert target.read_bytes() == BODY
    assert list(target.parent.iterdir()) == [target]
    assert server.requests == ["/file"]
    assert "Downloading" in caplog.messages[0] and "already there" in caplog.messages[1]


def test_follows_a_redirect(server, target):
    Download(f"{server.url}/moved", target, SHA256)
    assert target.read_bytes() == BODY


def test_leaves_a_different_file_alone(server, tmp_path):
    mine = tmp_path / "mine"
    mine.write_text("precious")
    with pytest.raises(DataError, match="mine exists"):
        Download(f"{server.url}/file", mine, SHA256)
    assert mine.read_text() == "precious"
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "words"),
    [("missing", "404"), ("login", "wrong checksum"), ("cut", "early"), ("stall", "timed out")],
)
def test_a_failed_transfer_leaves_nothing(server, target, name, words):
    with pytest.raises(RunError, match=f"/{name}.*{words}"):
        Download(f"{server.url}/{name}", target, SHA256, timeout=0.2 if name == "stall" else 30)
    assert not list(target.parent.iterdir())


def test_a_transfer_under_way_is_invisible_and_does_not_disturb_another(server, target):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(Download, f"{server.url}/stall", target, SHA256)
        assert server.stalled.wait(30)
        assert not target.exists()
        Download(f"{server.url}/file", target, SHA256)
        server.release.set()
        assert isinstance(slow.exception(), RunError)
    assert target.read_bytes() == BODY


def test_no_server(target, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="Check the connection"):
            Download(f"http://127.0.0.1:{reserved.getsockname()[1]}/", target, SHA256, timeout=2)


@pytest.mark.parametrize("url", ["127.0.0.1/file", "http://127.0.0.1:port/file"])
def test_bad_address(url, target, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(UserError, match="address"):
        Download(url, target, SHA256)


def test_folder_that_cannot_be_made(server, target):
    target.parent.write_text("a file, not a folder")
    with pytest.raises(UserError, match="Choose a folder"):
        Download(f"{server.url}/file", target, SHA256)


def test_malformed_checksum(server, target):
    with pytest.raises(ValueError, match="neither"):
        Download(f"{server.url}/file", target, SHA256[:-1])
