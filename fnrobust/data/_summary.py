"""Facts about a source, taken from an even sample so that they are quick at any size."""

from contextlib import suppress
from typing import Any

import numpy as np

from ._decode import UnreadableImage, load
from .limit import evenly_spaced
from .source import Source, sample_of
from .transforms.preprocess import Preprocess, default_preprocess, sample_shapes, size_of

_SAMPLED_PIXELS = 2**24


def channel_stats(
    source: Source, preprocess: Preprocess | None = None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and standard deviation of each channel in [0, 1], to four decimals.

    They are taken after `preprocess`, over at most 4,096 images or 16 million pixels. A channel
    that never varies gets a deviation of 1.
    """
    preprocess = preprocess or default_preprocess(source)
    height, width = size_of(source, preprocess)
    source = sample_of(source)
    count = min(max(_SAMPLED_PIXELS // (height * width), 1), 4096)
    histogram = np.zeros((preprocess.channels, 256))
    for row in evenly_spaced(len(source), count).tolist():
        with suppress(UnreadableImage):
            histogram += np.reshape(preprocess(load(source, row)).histogram(), histogram.shape)
    if not histogram.any():
        load(source, 0)  # None could be read, and this says why.
    shares = histogram / histogram.sum(1, keepdims=True)
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).round(4)
    return tuple(mean.round(4).tolist()), tuple(np.where(std > 0, std, 1.0).tolist())


def describe(source: Source) -> dict[str, Any]:
    """Plain values: `name`, `split`, `images`, `classes`, `counts` (of each class), `channels`,
    and the `smallest` and `largest` height and width in a sample."""
    shapes = sorted(sample_shapes(source), key=lambda shape: shape[0] * shape[1])
    return {
        "name": source.name,
        "split": source.split,
        "images": len(source),
        "classes": list(source.classes),
        "counts": np.bincount(source.labels, minlength=len(source.classes)).tolist(),
        "channels": max(shape[2] for shape in shapes),
        "smallest": list(shapes[0][:2]),
        "largest": list(shapes[-1][:2]),
    }
