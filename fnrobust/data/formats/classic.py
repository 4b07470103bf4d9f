"""MNIST, Fashion-MNIST and CIFAR: by name, or in the files that their authors publish."""

import gzip
import os
import pickle
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...files import cache_folder
from ..source import Openers, Source
from .arrays import arrays
from .download import download

NAMES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
"""The data sets that can be downloaded, with their classes in torchvision."""

_DEBIAN = Path("/usr/share/datasets")
_FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_INSIDE = (
    *("", "raw", "MNIST/raw", "FashionMNIST/raw"),
    *("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary"),
)
"""Where the files lie within a folder, as torchvision and the authors' archives leave them."""

_CIFAR_FILES = {
    "train": ("data_batch_[1-5]*", "train.bin", "train"),
    "test": ("test_batch*", "test.bin", "test"),
}
_DAMAGED = (OSError, ValueError, EOFError, LookupError, TypeError, pickle.PickleError, zlib.error)


def known_name(text: str) -> str | None:
    """The key of `NAMES` that a text spells, in any letter case and with or without hyphens."""
    plain = re.sub("[-_]", "", text.lower())
    return next((name for name in NAMES if name.replace("-", "") == plain), None)


def folder_of(text: str) -> Path | None:
    """Where the data of this name lies, once it has been downloaded if need be."""
    name = known_name(text)
    root = Path(os.environ.get("FNROBUST_DATA") or cache_folder() / "data")
    if name is None:
        return root / text if (root / text).is_dir() else None
    for folder in (root / name, _DEBIAN / name):
        if folder.is_dir():
            return folder
    download(NAMES[name], root / name)
    return root / name


def with_names(text: str, found: Openers) -> Openers:
    """Fashion-MNIST's files do not name its classes."""

    def named(opener: Callable[[], Source]) -> Source:
        return replace(opener(), classes=_FASHION, named=True)

    if known_name(text) != "fashion-mnist":
        return found
    return {split: partial(named, opener) for split, opener in found.items()}


def splits_in(root: Path) -> Openers:
    """The splits of the one data set that a folder holds, if it holds one."""
    found: dict[Path, Openers] = {}
    for inner in _INSIDE:
        if splits := _idx_splits(root / inner) or _cifar_splits(root / inner):
            found[root / inner] = splits
    if len(found) > 1:
        raise InputError(
            f"{root} holds several data sets. Name one of: {', '.join(map(str, found))}."
        )
    return next(iter(found.values()), {})


def _idx_splits(folder: Path) -> Openers:
    """MNIST's format has a file of images and a file of labels for each split."""
    found: Openers = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images = sorted(folder.glob(f"{prefix}-images[-.]idx?-ubyte*"))
        labels = sorted(folder.glob(f"{prefix}-labels[-.]idx?-ubyte*"))
        if images and labels:
            found[split] = partial(_read, _idx, folder, [images[0], labels[0]])
    return found


def _cifar_splits(folder: Path) -> Openers:
    found: Openers = {}
    for split, patterns in _CIFAR_FILES.items():
        files = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
        if files:
            parse = _cifar_binary if min(files).suffix == ".bin" else _cifar_pickled
            found[split] = partial(_read, parse, folder, sorted(files))
    return found


def _read(parse: Callable[[list[Path]], tuple], folder: Path, files: list[Path]) -> Source:
    try:
        parts = parse(files)
    except _DAMAGED as error:
        raise InputError(
            f"Cannot read {', '.join(f.name for f in files)} in {folder}: {error}"
        ) from error
    return arrays(*parts, name=str(folder))


def _idx(files: list[Path]) -> tuple[np.ndarray, ...]:
    def array(path: Path) -> np.ndarray:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        # The fourth byte is the number of axes, and the length of each follows.
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()

    return tuple(map(array, files))


def _cifar_binary(files: list[Path]) -> tuple[np.ndarray, np.ndarray, list[str] | None]:
    """Each row has a label and then the pixels. CIFAR-100's fine label follows a coarse one."""
    is_cifar10 = "batch" in files[0].name
    label_bytes = 1 if is_cifar10 else 2
    parts = [np.fromfile(file, np.uint8).reshape(-1, label_bytes + 3072) for file in files]
    rows = np.concatenate(parts)
    names = files[0].with_name("batches.meta.txt" if is_cifar10 else "fine_label_names.txt")
    classes = names.read_text("utf-8").split() if names.exists() else None
    return _cifar_images(rows[:, label_bytes:]), rows[:, label_bytes - 1], classes


def _cifar_pickled(files: list[Path]) -> tuple[np.ndarray, np.ndarray, list[str] | None]:
    batches = [_plain_pickle(file) for file in files]
    pixels = np.concatenate([batch["data"] for batch in batches])
    labels = np.concatenate([batch.get("labels", batch.get("fine_labels")) for batch in batches])
    classes = None
    for path in (files[0].with_name("batches.meta"), files[0].with_name("meta")):
        if path.exists():
            meta = _plain_pickle(path)
            names = meta.get("label_names", meta.get("fine_label_names", ()))
            classes = [_text(name) for name in names] or None
            break
    return _cifar_images(pixels), labels, classes


def _cifar_images(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))


class _ArraysOnly(pickle.Unpickler):
    """CIFAR comes as pickles. These may build arrays, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        if module.partition(".")[0] == "numpy" and name in ("dtype", "ndarray"):
            return getattr(np, name)
        if module.endswith("core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"it is a pickle that would run code ({module}.{name})")


def _plain_pickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {_text(k): v for k, v in dict(_ArraysOnly(file, encoding="latin1").load()).items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
