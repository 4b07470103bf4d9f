"""Validation images that are taken out of the training data. They are the same in every run."""

from dataclasses import replace

import numpy as np
import torch

from .. import random
from ..errors import InputError
from ..words import counted
from .formats.streams import hold_out_of_stream
from .loading.order import shuffled
from .source import Source, reader_of, view_of


def split_off(source: Source, count: int | None, *, stratified: bool) -> tuple[Source, Source]:
    """The rest and the held-out part. By default that is a tenth, up to 1,000 or 5 a class."""
    if count is None:
        most = max(1000, 5 * len(source.classes))
        count = max(min(len(source) // 10, most), 1)
    if count >= len(source):
        raise InputError(
            f"Cannot hold out {count:,} of the {counted(len(source), 'image')} of {source.name} "
            "for validation. Lower val_size."
        )
    if stratified:
        rows = stratified_rows(source.labels, count)
    else:
        rows = shuffled(random.key(0), torch.arange(count), len(source)).numpy()
    if reader_of(source).stream is not None:
        rest, held = hold_out_of_stream(source, rows)
    else:
        # Kept example i lies beyond as many held-out ones as have at most i kept before them.
        kept_before = np.sort(rows) - np.arange(count)
        held = source.select(rows)
        rest = view_of(
            source,
            lambda i: i + np.searchsorted(kept_before, i, side="right"),
            np.delete(source.labels, rows),
        )
    return replace(rest, split="train"), replace(held, split="held-out")


def stratified_rows(labels: np.ndarray, count: int) -> np.ndarray:
    """Rows in which each class has its share, as has any first part of them.

    The k-th image of a class of n, in a random order, takes its turn at (k + ½)/n. That is
    Sainte-Laguë's method of apportionment. The last image of a class comes after all others.
    """
    order = random.permutation(random.key(0), len(labels)).numpy()
    shuffled_labels = labels[order]
    sizes = np.bincount(labels)
    rank = np.empty(len(labels), np.int64)
    starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    rank[np.argsort(shuffled_labels, kind="stable")] = np.arange(len(labels)) - starts
    class_size = sizes[shuffled_labels]
    turn = (rank + 0.5) / class_size
    turn[rank == class_size - 1] += 1
    return order[np.argsort(turn, kind="stable")[:count]]
