"""Tables of file names and labels."""

import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...errors import OTHER_TASKS, InputError
from ...words import counted
from .._names import SPLITS, end_alike, split_in
from ..labels import nfc_text
from ..options import Ambiguous, ReadOptions
from ..source import Openers, Source, only_file, with_warnings
from ._list_headings import NO, find_columns
from .cells import label_in, lines_of, padded
from .folders import images_in, of_files, packed
from .pixel_tables import pixel_table

_BOXES = re.compile(r"\S+( +-?[\d.]+){4}( +\S+( +-?[\d.]+){4})*")
"""A class and the corners of a box, once or more, as ImageNet's labels are on Kaggle."""


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str


def table_splits(paths: list[Path], options: ReadOptions) -> Openers:
    """The one table among these files, divided by its column `split` if it has one."""
    pixel_tables = {path: pixel_table(path, options) for path in paths}
    if with_pixels := [path for path in paths if pixel_tables[path]]:
        return pixel_tables[only_file(with_pixels)]
    path, rows = _only_table(paths, options)
    top_folders = {row.file.removeprefix("./").partition("/")[0].lower() for row in rows}
    folder_splits = {SPLITS.get(folder) for folder in top_folders}
    if rows[0].split == "all" and None not in folder_splits and len(folder_splits) > 1:
        rows = [row._replace(split=str(split_in(row.file))) for row in rows]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.split, []).append(row)
    labelled = {split: each for split, each in groups.items() if any(row.label for row in each)}
    if not labelled:
        raise InputError(f"{path} has no labels.")
    skipped = len(rows) - sum(map(len, labelled.values()))
    return {split: partial(_open, path, each, skipped, options) for split, each in labelled.items()}


def _only_table(paths: list[Path], options: ReadOptions) -> tuple[Path, list[Row]]:
    """The one file that lists images with their labels, and its rows."""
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
    if tables:
        return tables.popitem()
    if not errors:
        raise InputError(f"{paths[0]} holds no true labels.")
    ambiguous = [error for error in errors if isinstance(error, Ambiguous)]
    raise (ambiguous or errors)[0]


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
        return with_warnings(
            source, f"Left out {counted(unlabelled, 'image')} with no label in {path}."
        )
    return source


def _rows(path: Path, options: ReadOptions) -> list[Row]:
    lines = list(lines_of(path))
    start, file, labels, split = find_columns(path, lines, options)
    width = max(file, *labels, split or 0) + 1
    rows = []
    for line, cells in lines[start:]:
        cells = padded(cells, width)
        own = "all" if split is None else SPLITS.get(cells[split].lower())
        if own is None:
            raise InputError(
                f"Line {line} of {path} has the split {cells[split or 0]!r}, which is not train, "
                "val or test."
            )
        label = [cells[i] for i in labels]
        if len(labels) > 1:  # A column for each class, which its heading names.
            label = [lines[start - 1].cells[i] for i in labels if cells[i] not in NO] or [""]
        if len(label) > 1:
            raise InputError(
                f"Line {line} of {path} marks several classes. Each image has one. {OTHER_TASKS}"
            )
        rows.append(Row(line, cells[file].replace("\\", "/"), label_in(label[0]), own))
    if not rows:
        raise InputError(f"{path} lists no images.")
    if not options.guess and all(_BOXES.fullmatch(row.label) for row in rows if row.label):
        return [row._replace(label=row.label.partition(" ")[0]) for row in rows]
    return rows


def _located(path: Path, rows: list[Row]) -> list[str]:
    """Each row's file: from the table's folder, or else the one below it whose path ends so."""
    root = path.parent
    if all(row.file and (root / row.file).is_file() for row in rows):
        return [row.file for row in rows]
    by_name: dict[str, list[tuple[list[str], str]]] = {}
    for file in images_in(root, "", []):
        *folders, name = nfc_text(file).lower().split("/")
        for key in {name, PurePosixPath(name).stem}:
            by_name.setdefault(key, []).append((folders, file))

    def find(row: Row) -> str:
        *wanted, name = nfc_text(row.file).lower().removeprefix("./").split("/")
        near = [file for folders, file in by_name.get(name, []) if end_alike(folders, wanted)]
        if len(near) > 1:
            split = split_in(path.stem) if row.split == "all" else row.split
            exact = [file for file in near if file == row.file]
            of_split = [f for f in near if split and split_in(f.rpartition("/")[0]) == split]
            near = exact or of_split or near
        if len(near) == 1:
            return near[0]
        if row.file and (root / row.file).is_file():
            return row.file
        problem = f"could be {near[0]} or {near[1]}" if near else f"is not in {root} or below it"
        raise InputError(f"Line {row.line} of {path} names {row.file!r}, which {problem}.")

    return [find(row) for row in rows]
