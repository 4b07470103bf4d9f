"""Fetching weights into torch's cache. Its own download never times out, and takes no lock."""

import hashlib
import http.client
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

import torch
from filelock import FileLock

from ...errors import InputError
from ...files import atomic

TIMEOUT = 30.0
"""Seconds for which a server may be silent."""


def fetch(url: str, *, check_hash: bool) -> None:
    """Put a file where `torch.hub` looks for it. Of several processes, only one downloads it.

    Args:
        check_hash: The file's name ends with the first digits of its SHA-256.
    """
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urllib.parse.urlparse(url).path).name)
    if path.is_file():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent.with_name(".fnrobust.lock")):
            if not path.is_file():
                _download(url, path, check_hash)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot fetch {url} ({error}). Check the connection, or put that file at {path}."
        ) from error


def _download(url: str, path: Path, check_hash: bool) -> None:
    with (
        atomic(path) as partial,
        urllib.request.urlopen(url, timeout=TIMEOUT) as response,
        partial.open("w+b") as file,
    ):
        shutil.copyfileobj(response, file)
        if file.tell() != int(response.headers.get("Content-Length", file.tell())):
            raise OSError("the connection was closed early")
        digits = torch.hub.HASH_REGEX.search(path.name) if check_hash else None
        file.seek(0)
        if digits and not hashlib.file_digest(file, "sha256").hexdigest().startswith(digits[1]):
            raise OSError("its SHA-256 is not the one in its name")
