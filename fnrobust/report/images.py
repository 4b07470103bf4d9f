"""The images of a report: all of them for `x_adv` and .npz files, and a few for the page."""

import base64
import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..files import atomic
from ..rows import as_floats
from .results import Examples

SHOWN_PICTURES = 8
"""How many adversarial examples the page shows."""

_NPZ_FORMAT_VERSION = 1
_COPIED_BYTES = 2**28
_ROWS_AT_ONCE = 64


def float_copy(images: Tensor) -> Tensor:
    """Images as the attacks saw them, in a float32 tensor of their own on the CPU."""
    return as_floats(images.detach()).to("cpu", torch.float32, copy=True)


class AttackedImages(NamedTuple):
    """The adversarial image of each example, or else the clean one.

    Attributes:
        clean: A tensor, or images that are read on demand.
        adversarial: The images that replace some of those, by example number.
        is_unchanged: Tells whether `clean` is still what was evaluated. A private copy needs none.
    """

    clean: Any
    adversarial: Mapping[int, Tensor]
    is_unchanged: Callable[[], bool] | None = None

    def parts(self) -> Iterator[Tensor]:
        """All the rows in float32, a few at a time."""
        if self.is_unchanged is not None and not self.is_unchanged():
            raise InputError(
                "The images have changed since they were evaluated, and were too large for the "
                "report to copy. Take x_adv, or save it, before you change them."
            )
        for start in range(0, self.clean.shape[0], _ROWS_AT_ONCE):
            rows = float_copy(self.clean[start : start + _ROWS_AT_ONCE])
            for i in range(len(rows)):
                if start + i in self.adversarial:
                    rows[i] = self.adversarial[start + i]
            yield rows

    def whole(self) -> Tensor:
        x = torch.empty(tuple(self.clean.shape), dtype=torch.float32)
        for part, rows in zip(x.split(_ROWS_AT_ONCE), self.parts(), strict=True):
            part.copy_(rows)
        return x

    def write_npz(self, path: Path, arrays: Mapping[str, Any]) -> None:
        """Write what `numpy.savez(images=…, **arrays)` would, but a few images at a time."""
        header = {"descr": "<f4", "fortran_order": False, "shape": tuple(self.clean.shape)}
        with atomic(path) as partial:
            with partial.open("wb") as file:
                np.savez(file, format_version=_NPZ_FORMAT_VERSION, **arrays)
            with (
                zipfile.ZipFile(partial, "a") as archive,
                archive.open("images.npy", "w", force_zip64=True) as entry,
            ):
                np.lib.format.write_array_header_1_0(entry, header)
                for rows in self.parts():
                    entry.write(rows.numpy().astype("<f4", copy=False).tobytes())


def attacked_images(
    x: Any, adversarial: Mapping[int, Tensor], is_unchanged: Callable[[], bool]
) -> AttackedImages:
    """Copy a small tensor `x`, which its owner may change. Anything else is checked when used."""
    if isinstance(x, Tensor) and x.nbytes <= _COPIED_BYTES:
        return AttackedImages(x.detach().to("cpu", copy=True), adversarial)
    return AttackedImages(x, adversarial, is_unchanged)


class Picture(NamedTuple):
    """One adversarial example on the page. The three images are PNG files in data URLs."""

    number: int
    label: str
    prediction: str
    clean: str
    adversarial: str
    difference: str


def pictures_of(
    examples: Examples, classes: Sequence[str], x: Any, adversarial: Mapping[int, Tensor]
) -> list[Picture]:
    """The first adversarial examples, if the inputs `x` are grey or colour images."""
    if len(x.shape) != 4 or x.shape[1] not in (1, 3):
        return []
    pictures = []
    for number in sorted(adversarial)[:SHOWN_PICTURES]:
        clean = float_copy(x[number : number + 1])[0]
        difference = adversarial[number] - clean
        stretched = 0.5 + difference / (2 * difference.abs().max().clamp(min=1e-12))
        label = examples.labels[number]
        prediction = examples.predictions[number] if isinstance(label, int) else "broken"
        picture = Picture(
            number=examples.rows[number] if examples.rows else number,
            label=_class_name(label, classes),
            prediction=_class_name(prediction, classes),
            clean=_png_url(clean),
            adversarial=_png_url(adversarial[number]),
            difference=_png_url(stretched),
        )
        pictures.append(picture)
    return pictures


def _class_name(label: object, classes: Sequence[str]) -> str:
    if not isinstance(label, int):
        return str(label)
    return classes[label] if label >= 0 else "no class"


def as_pillow_image(image: Tensor) -> Image.Image:
    """A grey or colour image of floats (C×H×W), rounded to 8 bits."""
    pixels = (image.clamp(0, 1) * 255).round().to(torch.uint8)
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def _png_url(image: Tensor) -> str:
    file = io.BytesIO()
    as_pillow_image(image).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
