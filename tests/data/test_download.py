"""Downloads by name, from a server on this machine that stands in for MNIST's."""

import gzip
import hashlib
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torchvision

from fnrobust import InputError, data

IMAGES = gzip.compress(struct.pack(">4I", 2051, 6, 2, 2) + bytes(range(24)))
LABELS = gzip.compress(struct.pack(">2I", 2049, 6) + bytes([0, 1, 2] * 2))
FILES = {
    name: IMAGES if "images" in name else LABELS for name, _ in torchvision.datasets.MNIST.resources
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It sends the first file whole, and treats the others as its `fault` says."""
    state, ended = SimpleNamespace(fault=None, sent=[]), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            fault, content = name != next(iter(FILES)) and state.fault, FILES[name]
            state.sent.append(name)
            if fault == "missing":
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[:10] if fault else content)
            return fault == "stall" and ended.wait(60)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        resources = [(name, hashlib.md5(content).hexdigest()) for name, content in FILES.items()]
        mnist = torchvision.datasets.MNIST
        monkeypatch.setattr(mnist, "mirrors", [f"http://127.0.0.1:{http.server_port}/"])
        monkeypatch.setattr(mnist, "resources", resources)
        monkeypatch.setenv("FNROBUST_DATA", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        ended.set()
        http.shutdown()


@pytest.mark.parametrize("fault", ["missing", "cut", "stall"])
def test_a_failed_download_leaves_nothing(server, tmp_path, monkeypatch, fault):
    if fault == "stall":
        monkeypatch.setattr("fnrobust.data.formats.download.TIMEOUT", 0.3)
    server.fault = fault
    with pytest.raises(InputError, match="Could not download mnist"):
        data.open_source("mnist")
    assert not list(tmp_path.iterdir()) and socket.getdefaulttimeout() is None


def test_those_who_ask_at_once_share_one_download(server, tmp_path):
    (tmp_path / ".mnist.killed" / "raw").mkdir(parents=True)
    with ThreadPoolExecutor(3) as pool:
        sources = list(pool.map(data.open_source, ["mnist"] * 3))
    assert all(source.labels.tolist() == [0, 1, 2] * 2 for source in sources)
    # torchvision asks for each file twice, the first time to follow any redirection.
    assert max(map(server.sent.count, FILES)) <= 2
    assert [path.name for path in tmp_path.iterdir()] == ["mnist"]
