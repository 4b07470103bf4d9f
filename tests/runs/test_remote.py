import itertools
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import fsspec
import pytest
import toys
from toys import assert_same_run, interrupted_at

from fnrobust.runs.loop.active_run import ActiveRun
from fnrobust.runs.storage import mirror, remote


class Server:
    """SeaweedFS on loopback. It keeps its data when it is stopped."""

    def __init__(self, folder):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket()) for _ in range(8)]
            for each in sockets:
                each.bind(("127.0.0.1", 0))
            ports = [each.getsockname()[1] for each in sockets]
        names = itertools.product(("s3", "master", "volume", "filer"), ("port", "port.grpc"))
        self.command = [
            "weed",
            "server",
            "-s3",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ]
        self.command += [
            f"-{part}.{kind}={port}" for (part, kind), port in zip(names, ports, strict=True)
        ]
        self.command += [
            "-volume.max=50",
            "-master.volumeSizeLimitMB=16",
            "-master.telemetry=false",
        ]
        self.command += ["-s3.port.iceberg=0"]
        self.url, self.folder = f"http://127.0.0.1:{ports[0]}", folder

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, cwd=self.folder, **quiet)
        toys.wait_for(self.is_ready)

    def is_ready(self):
        assert self.process.poll() is None, "SeaweedFS did not start"
        with suppress(Exception):
            store = fsspec.filesystem("s3", use_listings_cache=False)
            store.exists("bucket") or store.mkdir("bucket")
            store.pipe_file("bucket/ready", b"x" * 10000)
            return True

    def stop(self):
        self.process.terminate()
        self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS")
    made = Server(tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        options = {"endpoint_url": made.url, "key": "dummy", "secret": "dummy"}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "proxies": {}}
        patch.setitem(fsspec.config.conf, "s3", options)
        try:
            made.start()
            yield made
        finally:
            made.process.kill()
            made.process.wait()


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("server")
    return f"{request.param}://bucket/{tmp_path.name}"


def fetched(url, folder):
    store, root = fsspec.url_to_fs(url, use_listings_cache=False)
    store.get(root + "/", str(folder), recursive=True)
    return folder


def test_a_remote_run_resumes_on_another_machine(cli, train, toy, url, tmp_path, monkeypatch):
    settings = {"train__epochs": 4, "output__keep_best": 2, "validation__select": "loss"}
    with interrupted_at(monkeypatch, 15):
        assert cli("train", *toys.flags(toy, url, **settings)).status == 130
    assert not remote.staging(url).exists()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "already holds a run" in cli("train", *toys.flags(toy, url)).err
    assert "Resuming" in cli("train", "--resume", "--out", url).out
    copy, whole = fetched(url, tmp_path / "copy"), train(**settings).path
    assert_same_run(copy, whole)
    assert [p.name for p in sorted(copy.glob("*/*"))] == [p.name for p in sorted(whole.glob("*/*"))]
    assert cli("evaluate", url, "--suite", "pgd").status == 0


def test_what_could_not_be_uploaded_stays_until_it_is(cli, train, toy, tmp_path, monkeypatch):
    url = f"memory://bucket/{tmp_path.name}"
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "PATIENCE", 0)
        patch.setattr(type(fsspec.filesystem("memory")), "mv", lambda *_: 1 / 0)
        failed = cli("train", *toys.flags(toy, url))
    assert failed.status == 1 and str(remote.staging(url)) in failed.err
    assert "already complete" in cli("train", "--resume", "--out", url).out
    assert_same_run(fetched(url, tmp_path / "copy"), train().path)


@pytest.mark.slow
def test_training_outlasts_a_server_that_stops_and_comes_back(
    cli, train, toy, server, tmp_path, monkeypatch
):
    url, begin = "s3://bucket/outage", ActiveRun.begin_epoch

    def begin_epoch(self, request):
        epoch = len(self.history.rows)
        if epoch == 1:
            toys.wait_for(lambda: remote.read_file(f"{url}/best.safetensors"))
            server.stop()
        if epoch == 3:
            toys.wait_for(
                lambda: "will be retried" in (remote.staging(url) / "log.txt").read_text("utf-8")
            )
            server.start()
        return begin(self, request)

    with monkeypatch.context() as patch:
        patch.setattr(ActiveRun, "begin_epoch", begin_epoch)
        assert cli("train", *toys.flags(toy, url, train__epochs=4)).status == 0
    assert_same_run(fetched(url, tmp_path / "copy"), train(train__epochs=4).path)
