"""The files of `hf:OWNER/NAME[@REVISION]` on the Hugging Face Hub, or of `hf:FOLDER`.

The Hub's client takes a lock on each file, times out, and deletes what it could not finish.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ...errors import InputError, reading
from ...plugins import is_factory
from ...tree.types import Weights
from ..weights.files import read_foreign

HUB = "hf:"
CONFIG = "config.json"

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"


def is_hub(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(HUB) and not is_factory(name)


def folder_of(name: str) -> Path | None:
    """The folder that a name means, whether it is there or not, or None for one on the Hub."""
    text = name[len(HUB) :]
    path = Path(text).expanduser()
    is_local = text and (path.is_dir() or path.is_absolute() or text.startswith("."))
    return path.resolve() if is_local else None


def pinned(name: str, file: str = CONFIG) -> str:
    """The name as it is stored: with the commit at which `file` is now, or an absolute path."""
    path, folder = file_of(name, file), folder_of(name)
    place = folder or f"{name[len(HUB) :].partition('@')[0]}@{path.parent.name}"
    if is_factory(f"{HUB}{place}"):
        raise InputError(f"{place} is named like a Python file. Rename it.")
    return f"{HUB}{place}"


def short(name: str) -> str:
    """The last part of a name, without its revision."""
    return Path(name[len(HUB) :]).name.partition("@")[0]


def file_of(name: str, file: str) -> Path:
    """One of a model's files. It is downloaded into the Hub's own cache if it is not there."""
    if (folder := folder_of(name)) is None:
        return _downloaded(name, file)
    if not (folder / file).is_file():
        raise InputError(
            f"{folder} has no {file}." if folder.is_dir() else f"There is no folder at {folder}."
        )
    return folder / file


@cache  # So that one process sees one revision, and asks for it once.
def _downloaded(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, _, revision = name[len(HUB) :].partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except Exception as error:  # Its errors, and those of its HTTP client, share no other base.
        raise _not_fetched(f"{file} of {name}", error) from error


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Name a failed download from the Hub, in a block that does other work too."""
    try:
        yield
    except Exception as error:
        from_client = type(error).__module__.startswith(("http", "requests", "huggingface_hub"))
        if from_client or isinstance(error, OSError):
            raise _not_fetched(what, error) from error
        raise


def _not_fetched(what: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot fetch {what} from the Hugging Face Hub ({type(error).__name__}). "
        "Check the name and the connection. A private or gated model needs `hf auth login`."
    )


def first_of(name: str, *files: str) -> Path:
    """The first of these files that a model has, or else the error for the first."""
    errors = []
    for file in files:
        try:
            return file_of(name, file)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def table_in(path: Path) -> dict[str, Any]:
    with reading(path, "a JSON object"):
        return {**json.loads(path.read_text("utf-8-sig"))}


def tensors_of(name: str) -> Weights:
    """A model's published tensors, in float32, under the names that they have in its files."""
    paths = [first_of(name, *(file + end for file in _WEIGHTS for end in ("", _INDEX)))]
    if paths[0].name.endswith(_INDEX):
        with reading(paths[0], "an index of shards"):
            shards = {Path(each).name for each in table_in(paths[0])["weight_map"].values()}
        paths = [file_of(name, shard) for shard in sorted(shards)]
    tensors = (each for path in paths for each in read_foreign(path).items())
    return {key: t.float() if t.is_floating_point() else t for key, t in tensors}
