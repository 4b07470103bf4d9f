"""Tables of file names and labels: CSV, tab-separated, or two columns with a space between."""

import csv
import io
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .._support.errors import InputError
from ._decode import extensions
from ._folders import counted, images_in, of_files, packed
from ._labels import composed
from ._names import SPLITS, split_in
from ._source import Found, Source, noted

# Headings in order of preference, in lower case and with letters alone.
_FILES = (
    *("filepath", "imagepath", "imgpath", "path", "filename", "file", "imagename", "image"),
    *("imagefile", "imageid", "img", "imgname", "fname", "filepaths", "images", "id", "name"),
)
_LABELS = ("label", "labels", "class", "classname", "classid", "category", "target", "y")
_SPLITS = ("split", "set", "subset", "dataset", "partition")
_NO, _YES = ("0", "0.0"), ("1", "1.0")
_MISSING = ("nan", "n/a", "#n/a", "null")
_HEADING_WITHIN = 10


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str


def table_splits(paths: list[Path]) -> Found:
    """The one table among these files, divided by its column `split` if it has one."""
    tables, errors = {}, []
    for path in paths:
        try:
            tables[path] = _rows(path)
        except InputError as error:
            errors.append(error)
    if len(tables) > 1:  # A competition's example of an answer has made-up labels.
        tables = {p: rows for p, rows in tables.items() if "submission" not in p.stem.lower()}
    if len(tables) > 1:
        raise InputError(f"{' and '.join(map(str, tables))} all list images. Name one file.")
    if not tables:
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
    return {split: partial(_open, path, each, skipped) for split, each in labelled.items()}


def _open(path: Path, rows: list[Row], skipped: int) -> Source:
    kept = [row for row in rows if row.label]
    files = _located(path, kept)
    labels: dict[str, str] = {}
    for file, row in zip(files, kept, strict=True):
        if labels.setdefault(file, row.label) != row.label:
            raise InputError(
                f"Line {row.line} of {path} gives {row.file} the label {row.label!r}, but an "
                f"earlier line gives it {labels[file]!r}. Each image has one class."
            )
    source = of_files(str(path), path.parent, packed(files), [row.label for row in kept], None)
    if unlabelled := skipped + len(rows) - len(kept):
        return noted(source, f"Left out {counted(unlabelled, 'image')} with no label in {path}.")
    return source


def _rows(path: Path) -> list[Row]:
    lines = _cells(path)
    start, file, labels, split = _columns(path, lines)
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
            label = [lines[start - 1][1][i] for i in labels if cells[i] not in _NO] or [""]
        if len(label) > 1:
            raise InputError(f"Line {line} of {path} marks several classes. Each image has one.")
        text = "" if label[0].lower() in _MISSING else label[0]
        rows.append(Row(line, cells[file].replace("\\", "/"), text, own))
    if not rows:
        raise InputError(f"{path} lists no images.")
    return rows


def _cells(path: Path) -> list[tuple[int, list[str]]]:
    """The lines that are not empty, with their numbers."""
    try:
        text = path.read_text("utf-8-sig")
        head = text.lstrip().splitlines()[: 2 * _HEADING_WITHIN]
        delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in head))
        if 2 * sum(delimiter in line for line in head) < sum(map(bool, head)):
            lines = [(i + 1, line.rsplit(None, 1)) for i, line in enumerate(text.splitlines())]
        else:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            lines = [(reader.line_num, cells) for cells in reader]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as a table in UTF-8: {error}") from error
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in lines)
    return [(number, cells) for number, cells in stripped if any(cells)]


def _columns(
    path: Path, lines: list[tuple[int, list[str]]]
) -> tuple[int, int, list[int], int | None]:
    """Where the rows begin, and the columns of the file, the label and the split."""
    known = extensions()

    def image_in(cells: Sequence[str]) -> int | None:
        named = ("." in cell and cell.rpartition(".")[2].lower() in known for cell in cells)
        return next((i for i, is_named in enumerate(named) if is_named), None)

    def column(headings: list[str], wanted: Sequence[str]) -> int | None:
        return next((headings.index(name) for name in wanted if name in headings), None)

    for start, (_, cells) in enumerate(lines[:_HEADING_WITHIN]):
        if (file := image_in(cells)) is not None:  # There are no headings.
            if start and sum(map(bool, lines[start - 1][1])) > 1:  # Those were headings after all.
                break
            # Tiny-ImageNet has a box of four numbers after the label.
            if len(cells) in (2, 6) and file < 2 and all(map(str.isdecimal, cells[2:])):
                return start, file, [1 - file], None
            break
        headings = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
        below = lines[start + 1][1] if start + 1 < len(lines) else []
        file = image_in(below)
        file = column(headings, _FILES) if file is None else file
        split, label = column(headings, _SPLITS), column(headings, _LABELS)
        if split is not None and headings[split] != "split":  # `dataset` may name an origin.
            values = {"".join(row[split : split + 1]).lower() for _, row in lines[start + 1 :]}
            split = split if values & SPLITS.keys() else None
        rest = [i for i, name in enumerate(cells) if name and i not in (file, split)]
        lone = len(rest) == 1 and headings[rest[0]] not in (*_FILES, "unnamed")
        one_hot = len(rest) > 1 and all("".join(below[i : i + 1]) in (*_NO, *_YES) for i in rest)
        if file is not None and label not in (None, file):
            return start + 1, file, [label or 0], split
        if file is not None and below and (lone or one_hot):
            return start + 1, file, rest, split
    first = ", ".join(lines[0][1]) if lines else "nothing"
    raise InputError(
        f"{path} must have a column of file names and a column of labels, with headings such as "
        f"'file' and 'label'. It begins with: {first[:200]}."
    )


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
