"""Exporting an `hf:` model as the files that transformers itself stores."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .. import data, models
from ..data.transforms.preprocess import RESAMPLING
from ..files import writing
from ..models.normalize import network_of
from ..models.origins import Network, save_pretrained


def transformers_files(
    module: nn.Module, preprocess: data.Preprocess, classes: Sequence[str] | None
) -> dict[str, bytes]:
    """The content of each file by its name, with an image processor that does what the run did.

    There are none for a model from any other library.
    """
    network = network_of(module)
    if not isinstance(network, Network):
        return {}
    if network.resize:
        size = (network.resize, network.resize)
        preprocess = data.Preprocess(size=size, interpolation="bilinear", squash=True)
    processor = _processor(preprocess)
    if isinstance(module, models.Normalized):
        mean, std = module.statistics
        processor.update(do_normalize=True, image_mean=_for_rgb(mean), image_std=_for_rgb(std))
    with writing("a temporary file"), tempfile.TemporaryDirectory() as folder:
        save_pretrained(network, Path(folder), classes, processor)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _processor(preprocess: data.Preprocess) -> dict[str, Any]:
    """BiT's processor is the library's plain one: it resizes, crops the centre and normalises."""
    assert preprocess.size is not None
    height, width = preprocess.size
    crop = {"height": height, "width": width}
    resized = {name: int(side / preprocess.crop_fraction) for name, side in crop.items()}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": resized if preprocess.squash else {"shortest_edge": max(resized.values())},
        "crop_size": crop,
        "resample": int(RESAMPLING[preprocess.interpolation]),
        "do_normalize": False,
    }


def _for_rgb(values: tuple[float, ...]) -> list[float]:
    """A value for each of three channels, without the digits that float32 added."""
    rounded = [float(f"{value:.7g}") for value in values]
    return rounded * 3 if len(rounded) == 1 else rounded
