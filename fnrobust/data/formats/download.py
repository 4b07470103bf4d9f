"""Downloading a data set of torchvision: one copy, whole or not at all."""

import http.client
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...errors import InputError

TIMEOUT = 30.0
"""Seconds for which a server may be silent."""


def download(dataset: str, folder: Path) -> None:
    """Fill `folder` from a class of `torchvision.datasets`. Other processes wait for the first."""
    lock = folder.with_name(f".{folder.name}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            try:
                if not folder.is_dir():
                    _fetch(dataset, folder)
            finally:
                with suppress(OSError):
                    lock.unlink()
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
        raise InputError(
            f"Could not download {folder.name} ({cause}). Put its files in {folder}, or give "
            "--data the folder that has them."
        ) from error


def _fetch(dataset: str, folder: Path) -> None:
    import torchvision

    prefix = f".{folder.name}."
    for abandoned in folder.parent.glob(f"{prefix}*/"):  # By a process that was killed.
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch, _timeout():
        files = Path(scratch, folder.name)  # Only its owner could read the scratch folder itself.
        getattr(torchvision.datasets, dataset)(files, download=True)
        files.rename(folder)


@contextmanager
def _timeout() -> Iterator[None]:
    """torchvision opens its connections with the default timeout, which is none."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(before or TIMEOUT)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)
