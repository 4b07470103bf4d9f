"""Writing files so that a crash or a full disk leaves the old one whole."""

import errno
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from .errors import InputError, RunError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once it is safely on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace a file with UTF-8 text, atomically."""
    with _replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file, atomically."""
    with _replacing(path) as partial:
        partial.write_bytes(content)


def _replacing(path: Path) -> AbstractContextManager[Path]:
    return nullcontext(path) if _is_device(path) else atomic(path)


def json_text(document: object) -> str:
    """The text of a JSON file that people may read."""
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def as_stored(value: Any) -> Any:
    """A value as it comes back from a JSON file: tuples are lists, and other objects are text."""
    return json.loads(json.dumps(value, default=str))


def short_digest(content: bytes, length: int = 24) -> str:
    """The start of a SHA-256, as a name for something in a cache."""
    return hashlib.sha256(content).hexdigest()[:length]


def cache_folder() -> Path:
    """Where downloads and unfinished work are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fnrobust"


def scratch_folder(name: str) -> Path:
    """A folder in the cache, or among the temporary files if the cache cannot be written."""
    try:
        folder = cache_folder() / name
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _private_temporary_folder() / name
        folder.mkdir(exist_ok=True)
    return folder


def _private_temporary_folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"fnrobust-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != user:
        raise InputError(
            f"Cannot write to {cache_folder()}, and {folder} is another user's. Set XDG_CACHE_HOME "
            "to a folder of your own."
        )
    return folder


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failure to write in the block, such as a full disk, into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from error


def check_writable(path: Path) -> None:
    """Refuse, before long work, a file that could not be written at its end."""
    try:
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "It is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _is_device(path):
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _is_device(path: Path) -> bool:
    """Such as /dev/stdout, which must be written to, and not replaced."""
    return path.is_char_device() or path.is_fifo() or path.parent == Path("/dev")
