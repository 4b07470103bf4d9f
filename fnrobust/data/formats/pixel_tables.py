"""Tables with an image in each row and a column for each pixel, as MNIST is on Kaggle."""

import math
import re
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...words import counted
from ..options import Ambiguous, ReadOptions, read_flag
from ..source import Openers, Source, with_warnings
from .arrays import array_source
from .cells import HEADING_WITHIN, Line, label_in, lines_of, padded
from .columns import label_column

_LEAST_PIXELS = 16
_LABELS = ("label", "labels", "class", "category", "target", "y", "digit", "character")
_PIXEL = re.compile(r"(pixel|pix|px|p|x|)[ _.-]?(\d+)(?:[x_](\d+))?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Columns(NamedTuple):
    """Where things are in a table. Without headings, `label` is None until the rows are read."""

    first_line: int
    pixels: list[int]
    label: int | None


def pixel_table(path: Path, options: ReadOptions) -> Openers:
    """The table's images. Nothing, if it has no labels beside a run of pixels."""
    with closing(lines_of(path)) as lines:
        top = list(islice(lines, HEADING_WITHIN))
    wide = [line for line in top if sum(map(bool, line.cells)) > _LEAST_PIXELS]
    columns = _columns(path, wide[0], options) if wide else None
    return {} if columns is None else {"all": partial(_open, path, columns, options)}


def _columns(path: Path, line: Line, options: ReadOptions) -> Columns | None:
    filled = [i for i, cell in enumerate(line.cells) if cell]
    if all(_NUMBER.fullmatch(line.cells[i]) for i in filled):  # There are no headings.
        # pandas heads the columns that have no names 0, 1, 2 and so on.
        is_numbering = [line.cells[i] for i in filled] == [str(i) for i in range(len(filled))]
        first_line = line.number + 1 if is_numbering else line.number
        places = [str(i + 1) for i in range(len(line.cells))]
        label = options.named_column("label", path, places)
        return Columns(first_line, [i for i in filled if i != label], label)
    pixels = _pixel_columns(line.cells)
    if len(pixels) < _LEAST_PIXELS:
        return None
    label = label_column(path, line.cells, _LABELS, options)
    if label is None:
        return None
    return Columns(line.number + 1, [i for i in pixels if i != label], label)


def _pixel_columns(headings: list[str]) -> list[int]:
    """In the order of their numbers, since a sorted table has pixel10 before pixel2."""
    matches = [_PIXEL.fullmatch(name) for name in headings]
    found = {i: match for i, match in enumerate(matches) if match}
    if not found:
        return []
    ((prefix, _),) = Counter(match[1] for match in found.values()).most_common(1)
    numbers = {i: (int(m[2]), int(m[3] or 0)) for i, m in found.items() if m[1] == prefix}
    return sorted(numbers, key=numbers.__getitem__)


def _open(path: Path, columns: Columns, options: ReadOptions) -> Source:
    rows, texts, unlabelled = [], [], 0
    width = max(*columns.pixels, columns.label or 0) + 1
    for number, cells in lines_of(path):
        if number < columns.first_line:
            continue
        cells = padded(cells, width)
        if columns.label is not None:
            text = label_in(cells[columns.label])
            if not text:
                unlabelled += 1
                continue
            texts.append(text)
        rows.append(_numbers(path, number, [cells[i] for i in columns.pixels]))
    if not rows:
        raise InputError(f"{path} has no images with labels.")
    values = np.stack(rows)
    labels = np.array(texts)
    if columns.label is None:
        values, labels = _without_labels(path, values)
    if values.min() >= 0 and values.max() < 2**16 and not (values % 1).any():
        values = values.astype(np.uint8 if values.max() <= 255 else np.uint16)
    images = values.reshape(len(values), *_shape(path, values.shape[1], options))
    source = array_source(str(path), images.shape, images.__getitem__, labels, None, options)
    if unlabelled:
        return with_warnings(
            source, f"Left out {counted(unlabelled, 'image')} with no label in {path}."
        )
    return source


def _numbers(path: Path, line: int, cells: list[str]) -> np.ndarray:
    """A row's pixels, which may have decimal commas."""
    with suppress(ValueError):
        values = np.array([float(cell) for cell in cells], np.float32)
        if np.isfinite(values).all():
            return values
    odd = next((cell for cell in cells if not _NUMBER.fullmatch(cell)), None)
    if odd is not None:
        raise InputError(f"Line {line} of {path} has the pixel {odd!r}, which is not a number.")
    return np.array([float(cell.replace(",", ".")) for cell in cells], np.float32)


def _without_labels(path: Path, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and the labels of a table with no headings. A constant column is no label."""
    first_varies, last_varies = (np.ptp(values[:, end]) > 0 for end in (0, -1))
    if first_varies == last_varies:
        raise Ambiguous(
            f"{path} has no headings, so its labels could be in column 1 or in column "
            f"{values.shape[1]}. Say which, as in {read_flag('label', 1)}."
        )
    return (values[:, 1:], values[:, 0]) if first_varies else (values[:, :-1], values[:, -1])


def _shape(path: Path, count: int, options: ReadOptions) -> tuple[int, ...]:
    text = options.get("shape")
    if text is not None:
        shape = tuple(map(int, text.split("x")))
        if math.prod(shape) == count:
            return shape
        if "shape" in options.given:
            raise InputError(f"{path} has {count:,} pixels in each row, which is not {text}.")
    side = math.isqrt(count)
    if side**2 == count:
        return side, side
    side = math.isqrt(count // 3)
    if 3 * side**2 == count:
        raise Ambiguous(
            f"The {count:,} pixels in each row of {path} could be {side}x{side}x3, colour by "
            f"colour, or 3x{side}x{side}, a whole channel at a time. Say which, as in "
            f"{read_flag('shape', f'{side}x{side}x3')}."
        )
    raise Ambiguous(
        f"The {count:,} pixels in each row of {path} are no square image. Give its height and "
        f"width, as in {read_flag('shape', 'HxW')}."
    )
