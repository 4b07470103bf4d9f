"""Hugging Face data sets and Parquet files, through `datasets`, which maps them from disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, require
from ...words import counted
from .._decode import decode
from .._reader import encoded_reader, short_hash
from ..labels import NoLabels
from ..options import ReadOptions, read_flag
from ..source import Openers, Source, labelled
from .columns import image_column, label_column, undecided

HUB = "hf:"
"""What the name of a data set on the hub begins with: `hf:OWNER/NAME` or `hf:OWNER/NAME:CONFIG`."""

_LABELS = ("label", "labels", "finelabel", "cls", "class", "target", "truelabel")


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("dataset_info.json", "state.json")
    )


def saved_splits(folder: Path, options: ReadOptions) -> Openers:
    with _reading(str(folder)) as datasets:
        return _splits(str(folder), datasets.load_from_disk(str(folder)), options)


def from_hub(name: str, options: ReadOptions) -> Openers:
    repository, _, configuration = name.removeprefix(HUB).partition(":")
    with _reading(name) as datasets:
        return _splits(name, datasets.load_dataset(repository, configuration or None), options)


def parquet_splits(paths: list[Path], options: ReadOptions) -> Openers:
    return {"all": partial(_open_parquet, paths, options)}


def _open_parquet(paths: list[Path], options: ReadOptions) -> Source:
    name = str(paths[0] if len(paths) == 1 else paths[0].parent)
    with _reading(name) as datasets:
        table = datasets.Dataset.from_parquet([str(path) for path in paths])
    return _source(name, table, options)


@contextmanager
def _reading(name: str) -> Iterator[Any]:
    datasets = require("datasets", "datasets")
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # Its readers and the hub's client have many kinds of their own.
        raise InputError(f"Cannot read {name}: {error.__cause__ or error}") from error


def _splits(name: str, loaded: Any, options: ReadOptions) -> Openers:
    tables = loaded if isinstance(loaded, dict) else {"all": loaded}
    return {
        str(split): partial(_source, name, table, options)
        for split, table in tables.items()
        if len(table)
    }


def _columns(name: str, table: Any, options: ReadOptions) -> tuple[str, str]:
    names = list(table.features)
    kinds = [type(feature).__name__ for feature in table.features.values()]
    images = [i for i, kind in enumerate(kinds) if kind == "Image"]
    images = images or [i for i, each in enumerate(names) if each.lower() in ("image", "img")]
    image = image_column(name, names, images, options)
    classes = [i for i, kind in enumerate(kinds) if kind == "ClassLabel"]
    label = label_column(name, names, _LABELS, options, spare=classes)
    if label is None and len(classes) > 1 and not options.guess:
        raise undecided("label", name, [names[i] for i in classes])
    if label is None and classes:
        label = classes[0]
    if image is None or label is None:
        kind = InputError if image is None else NoLabels
        raise kind(
            f"{name} needs the columns 'image' and 'label', but has: {', '.join(names)}. Name "
            f"others as in {read_flag('image' if image is None else 'label', names[-1])}."
        )
    return names[image], names[label]


def _source(name: str, table: Any, options: ReadOptions) -> Source:
    image, label = _columns(name, table, options)
    labels = table.data[label].to_numpy()
    classes = getattr(table.features[label], "names", None)
    if missing := table.data[label].null_count:
        kind = NoLabels if missing == len(table) else InputError
        raise kind(f"{name} has {counted(missing, 'image')} with no label.")
    if labels.dtype.kind == "O":
        names, labels = np.unique(labels.astype(str), return_inverse=True)
        classes = names.tolist()
    if classes is not None:
        options = options.counting_from_zero()

    def cell(i: int) -> dict[str, Any]:
        value = table.data.fast_slice(i, 1)[image][0].as_py()
        return value if isinstance(value, dict) else {"bytes": value}

    def content(i: int) -> bytes:
        found = cell(i)
        return found.get("bytes") or Path(found["path"]).read_bytes()

    return labelled(
        name,
        labels,
        classes,
        options,
        read=encoded_reader(
            lambda i: decode(content(i), options), lambda i: short_hash(content(i)), options
        ),
        locate=lambda i: cell(i).get("path") or f"row {i}",
    )
