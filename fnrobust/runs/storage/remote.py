"""A run at an fsspec URL. It is written to a local folder, and uploaded as it goes."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import InputError, RunError
from ...files import atomic, scratch_folder
from .state_file import STATE, read_state

log = logging.getLogger("fnrobust")

PATIENCE = 300.0
"""Seconds for which the last upload is retried."""

_LONGEST_PAUSE = 30.0

RANKED = re.compile(r"checkpoints/best-\d{4,}\.safetensors")
"""The only files that a run ever deletes."""


def is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def local_path(location: str) -> Path:
    return Path(location.removeprefix("file://")).expanduser()


def joined(location: str, name: str) -> str:
    return f"{location.rstrip('/')}/{name}"


@contextmanager
def reached(url: str) -> Iterator[tuple[Any, str]]:
    """The file system and path of a URL. Any failure in the block is the user's to mend."""
    import fsspec

    store = None
    try:
        store, path = fsspec.url_to_fs(url)
        store.invalidate_cache()  # Another machine may have written since the last listing.
        yield store, path
    except (InputError, RunError):
        raise
    except Exception as error:  # Each store's client has errors of its own.
        if store is not None:
            store.clear_instance_cache()  # So that the next attempt connects again.
        raise InputError(f"Cannot use {url}: {type(error).__name__}: {error}") from error


def read_file(location: str) -> bytes | None:
    """The content of a small file at a path or URL, or None if there is none."""
    with reached(location) as (store, path):
        return store.cat_file(path) if store.isfile(path) else None


def write_file(location: str, content: bytes) -> None:
    """Write a file at a path or URL, so that a reader finds it whole or not at all."""
    with reached(location) as (store, path):
        folder, _, name = path.rpartition("/")
        partial = f"{folder}/.{name}.partial"
        _put(store, partial, content)
        store.mv(partial, path)


def _put(store: Any, path: str, content: bytes) -> None:
    folder, _, name = path.rpartition("/")
    try:
        store.pipe_file(path, content)
    except Exception:
        # Only some stores have folders. Asked to make one, the others would make the bucket, if
        # its name is mistyped or the credentials cannot see all of it.
        if not (path.startswith("/") or store.exists(path.partition("/")[0])):
            raise
        store.makedirs(folder, exist_ok=True)
        store.pipe_file(path, content)
    if store.size(path) != len(content):
        raise OSError(f"{name} arrived with another size")


def names_at(url: str) -> set[str]:
    """The files below a URL, by their paths from it."""
    with reached(url) as (store, root):
        try:
            found = store.find(root)
        except PermissionError:
            # Where nothing is listed, s3fs asks whether the URL is a file. Credentials that are
            # limited to what lies below it are refused that.
            with suppress(FileNotFoundError):
                if store.ls(root):
                    raise
            found = []
        return {name.removeprefix(root).lstrip("/") for name in found}


@contextmanager
def local_copy(location: str | os.PathLike[str]) -> Iterator[Path]:
    """A path as it is, or a temporary copy of the file at a URL."""
    if not is_remote(url := str(location)):
        yield local_path(url)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, url.rpartition("/")[2] or "file")
        with reached(url) as (store, name):
            store.get_file(name, str(path))
        yield path


def staging(url: str) -> Path:
    """Where this machine keeps a remote run's files until their upload is confirmed."""
    return scratch_folder("runs") / hashlib.sha256(url.rstrip("/").encode()).hexdigest()[:16]


class Mirror:
    """Keeps a URL the same as the folder `local`, from a thread that retries."""

    def __init__(self, url: str) -> None:
        self.url, self.local = url, staging(url)
        self._sent: dict[str, tuple[int, int]] = {}
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def names(self) -> set[str]:
        return names_at(self.url)

    def pull(self) -> None:
        """Check that the URL can be written, and fetch its run unless the local one is newer."""
        names = self.names()
        with reached(self.url) as (store, root):
            _put(store, joined(root, ".probe"), b"probe")
            store.rm_file(joined(root, ".probe"))
            if STATE not in names:
                return
            theirs, ours = self.local / ".remote-state", self.local / STATE
            store.get_file(joined(root, STATE), str(theirs))
            local, remote = _position(ours), _position(theirs)
            if local is not None and (remote is None or local >= remote):
                theirs.unlink()
                return
            for name in names - {STATE}:
                if not any(part.startswith(".") for part in Path(name).parts):
                    (self.local / name).parent.mkdir(parents=True, exist_ok=True)
                    with atomic(self.local / name) as partial:
                        store.get_file(joined(root, name), str(partial))
            theirs.replace(ours)
        self._sent = self._versions()

    def push(self) -> None:
        """Upload what has changed, in the background."""
        self._wanted.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="fnrobust-upload", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Wait for the last upload, and only then delete the local files."""
        if self._thread is None:
            return
        self._closing.set()
        self._wanted.set()
        self._thread.join()
        if self._error is not None:
            raise RunError(
                f"Could not upload to {self.url} ({self._error}). The run is whole in "
                f"{self.local}. Repeat the command with --resume to upload it."
            )
        shutil.rmtree(self.local)

    def _work(self) -> None:
        pause, deadline = 1.0, float("inf")
        while self._wanted.wait():
            last = self._closing.is_set()
            self._wanted.clear()
            try:
                self._upload()
            except InputError as error:
                if self._error is None:
                    log.warning("%s Training goes on, and the upload will be retried.", error)
                self._error = error
                deadline = min(deadline, time.monotonic() + PATIENCE) if last else deadline
                if time.monotonic() > deadline:
                    return
                time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
                self._wanted.set()
                continue
            self._error, pause = None, 1.0
            if last:
                return
            if self._closing.is_set():
                self._wanted.set()

    def _upload(self) -> None:
        # The state is opened first and sent last, so that it is never ahead of the checkpoints.
        with reached(self.url) as (store, root), (self.local / STATE).open("rb") as state:

            def send(name: str, content: bytes, version: tuple[int, int]) -> None:
                write_file(joined(self.url, name), content)
                self._sent[name] = version

            versions = self._versions()
            for name, version in versions.items():
                if name != STATE and self._sent.get(name) != version:
                    send(name, (self.local / name).read_bytes(), version)
            if self._sent.get(STATE) != (version := _version(os.fstat(state.fileno()))):
                send(STATE, state.read(), version)
            for name in self.names() - versions.keys():
                if RANKED.fullmatch(name):
                    store.rm_file(joined(root, name))

    def _versions(self) -> dict[str, tuple[int, int]]:
        files = (path for path in self.local.rglob("[!.]*") if path.is_file())
        return {path.relative_to(self.local).as_posix(): _version(path.stat()) for path in files}


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_size


def _position(path: Path) -> tuple[int, int] | None:
    """How far a state has come, or None if it is missing or damaged."""
    try:
        history = read_state(path).history
    except (InputError, OSError):
        return None
    return history.step, len(history.rows)
