"""Which columns of a table of file names hold the files, the labels and the split."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from .._decode import extensions
from .._names import SPLITS
from ..options import ReadOptions, read_flag
from .cells import HEADING_WITHIN, Line, padded
from .columns import image_column, label_column, letters, with_names

# Headings, in lower case and with letters alone.
_FILES = (
    *("filepath", "imagepath", "imgpath", "path", "filename", "file", "imagename", "image"),
    *("imagefile", "imageid", "img", "imgname", "fname", "filepaths", "images"),
)
_IDS = ("id", "name")
_LABELS = (
    *("label", "labels", "class", "classname", "classid", "category", "target", "y"),
    *("truelabel", "trueclass", "groundtruth", "predictionstring"),
)
_SPLITS = ("split", "set", "subset", "dataset", "partition")

NO = ("0", "0.0")
_YES = ("1", "1.0")


class Columns(NamedTuple):
    """The first line after the headings, and the places of the columns.

    Attributes:
        labels: One column, or one for each class.
    """

    start: int
    file: int
    labels: list[int]
    split: int | None


def find_columns(path: Path, lines: list[Line], options: ReadOptions) -> Columns:
    """Find the headings below any titles, or else read a table that has none."""
    for start, (_, cells) in enumerate(lines[:HEADING_WITHIN]):
        if _file_names(cells):
            if found := _without_headings(path, start, cells, options):
                return found
            break
        if _are_headings(cells, lines[start + 1 : start + 2], options):
            return _under_headings(path, lines, start, options)
    first = ", ".join(lines[0].cells) if lines else "nothing"
    raise InputError(
        f"{path} must have a column of file names and a column of labels, with headings such as "
        f"'file' and 'label'. It begins with: {first[:200]}. Name other columns as in "
        f"{read_flag('image', 'HEADING')}, and likewise the label."
    )


def _are_headings(cells: list[str], below: list[Line], options: ReadOptions) -> bool:
    """Whether a line has a usual heading for files, or stands just above a file's name."""
    if sum(map(bool, cells)) < 2:
        return False
    usual: tuple[str, ...] = (*_FILES, *_IDS)
    if named := letters(options.get("image") or ""):
        usual += (named,)
    return bool(with_names(tuple(cells), usual)) or any(_file_names(line.cells) for line in below)


def _without_headings(
    path: Path, start: int, cells: list[str], options: ReadOptions
) -> Columns | None:
    places = [str(i + 1) for i in range(len(cells))]
    file = image_column(path, places, _file_names(cells), options) or 0
    label = options.named_column("label", path, places)
    others = [i for i, cell in enumerate(cells) if cell and i != file]
    # Tiny-ImageNet has a box of four numbers after the label.
    has_box = len(others) == 5 and all(cells[i].isdecimal() for i in others[1:])
    if label is None and (len(others) == 1 or has_box):
        label = others[0]
    if label is None and len(cells) == 2:
        label = 1 - file
    if label is None and others:
        raise InputError(
            f"{path} has no headings, and needs a column of labels. Give its number, as in "
            f"{read_flag('label', others[0] + 1)}."
        )
    return None if label is None else Columns(start, file, [label], None)


def _under_headings(path: Path, lines: list[Line], start: int, options: ReadOptions) -> Columns:
    headings = lines[start].cells
    rows = [padded(cells, len(headings)) for _, cells in lines[start + 1 :]]
    if not rows:
        raise InputError(f"{path} lists no images.")
    file = image_column(path, headings, _file_columns(headings, rows[0], options), options) or 0
    split = _split_column(headings, rows)
    rest = [i for i, name in enumerate(headings) if name and i not in (file, split)]
    spare = [i for i in rest if letters(headings[i]) not in (*_FILES, *_IDS, "unnamed")]
    judged = rows[:1] if options.guess else rows
    is_one_hot = len(rest) > 1 and all(row[i] in (*NO, *_YES, "") for row in judged for i in rest)
    has_points = with_names(tuple(headings), ("x",)) and not options.guess  # Then `y` is no label.
    usual = tuple(name for name in _LABELS if name != "y" or not has_points)
    label = None
    if options.get("label") or not is_one_hot or with_names(tuple(headings), usual):
        names = ["" if i == file else name for i, name in enumerate(headings)]
        label = label_column(path, names, usual, options, spare=spare)
    if label is not None:
        return Columns(start + 1, file, [label], split)
    has_one_other_column = len(rest) == 1 and spare == rest
    if is_one_hot or has_one_other_column:
        return Columns(start + 1, file, rest, split)
    raise InputError(
        f"{path} must have a column of labels, with a heading such as 'label', but has: "
        f"{', '.join(headings)[:200]}. Name one as in "
        f"{read_flag('label', headings[spare[0]] if spare else 'HEADING')}."
    )


def _split_column(headings: list[str], rows: list[list[str]]) -> int | None:
    candidates = with_names(tuple(headings), _SPLITS)
    if not candidates:
        return None
    column = candidates[0]
    # Any heading but `split` may mean something else, as `dataset` may name an origin.
    if letters(headings[column]) == "split" or any(row[column].lower() in SPLITS for row in rows):
        return column
    return None


def _file_columns(headings: list[str], row: list[str], options: ReadOptions) -> Sequence[int]:
    """The columns that could name the files. One that only repeats another's name is left out."""
    files = _file_names(row[: len(headings)])
    by_heading = with_names(tuple(headings), _FILES) or with_names(tuple(headings), _IDS)[:1]
    if options.guess:
        return files or by_heading
    local = [i for i in files if "://" not in row[i]]
    by_name: dict[str, int] = {}
    for i in sorted(local, key=lambda i: len(row[i]), reverse=True):
        by_name.setdefault(re.split(r"[/\\]", row[i])[-1], i)
    if len({row[i] for i in local if re.search(r"[/\\]", row[i])}) > 1:  # As images and masks.
        return local
    return list(by_name.values()) or [i for i in by_heading if i not in files] or files


def _file_names(cells: Sequence[str]) -> list[int]:
    """The places of the cells that end as the names of images do."""
    known = extensions()
    ends = (cell.rpartition(".")[2].lower() if "." in cell else None for cell in cells)
    return [i for i, end in enumerate(ends) if end in known]
