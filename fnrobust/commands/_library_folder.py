"""An `hf:` model as the files that transformers itself stores."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .. import data, models
from ..data.transforms.preprocess import RESAMPLING
from ..files import writing
from ..models.normalize import network_of
from ..models.published.transformers import Network, save

FOLDER = "transformers"


def library_files(
    module: nn.Module, preprocess: data.Preprocess, classes: Sequence[str] | None
) -> dict[str, bytes]:
    """The content of each file by its name, with an image processor that does what the run did."""
    network = network_of(module)
    assert isinstance(network, Network)
    if side := network.resize:
        preprocess = data.Preprocess(size=(side, side), interpolation="bilinear", squash=True)
    processor = _processor(preprocess)
    if isinstance(module, models.Normalized):
        mean, std = (t.flatten().expand(3).tolist() for t in module.normalize.buffers())
        processor.update(do_normalize=True, image_mean=_rounded(mean), image_std=_rounded(std))
    with writing("a temporary file"), tempfile.TemporaryDirectory() as folder:
        save(network, Path(folder), classes, processor)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _processor(preprocess: data.Preprocess) -> dict[str, Any]:
    """BiT's processor is the library's plain one: it resizes, crops the centre and normalises."""
    assert preprocess.size is not None
    crop = dict(zip(("height", "width"), preprocess.size, strict=True))
    size = {name: int(side / preprocess.crop_fraction) for name, side in crop.items()}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": size if preprocess.squash else {"shortest_edge": max(size.values())},
        "crop_size": crop,
        "resample": int(RESAMPLING[preprocess.interpolation]),
        "do_normalize": False,
    }


def _rounded(values: list[float]) -> list[float]:
    return [float(f"{value:.7g}") for value in values]
