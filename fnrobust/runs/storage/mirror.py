"""A run whose `out` is a URL. It is written to a local folder, and uploaded as it goes."""

import logging
import math
import os
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError, RunError
from ...files import atomic
from .folder import STATE
from .remote import joined, names_at, put_file, reached, staging, write_file
from .retention import RANKED
from .state_file import read_state

log = logging.getLogger("fnrobust")

PATIENCE = 300.0
"""Seconds for which the last upload is retried."""

_LONGEST_PAUSE = 30.0


class _Version(NamedTuple):
    """Changes whenever a local file is written."""

    modified: int
    size: int

    @staticmethod
    def of(status: os.stat_result) -> "_Version":
        return _Version(status.st_mtime_ns, status.st_size)


class Mirror:
    """Keeps a URL the same as the folder `local`, from a thread that retries."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.local = staging(url)
        self._uploaded: dict[str, _Version] = {}
        self._upload_wanted = threading.Event()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def pull(self) -> None:
        """Check that the URL can be written, and fetch its run unless the local one is newer."""
        names = names_at(self.url)
        with reached(self.url) as (store, root):
            put_file(store, joined(root, ".probe"), b"probe")
            store.rm_file(joined(root, ".probe"))
            if STATE not in names:
                return
            remote_state = self.local / ".remote-state"
            store.get_file(joined(root, STATE), str(remote_state))
            if _is_as_far(self.local / STATE, remote_state):
                remote_state.unlink()
                return
            for name in names - {STATE}:
                # This leaves out unfinished uploads, and names that lead out of the folder.
                if not any(part.startswith(".") for part in Path(name).parts):
                    (self.local / name).parent.mkdir(parents=True, exist_ok=True)
                    with atomic(self.local / name) as partial:
                        store.get_file(joined(root, name), str(partial))
            remote_state.replace(self.local / STATE)
        self._uploaded = self._local_versions()

    def push(self) -> None:
        """Upload what has changed, in the background."""
        self._upload_wanted.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="fnrobust-upload", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Wait for the last upload, and only then delete the local files."""
        if self._thread is None:
            return
        self._closing.set()
        self._upload_wanted.set()
        self._thread.join()
        if self._error is not None:
            raise RunError(
                f"Could not upload to {self.url} ({self._error}). The run is whole in "
                f"{self.local}. Repeat the command with --resume to upload it."
            )
        shutil.rmtree(self.local)

    def _work(self) -> None:
        pause, deadline = 1.0, math.inf
        while self._upload_wanted.wait():
            is_last = self._closing.is_set()
            self._upload_wanted.clear()
            try:
                self._upload()
            except InputError as error:
                if self._error is None:
                    log.warning("%s Training goes on, and the upload will be retried.", error)
                self._error = error
                if is_last:
                    deadline = min(deadline, time.monotonic() + PATIENCE)
                if time.monotonic() > deadline:
                    return
                pause = min(pause * 1.5, _LONGEST_PAUSE)
                time.sleep(pause)
                self._upload_wanted.set()
                continue
            self._error, pause = None, 1.0
            if is_last:
                return
            if self._closing.is_set():
                self._upload_wanted.set()

    def _upload(self) -> None:
        # The state is opened first and sent last, so that it is never ahead of the checkpoints.
        with reached(self.url) as (store, root), (self.local / STATE).open("rb") as state:
            versions = self._local_versions()
            for name, version in versions.items():
                if name != STATE and self._uploaded.get(name) != version:
                    self._send(name, (self.local / name).read_bytes(), version)
            state_version = _Version.of(os.fstat(state.fileno()))
            if self._uploaded.get(STATE) != state_version:
                self._send(STATE, state.read(), state_version)
            for name in names_at(self.url) - versions.keys():
                if RANKED.fullmatch(name):
                    store.rm_file(joined(root, name))

    def _send(self, name: str, content: bytes, version: _Version) -> None:
        write_file(joined(self.url, name), content)
        self._uploaded[name] = version

    def _local_versions(self) -> dict[str, _Version]:
        files = [path for path in self.local.rglob("[!.]*") if path.is_file()]
        return {path.relative_to(self.local).as_posix(): _Version.of(path.stat()) for path in files}


def _is_as_far(state: Path, other: Path) -> bool:
    """Whether a state can be read, and has come at least as far as another."""
    own, others = _progress(state), _progress(other)
    if own is None:
        return False
    return others is None or own >= others


def _progress(state: Path) -> tuple[int, int] | None:
    """The steps and the epochs that a state has done, or None if it is missing or damaged."""
    try:
        history = read_state(state).history
    except (InputError, OSError):
        return None
    return history.step, len(history.rows)
