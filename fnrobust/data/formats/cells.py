"""The cells of a table in text: CSV, tab-separated, or two columns with a space between."""

import csv
from collections.abc import Generator, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError

HEADING_WITHIN = 10
"""Titles may stand above the headings, which are among the first so many lines."""

_MISSING = ("nan", "n/a", "#n/a", "null")


class Line(NamedTuple):
    number: int
    cells: list[str]


def lines_of(path: Path) -> Generator[Line, None, None]:
    """The lines that are not empty. They are read as they are asked for."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = list(islice(filter(str.strip, file), 2 * HEADING_WITHIN))
            delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in head))
            file.seek(0)
            split: Iterable[tuple[int, list[str]]]
            has_delimiter = 2 * sum(delimiter in line for line in head) >= len(head)
            if not has_delimiter:
                split = enumerate((line.rsplit(None, 1) for line in file), 1)
            else:
                reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
                split = ((reader.line_num, cells) for cells in reader)
            for number, cells in split:
                stripped = [cell.strip() for cell in cells]
                if any(stripped):
                    yield Line(number, stripped)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as a table in UTF-8: {error}") from error


def label_in(cell: str) -> str:
    """A cell's label, or nothing where a spreadsheet or pandas marks it as missing."""
    return "" if cell.lower() in _MISSING else cell


def padded(cells: list[str], width: int) -> list[str]:
    """A row with at least `width` cells. Spreadsheets leave out empty ones at the end."""
    return cells + [""] * (width - len(cells))
