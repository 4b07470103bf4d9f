"""Tables of file names and labels."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...errors import InputError
from ...words import counted
from .._decode import extensions
from .._names import SPLITS, split_in
from ..labels import composed
from ..options import Ambiguous, ReadOptions, flag
from ..source import Found, Source, noted, only
from .cells import HEADING_WITHIN, Line, label_in, lines_of
from .columns import image_column, label_column, letters, with_names
from .folders import images_in, of_files, packed
from .pixel_tables import pixel_table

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
_NO, _YES = ("0", "0.0"), ("1", "1.0")

_BOXES = re.compile(r"\S+( +-?[\d.]+){4}( +\S+( +-?[\d.]+){4})*")
"""A class and the corners of a box, once or more, as ImageNet's labels are on Kaggle."""


class Columns(NamedTuple):
    """The first line after the headings, and the places of the columns.

    Attributes:
        labels: One column, or one for each class.
    """

    start: int
    file: int
    labels: list[int]
    split: int | None


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str


def table_splits(paths: list[Path], options: ReadOptions) -> Found:
    """The one table among these files, divided by its column `split` if it has one."""
    of_pixels = {path: found for path in paths if (found := pixel_table(path, options))}
    if of_pixels:
        return of_pixels[only(list(of_pixels))]
    tables, errors = {}, []
    for path in paths:
        try:
            tables[path] = _rows(path, options)
        except InputError as error:
            errors.append(error)
    if len(tables) > 1:  # A competition's example of an answer has made-up labels.
        tables = {p: rows for p, rows in tables.items() if "submission" not in p.stem.lower()}
    if len(tables) > 1:
        raise InputError(f"{' and '.join(map(str, tables))} all list images. Name one file.")
    if not tables:
        errors.sort(key=lambda error: not isinstance(error, Ambiguous))
        raise errors[0] if errors else InputError(f"{paths[0]} holds no true labels.")
    ((path, rows),) = tables.items()
    tops = {SPLITS.get(row.file.removeprefix("./").partition("/")[0].lower()) for row in rows}
    if rows[0].split == "all" and None not in tops and len(tops) > 1:  # The folders are splits.
        rows = [row._replace(split=str(split_in(row.file))) for row in rows]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.split, []).append(row)
    labelled = {split: each for split, each in groups.items() if any(row.label for row in each)}
    if not labelled:
        raise InputError(f"{path} has no labels.")
    skipped = len(rows) - sum(map(len, labelled.values()))
    return {split: partial(_open, path, each, skipped, options) for split, each in labelled.items()}


def _open(path: Path, rows: list[Row], skipped: int, options: ReadOptions) -> Source:
    kept = [row for row in rows if row.label]
    files = _located(path, kept)
    labels: dict[str, str] = {}
    for file, row in zip(files, kept, strict=True):
        if labels.setdefault(file, row.label) != row.label:
            raise InputError(
                f"Line {row.line} of {path} gives {row.file} the label {row.label!r}, but an "
                f"earlier line gives it {labels[file]!r}. Each image has one class."
            )
    texts = [row.label for row in kept]
    source = of_files(str(path), path.parent, packed(files), texts, None, options)
    if unlabelled := skipped + len(rows) - len(kept):
        return noted(source, f"Left out {counted(unlabelled, 'image')} with no label in {path}.")
    return source


def _rows(path: Path, options: ReadOptions) -> list[Row]:
    lines = list(lines_of(path))
    start, file, labels, split = _columns(path, lines, options)
    rows, width = [], max(file, *labels, split or 0) + 1
    for line, cells in lines[start:]:
        cells = [*cells, *[""] * (width - len(cells))]
        own = "all" if split is None else SPLITS.get(cells[split].lower())
        if own is None:
            raise InputError(
                f"Line {line} of {path} has the split {cells[split or 0]!r}, which is not train, "
                "val or test."
            )
        label = [cells[i] for i in labels]
        if len(labels) > 1:  # A column for each class, which its heading names.
            label = [lines[start - 1].cells[i] for i in labels if cells[i] not in _NO] or [""]
        if len(label) > 1:
            raise InputError(f"Line {line} of {path} marks several classes. Each image has one.")
        rows.append(Row(line, cells[file].replace("\\", "/"), label_in(label[0]), own))
    if not rows:
        raise InputError(f"{path} lists no images.")
    if not options.guess and all(_BOXES.fullmatch(row.label) for row in rows if row.label):
        return [row._replace(label=row.label.partition(" ")[0]) for row in rows]
    return rows


