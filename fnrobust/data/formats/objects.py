"""Data that is given as a Python object: arrays, a Dataset, a DataLoader or any iterable."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data as torch_data

from ...errors import InputError
from .._decode import PEAK, check_depth
from .._reader import Pixels, Reader, identity, is_float
from ..loading.workers import in_chunks
from ..options import ReadOptions
from ..source import Source, labelled, with_warnings
from .arrays import arrays
from .examples import Example, Generators, one_example, pair_in
from .streams import Batches, spooled, streamed

_PROBES = 16


def open_object(
    given: Any, options: ReadOptions, most: int | None = None, *, stream: bool = False
) -> Source:
    """A source over anything that holds labelled images.

    Args:
        most: An iterable with no random access is read no further than this many examples,
            unless they are sorted by class.
        stream: If such an iterable can be read again, leave it to be read in each epoch.
    """
    if isinstance(given, Source):
        return given
    if isinstance(given, torch_data.DataLoader):
        dataset = _dataset_behind(given)
        if dataset is not None:
            return _open_dataset(dataset, options, forks=given.num_workers > 0)
    elif isinstance(given, Mapping):
        images, labels = pair_in(given, "The dictionary", options)
        return arrays(images, labels, given.get("classes"), name="the arrays", read=options)
    elif _is_pair(given):
        return arrays(given[0], given[1], name="the arrays", read=options)
    elif isinstance(given, (torch.Tensor, np.ndarray)):
        raise InputError("The images have no labels. Give the pair (images, labels).")
    elif _is_dataset(given):
        return _open_dataset(given, options, forks=False)
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InputError(
            "The data must be a name, a path, a pair of tensors or arrays, a Dataset, or an "
            f"iterable of batches such as a DataLoader, but is a {type(given).__name__}."
        )
    batches = Batches(given, f"the {type(given).__name__}", options)
    classes = _classes(getattr(given, "dataset", given))
    if isinstance(given, Sequence):
        return spooled(batches, classes, None)
    if stream and not isinstance(given, Iterator):
        return streamed(batches, classes, most)
    return spooled(batches, classes, most)


def batch_size_of(given: Any) -> int | None:
    """A DataLoader's own batch size."""
    if isinstance(given, Mapping):
        return batch_size_of(given.get("train"))
    if not isinstance(given, torch_data.DataLoader):
        return None
    return given.batch_size or getattr(given.batch_sampler, "batch_size", None)


