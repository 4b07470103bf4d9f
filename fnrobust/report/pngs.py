"""A folder of adversarial images, as PNG files that are named by their examples' numbers."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, PngImagePlugin
from torch import Tensor

from ..errors import InputError
from ..files import check_writable, write_bytes
from .images import as_pillow_image

_KEY, _MARK = "Software", "fnrobust"


def check_pngs(bits: int | None, shape: Sequence[int]) -> None:
    """Refuse adversarial images (N×…) that PNG files could not hold as they are."""
    if bits is None:
        raise InputError(
            "PNG files hold 8 bits, and rounding undoes many adversarial images. Give --bits 8, or "
            "keep the floats in a file that ends in .npz."
        )
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise InputError("PNG files hold grey or colour images. Give a file that ends in .npz.")


def check_png_folder(folder: Path) -> None:
    """Refuse a folder that cannot be written, or whose own pictures would pass for adversarial."""
    check_writable(folder / "00000.png")
    for file in _pngs_in(folder):
        if not _is_from_a_report(file):
            raise InputError(
                f"{folder} holds other pictures, such as {file.name}. Give the adversarial images "
                "a folder of their own."
            )


def write_pngs(folder: Path, images: Iterable[tuple[int, Tensor]]) -> None:
    """Write numbered 8-bit images, in place of those that an earlier report left there."""
    check_png_folder(folder)
    stale = set(_pngs_in(folder))
    text = PngImagePlugin.PngInfo()
    text.add_text(_KEY, _MARK)
    for number, image in images:
        path, content = folder / f"{number:05d}.png", io.BytesIO()
        as_pillow_image(image).save(content, "PNG", pnginfo=text)
        write_bytes(path, content.getvalue())
        stale.discard(path)
    for path in stale:
        path.unlink()


def _pngs_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".png")


def _is_from_a_report(file: Path) -> bool:
    """A file that the user has renamed is theirs."""
    try:
        with Image.open(file) as image:
            return file.stem.isdigit() and image.info.get(_KEY) == _MARK
    except (OSError, Image.DecompressionBombError):
        return False