def _columns(path: Path, lines: list[Line], options: ReadOptions) -> Columns:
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
        f"{flag('image', 'HEADING')}, and likewise the label."
    )


def _are_headings(cells: list[str], below: list[Line], options: ReadOptions) -> bool:
    if sum(map(bool, cells)) < 2:
        return False
    named = letters(options.get("image") or "")
    usual = with_names(tuple(cells), (*_FILES, *_IDS, named) if named else (*_FILES, *_IDS))
    return bool(usual) or any(_file_names(line.cells) for line in below)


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
            f"{flag('label', others[0] + 1)}."
        )
    return None if label is None else Columns(start, file, [label], None)


def _under_headings(path: Path, lines: list[Line], start: int, options: ReadOptions) -> Columns:
    headings = lines[start].cells
    rows = [[*cells, *[""] * (len(headings) - len(cells))] for _, cells in lines[start + 1 :]]
    if not rows:
        raise InputError(f"{path} lists no images.")
    file = image_column(path, headings, _file_columns(headings, rows[0], options), options) or 0
    split = next(iter(with_names(tuple(headings), _SPLITS)), None)
    if split is not None and letters(headings[split]) != "split":  # `dataset` may name an origin.
        split = split if any(row[split].lower() in SPLITS for row in rows) else None
    rest = [i for i, name in enumerate(headings) if name and i not in (file, split)]
    spare = [i for i in rest if letters(headings[i]) not in (*_FILES, *_IDS, "unnamed")]
    judged = rows[:1] if options.guess else rows
    is_one_hot = len(rest) > 1 and all(row[i] in (*_NO, *_YES, "") for row in judged for i in rest)
    has_points = with_names(tuple(headings), ("x",)) and not options.guess
    usual = tuple(name for name in _LABELS if name != "y" or not has_points)
    label = None
    if options.get("label") or not is_one_hot or with_names(tuple(headings), usual):
        names = ["" if i == file else name for i, name in enumerate(headings)]
        label = label_column(path, names, usual, options, spare=spare)
    if label is not None:
        return Columns(start + 1, file, [label], split)
    if is_one_hot or len(spare) == len(rest) == 1:
        return Columns(start + 1, file, rest, split)
    raise InputError(
        f"{path} must have a column of labels, with a heading such as 'label', but has: "
        f"{', '.join(headings)[:200]}. Name one as in "
        f"{flag('label', headings[spare[0]] if spare else 'HEADING')}."
    )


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


def _located(path: Path, rows: list[Row]) -> list[str]:
    """Each row's file: from the table's folder, or else the one below it whose path ends so."""
    root = path.parent
    if all(row.file and (root / row.file).is_file() for row in rows):
        return [row.file for row in rows]
    by_name: dict[str, list[tuple[list[str], str]]] = {}
    for file in images_in(root, "", []):
        *folders, name = composed(file).lower().split("/")
        for key in {name, PurePosixPath(name).stem}:
            by_name.setdefault(key, []).append((folders, file))

    def find(row: Row) -> str:
        *wanted, name = composed(row.file).lower().removeprefix("./").split("/")
        near = [
            file
            for folders, file in by_name.get(name, [])
            if all(a == b for a, b in zip(folders[::-1], wanted[::-1], strict=False))
        ]
        if len(near) > 1:
            split = split_in(path.stem) if row.split == "all" else row.split
            own = [f for f in near if split and split_in(f.rpartition("/")[0]) == split]
            near = [file for file in near if file == row.file] or own or near
        if len(near) == 1:
            return near[0]
        if row.file and (root / row.file).is_file():
            return row.file
        problem = f"could be {near[0]} or {near[1]}" if near else f"is not in {root} or below it"
        raise InputError(f"Line {row.line} of {path} names {row.file!r}, which {problem}.")

    return [find(row) for row in rows]
