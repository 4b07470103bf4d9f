"""Runs beside services that limit what a client may do. The servers are mocks on loopback."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

import fsspec
import pytest
import toys

from fnrobust.runs.storage import mirror

ALLOWED = "team/run/"


@contextmanager
def serving(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_): ...

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status, content=b"", **headers):
        content = content.encode() if isinstance(content, str) else content
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


class Bucket(Handler):
    """S3, for credentials that reach only the keys below `ALLOWED`.

    As on AWS, a client that may not list the whole bucket is told 403 for a key that is missing.
    """

    files, made_buckets = {}, []

    def serve(self):
        url, content = urlsplit(self.path), self.body()
        query = {name: values[0] for name, values in parse_qs(url.query, True).items()}
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        if self.command == "PUT" and not key:
            self.made_buckets.append(url.path)
        if "delete" in query:
            for each in ElementTree.fromstring(content).iterfind(".//{*}Key"):
                self.files.pop(each.text, None)
            self.answer(200, "<DeleteResult/>")
        elif query.get("prefix", "").startswith(ALLOWED):
            self.answer(200, self.listing(query["prefix"], query.get("delimiter")))
        elif key.startswith(ALLOWED) and self.command == "PUT":
            source = unquote(self.headers.get("x-amz-copy-source", "")).partition("bucket/")[2]
            self.files[key] = self.files[source] if source else content
            self.answer(200, "<CopyObjectResult/>" if source else "", ETag='"0"')
        elif key.startswith(ALLOWED) and self.command == "DELETE":
            self.files.pop(key, None)
            self.answer(204)
        elif key in self.files:
            self.answer(200, self.files[key], ETag='"0"')
        else:
            self.answer(403, "<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def listing(self, prefix, delimiter):
        entries = set()
        for key, content in list(self.files.items()):
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and delimiter and slash:
                entries.add(f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>")
            elif key.startswith(prefix):
                entries.add(f"<Contents><Key>{key}</Key><Size>{len(content)}</Size></Contents>")
        return f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>"


@pytest.fixture
def bucket(monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setattr(Bucket, "files", {})
    monkeypatch.setattr(Bucket, "made_buckets", [])
    monkeypatch.setattr(mirror, "PATIENCE", 0)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serving(Bucket) as url:
        options = {"endpoint_url": url, "key": "dummy", "secret": "dummy"}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "proxies": {}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield Bucket
    assert not Bucket.made_buckets


def test_credentials_limited_to_a_prefix_train_resume_and_evaluate(cli, toy, bucket):
    url, settings = f"s3://bucket/{ALLOWED}", {"train__epochs": 1, "output__keep_best": 2}
    result = cli("train", *toys.flags(toy, url, **settings), "--resume-if-exists")
    assert result.status == 0, result.err
    assert "Resuming" in cli("train", "--resume", "--out", url, "--epochs=2").out
    assert len(bucket.files[f"{ALLOWED}metrics.jsonl"].splitlines()) == 2
    assert f"{ALLOWED}checkpoints/best-0002.safetensors" in bucket.files
    assert not [key for key in bucket.files if "/." in key]
    assert cli("evaluate", url, "--suite=clean").status == 0


@pytest.mark.slow
def test_credentials_limited_to_a_prefix_sweep(cli, toy, bucket):
    flags = toys.flags(toy, f"s3://bucket/{ALLOWED}", train__epochs=1, attack__name="none")
    result = cli("sweep", "--grid=seed=0,1", "--max-stack=1", *flags)
    assert result.status == 0, result.err
    for name in ("sweep.json", "summary.json", "seed=1/last.safetensors"):
        assert ALLOWED + name in bucket.files


def test_a_place_that_the_credentials_do_not_reach_is_refused_before_training(cli, toy, bucket):
    result = cli("train", *toys.flags(toy, "s3://bucket/team/other"))
    assert result.status == 2 and "Denied" in result.err and "Epoch" not in result.out


class Wandb(Handler):
    """A server that knows no key."""

    def do_POST(self):
        self.body()
        self.answer(401, json.dumps({"errors": [{"message": "user is not logged in"}]}))


@pytest.mark.slow
@pytest.mark.parametrize(("key", "reason"), [(None, "no API key"), ("0" * 40, "Cannot log in")])
def test_wandb_with_no_valid_key_is_refused_before_training_and_never_prompts(
    toy, tmp_path, key, reason
):
    pytest.importorskip("wandb")
    env = {k: v for k, v in os.environ.items() if not k.upper().startswith(("WANDB_", "NETRC"))}
    env |= {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false", "NO_PROXY": "127.0.0.1"}
    env |= {"WANDB_API_KEY": key} if key else {}
    flags = map(str, toys.flags(toy, tmp_path / "run", output__trackers="wandb"))
    ours, terminal = os.openpty()
    with serving(Wandb) as url, os.fdopen(ours, "rb", buffering=0) as screen:
        result = subprocess.run(
            [sys.executable, "-m", "fnrobust.cli", "train", *flags],
            env={**env, "WANDB_BASE_URL": url, "COLUMNS": "500"},
            cwd=tmp_path,
            stdin=terminal,
            stderr=terminal,
            stdout=subprocess.DEVNULL,
            timeout=120,
        )
        os.close(terminal)
        shown = screen.read(10000).decode()
    assert result.returncode == 2 and reason in shown and "WANDB_MODE=offline" in shown
    assert not (tmp_path / "run").exists()


def test_a_tracker_that_cannot_be_imported_is_refused_before_training(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    result = train(output__trackers="tensorboard")
    assert result.status == 2 and "fnrobust[tensorboard]" in result.err and not result.path.exists()