def _is_pair(given: Any) -> bool:
    """Whether this is (images, labels), and not two batches or two examples."""

    def is_images(value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return len(value) > 0 and is_images(value[0])
        return isinstance(value, (Image.Image, Mapping)) or getattr(value, "ndim", 0) >= 2

    if not isinstance(given, (tuple, list)) or len(given) != 2:
        return False
    x, y = given
    if isinstance(x, (torch.Tensor, np.ndarray)):
        return True
    one_hot = getattr(y, "ndim", 0) == 2
    return isinstance(x, (tuple, list)) and is_images(x) and (one_hot or not is_images(y))


def _is_dataset(given: Any) -> bool:
    """Whether it has examples by position. A plain list may hold batches, so is not asked."""
    by_position = hasattr(given, "__getitem__") and hasattr(given, "__len__")
    if (
        isinstance(given, torch_data.Dataset)
        and not isinstance(given, Iterable)
        and not by_position
    ):
        raise InputError(f"The Dataset {type(given).__name__} needs a __len__.")
    return by_position and not isinstance(given, (list, tuple, bytes, torch_data.IterableDataset))


def _dataset_behind(loader: torch_data.DataLoader) -> Any:
    """The loader's examples, if it does no more than put each into a batch once. Else None."""
    dataset, sampler = loader.dataset, loader.sampler
    plain = (
        type(loader) is torch_data.DataLoader
        and not isinstance(dataset, torch_data.IterableDataset)
        and loader.batch_size is not None
        and loader.collate_fn is torch_data.default_collate
        and loader.worker_init_fn is None
    )
    if not plain:
        return None
    if type(sampler) is torch_data.SubsetRandomSampler:
        return torch_data.Subset(dataset, sampler.indices)
    if isinstance(sampler, (list, range)):
        return torch_data.Subset(dataset, sampler)
    if type(sampler) is torch_data.RandomSampler and sampler.replacement:
        return None
    if type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return dataset if len(sampler) == len(dataset) else None  # type: ignore[arg-type]
    return dataset if type(sampler) is torch_data.DistributedSampler else None


def _open_dataset(dataset: Any, options: ReadOptions, *, forks: bool) -> Source:
    """Each example is read with the global generators seeded, so its transforms can be repeated."""
    if type(dataset) is torch_data.TensorDataset and len(dataset.tensors) >= 2:
        return arrays(
            dataset.tensors[0], dataset.tensors[1], name="the TensorDataset", read=options
        )
    name = f"the {type(_innermost(dataset)).__name__}"
    labels = _stored_labels(dataset)
    if len(dataset) == 0:
        raise InputError(f"{name} is empty: it holds no images.")

    def example(row: int, seed: int | None = None) -> Example:
        with Generators(row if seed is None else seed).in_use(again=False):
            return one_example(dataset[row], name, options)

    def labels_and_identities(rows: np.ndarray) -> list[tuple[Any, int]]:
        return [(label, identity(image)) for image, label in map(example, rows.tolist())]

    def pixels(row: int, seed: int | None) -> Pixels:
        image, label = example(row, seed)
        if label != labels[row]:
            raise InputError(
                f"its label is {label!r} now, but was {labels[row]!r}. A Dataset whose labels are "
                "drawn at random must be given as an iterable of batches"
            )
        return image

    first, _ = example(0)
    probes = np.arange(min(len(dataset), _PROBES))
    reader = Reader(
        pixels,
        floats=is_float(first),
        prepared=not isinstance(first, Image.Image),
        seeded=True,
        forks=forks or labels is not None,
        repeatable=labels_and_identities(probes) == labels_and_identities(probes),
    )
    known = np.zeros(len(dataset), np.uint64)
    if labels is None:
        labels, found = zip(
            *in_chunks(labels_and_identities, np.arange(len(dataset)), reader), strict=True
        )
        known[:] = np.array(found, np.uint64)
    reader = replace(reader, identities=partial(_cached_identities, reader, known))
    locate = "example {}".format
    source = labelled(name, labels, _classes(dataset), options, read=reader, locate=locate)
    if isinstance(first, Image.Image) and PEAK in first.info:
        check_depth(source)
    if reader.repeatable:
        return source
    return with_warnings(
        source,
        f"The images of {name} depend on a generator of its own, so they "
        "cannot be repeated, and a resumed run will not see the same ones.",
    )


def _cached_identities(reader: Reader, known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The identities of some rows. Each image is read for that only once."""

    def identify(part: np.ndarray) -> list[int]:
        found = [0] * len(part)
        for i, row in enumerate(part.tolist()):
            with suppress(OSError):  # A damaged image is reported when it is used.
                found[i] = identity(reader.pixels(row, None))
        return found

    missing = rows[known[rows] == 0]
    known[missing] = np.array(in_chunks(identify, missing, reader), np.uint64)
    return known[rows]


def _innermost(dataset: Any) -> Any:
    return _innermost(dataset.dataset) if type(dataset) is torch_data.Subset else dataset


def _classes(dataset: Any) -> Sequence[str] | None:
    """The names that torchvision's data sets, and many others, give their classes."""
    dataset = _innermost(dataset)
    names = getattr(dataset, "classes", None)
    if getattr(dataset, "target_transform", None) is not None:
        return None
    plain = isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
    return names if plain and names and len(set(names)) == len(names) else None


def _stored_labels(dataset: Any) -> Any:
    """The labels of torchvision's own data sets, which saves reading all of their images."""
    if type(dataset) is torch_data.Subset:
        inner = _stored_labels(dataset.dataset)
        return None if inner is None else [inner[int(i)] for i in dataset.indices]
    if not type(dataset).__module__.startswith("torchvision.datasets."):
        return None
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if hasattr(dataset, "imgs") and hasattr(dataset, "samples"):  # People edit an ImageFolder's.
        return [label for _, label in dataset.samples]
    targets = np.asarray(getattr(dataset, "targets", ()))
    return targets.tolist() if targets.shape == (len(dataset),) else None
