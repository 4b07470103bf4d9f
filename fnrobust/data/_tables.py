"""Hugging Face data sets and Parquet files, through `datasets`, which maps them from disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._support.errors import InputError, require
from ._decode import decode
from ._reader import short_hash, stored
from ._source import Found, Source, labelled

HUB = "hf:"
"""What the name of a data set on the hub begins with: `hf:OWNER/NAME` or `hf:OWNER/NAME:CONFIG`."""

_LABELS = ("label", "labels", "fine_label", "cls", "class", "target")


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("dataset_info.json", "state.json")
    )


def saved_splits(folder: Path) -> Found:
    with _reading(str(folder)) as datasets:
        return _splits(str(folder), datasets.load_from_disk(str(folder)))


def from_hub(name: str) -> Found:
    repository, _, configuration = name.removeprefix(HUB).partition(":")
    with _reading(name) as datasets:
        return _splits(name, datasets.load_dataset(repository, configuration or None))


def parquet_splits(paths: list[Path]) -> Found:
    return {"all": partial(_open_parquet, paths)}


def _open_parquet(paths: list[Path]) -> Source:
    name = str(paths[0] if len(paths) == 1 else paths[0].parent)
    with _reading(name) as datasets:
        table = datasets.Dataset.from_parquet([str(path) for path in paths])
    return _source(name, table)


@contextmanager
def _reading(name: str) -> Iterator[Any]:
    datasets = require("datasets", "datasets")
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # Its readers and the hub's client have many kinds of their own.
        raise InputError(f"Cannot read {name}: {error.__cause__ or error}") from error


def _splits(name: str, loaded: Any) -> Found:
    tables = loaded if isinstance(loaded, dict) else {"all": loaded}
    # A test split whose labels are withheld, as ImageNet's are, has −1 for each.
    return {
        str(split): partial(_source, name, table)
        for split, table in tables.items()
        if len(table) and table.data[_columns(name, table)[1]][0].as_py() != -1
    }


def _columns(name: str, table: Any) -> tuple[str, str]:
    kinds = {column: type(feature).__name__ for column, feature in table.features.items()}
    images = [c for c in kinds if kinds[c] == "Image"] or [
        c for c in kinds if c.lower() in ("image", "img")
    ]
    labels = [c for wanted in _LABELS for c in kinds if c.lower() == wanted]
    labels = labels or [c for c in kinds if kinds[c] == "ClassLabel"]
    if not (images and labels):
        raise InputError(
            f"{name} needs the columns 'image' and 'label', but has: {', '.join(kinds)}."
        )
    return images[0], labels[0]


def _source(name: str, table: Any) -> Source:
    image, label = _columns(name, table)
    labels, classes = table.data[label].to_numpy(), getattr(table.features[label], "names", None)
    if table.data[label].null_count:
        raise InputError(f"{name} has {table.data[label].null_count} images with no label.")
    if labels.dtype.kind == "O":
        names, labels = np.unique(labels.astype(str), return_inverse=True)
        classes = names.tolist()

    def cell(i: int) -> dict[str, Any]:
        value = table.data.fast_slice(i, 1)[image][0].as_py()
        return value if isinstance(value, dict) else {"bytes": value}

    def content(i: int) -> bytes:
        return (found := cell(i)).get("bytes") or Path(found["path"]).read_bytes()

    return labelled(
        name,
        labels,
        classes,
        read=stored(lambda i: decode(content(i)), lambda i: short_hash(content(i))),
        locate=lambda i: cell(i).get("path") or f"row {i}",
    )
