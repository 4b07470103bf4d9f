"""Reading and writing files at a location, which is a path or an fsspec URL."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import InputError, RunError
from ...files import scratch_folder, short_digest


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
        put_file(store, partial, content)
        store.mv(partial, path)


def put_file(store: Any, path: str, content: bytes) -> None:
    """Write a file into a file system from `reached`, and check that all of it arrived."""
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
    url = str(location)
    if not is_remote(url):
        yield local_path(url)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, url.rpartition("/")[2] or "file")
        with reached(url) as (store, name):
            store.get_file(name, str(path))
        yield path


def staging(url: str) -> Path:
    """Where this machine keeps a remote run's files until their upload is confirmed."""
    return scratch_folder("runs") / short_digest(url.rstrip("/").encode(), 16)
