"""fsspec's own SFTP file system, on a stand-in for paramiko that serves a local folder."""

import importlib
import shutil
import sys
from types import SimpleNamespace

import pytest
import toys


@pytest.fixture
def server(tmp_path, monkeypatch):
    (root := tmp_path / "server").mkdir()

    def at(path):
        return root / path.lstrip("/")

    def attributes(path):
        status = path.stat()
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(filename=path.name, **fields)

    files = SimpleNamespace(
        stat=lambda path: attributes(at(path)),
        listdir_iter=lambda path: map(attributes, list(at(path).iterdir())),
        mkdir=lambda path, mode: at(path).mkdir(),
        open=lambda path, mode, bufsize: at(path).open(mode),
        get=lambda path, local: shutil.copy(at(path), local),
        remove=lambda path: at(path).unlink(),
        posix_rename=lambda old, new: at(old).replace(at(new)),
    )

    class SSHClient:
        def set_missing_host_key_policy(self, policy): ...

        def connect(self, hostname, port=22, username=None, password=None):
            assert (hostname, username) == ("127.0.0.1", "me")

        def open_sftp(self):
            return files

    policies = ("AutoAddPolicy", "RejectPolicy", "WarningPolicy", "MissingHostKeyPolicy")
    paramiko = SimpleNamespace(SSHClient=SSHClient, **dict.fromkeys(policies, object))
    monkeypatch.setitem(sys.modules, "paramiko", paramiko)
    module = importlib.import_module("fsspec.implementations.sftp")
    monkeypatch.setattr(module, "paramiko", paramiko)
    yield root
    module.SFTPFileSystem.clear_instance_cache()


def test_a_run_over_sftp_trains_resumes_and_evaluates_with_no_cache(
    cli, toy, server, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))  # Nothing can be made below it.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    url = "sftp://me@127.0.0.1/runs/new"
    result = cli("train", *toys.flags(toy, url, train__epochs=1))
    assert result.status == 0, result.err
    assert "Resuming" in cli("train", "--resume", "--out", url, "--epochs=2").out
    assert len(toys.rows(server / "runs" / "new")) == 2
    result = cli("evaluate", url, "--suite=clean", "--data", toy / "train.npz")
    assert result.status == 0 and "10 images" in result.out
