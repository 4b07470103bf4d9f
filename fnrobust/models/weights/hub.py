"""The files of a model on the Hugging Face Hub, or in a folder that is laid out like one there.

The Hub's client takes a lock on each file, times out, and deletes what it could not finish.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ...errors import InputError, reading
from ...plugins import is_factory
from ...tree.types import Weights
from ._state_dicts import read_state_dict
from .files import is_safetensors, read_safetensors

PREFIX = "hf:"
CONFIG = "config.json"

_INDEX = ".index.json"
_WEIGHTS = (
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)


@dataclass(frozen=True)
class Repository:
    """Where a model's files are. `str` gives its name, with `hf:` in front.

    Attributes:
        place: `OWNER/NAME`, `OWNER/NAME@REVISION` or a folder.
    """

    place: str

    @classmethod
    def parse(cls, name: str) -> "Repository | None":
        """The repository that a name means, or None unless the name begins with `hf:`."""
        if name.lower().startswith(PREFIX) and not is_factory(name):
            return cls(name[len(PREFIX) :])
        return None

    def __str__(self) -> str:
        return PREFIX + self.place

    @property
    def short_name(self) -> str:
        """The last part of the name, without its revision."""
        return Path(self.place).name.partition("@")[0]

    @property
    def folder(self) -> Path | None:
        """The folder that is meant, whether it is there or not. None for a model on the Hub."""
        path = Path(self.place).expanduser()
        if self.place and (path.is_dir() or path.is_absolute() or self.place.startswith(".")):
            return path.resolve()
        return None

    def pinned(self, file: str = CONFIG) -> "Repository":
        """The same files for good: by the commit at which `file` is now, or by an absolute path."""
        path = self.file(file)
        if self.folder is not None:
            pinned = Repository(str(self.folder))
        else:
            commit = path.parent.name  # The Hub's cache has a folder for each commit.
            pinned = Repository(f"{self.place.partition('@')[0]}@{commit}")
        if is_factory(str(pinned)):
            raise InputError(f"{pinned.place} is named like a Python file. Rename it.")
        return pinned

    def file(self, name: str) -> Path:
        """One of the model's files. It is downloaded into the Hub's cache if it is not there."""
        folder = self.folder
        if folder is None:
            return _download(self, name)
        if not folder.is_dir():
            raise InputError(f"There is no folder at {folder}.")
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}.")
        return folder / name

    def first_file(self, *names: str) -> Path:
        """The first of these files that the model has, or else the error for the first."""
        errors = []
        for name in names:
            try:
                return self.file(name)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        return _read_json(self.file(CONFIG))

    def tensors(self) -> Weights:
        """The published tensors, in float32, under the names that they have in the files."""
        paths = [self.first_file(*_WEIGHTS)]
        if paths[0].name.endswith(_INDEX):
            with reading(paths[0], "an index of shards"):
                shards = {Path(each).name for each in _read_json(paths[0])["weight_map"].values()}
            paths = [self.file(shard) for shard in sorted(shards)]
        tensors = {}
        for path in paths:
            for name, tensor in _read_tensors(path).items():
                tensors[name] = tensor.float() if tensor.is_floating_point() else tensor
        return tensors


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


@cache  # So that one process sees one revision, and asks for it once.
def _download(repository: Repository, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    name, _, revision = repository.place.partition("@")
    try:
        return Path(hf_hub_download(name, file, revision=revision or None))
    except Exception as error:  # Its errors, and those of its HTTP client, share no other base.
        raise _not_fetched(f"{file} of {repository}", error) from error


def _not_fetched(what: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot fetch {what} from the Hugging Face Hub ({type(error).__name__}). "
        "Check the name and the connection. A private or gated model needs `hf auth login`."
    )


def _read_json(path: Path) -> dict[str, Any]:
    with reading(path, "a JSON object"):
        return {**json.loads(path.read_text("utf-8-sig"))}


def _read_tensors(path: Path) -> Weights:
    """Unlike `read_weights`, this never follows a file's references to other files."""
    tensors = read_safetensors(path)[0] if is_safetensors(path) else read_state_dict(path, None)
    if not tensors:
        raise InputError(f"{path} holds no dictionary of weights.")
    return tensors
