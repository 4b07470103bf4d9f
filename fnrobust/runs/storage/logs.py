"""A run's text files: `metrics.jsonl`, `steps.jsonl` and `log.txt`."""

import json
import math
from contextlib import suppress
from pathlib import Path

from ...errors import printable
from ..experiment import Row


class Transcript:
    """What the console showed. Lines are held back until `start`, so a new run leaves no file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[str] = []
        self._started = False

    def add(self, line: str) -> None:
        self._unwritten.append(printable(line, lines=True) + "\n")
        if self._started:
            self._flush()

    def start(self) -> None:
        self._started = True
        if self._unwritten:
            self._flush()

    def _flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        # A full disk is for the next save to report.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.writelines(lines)


def without_nan(row: Row) -> Row:
    """The row with None for each number that is not finite, since JSON has no such numbers."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def json_lines(rows: list[Row]) -> str:
    return "".join(json.dumps(without_nan(row), ensure_ascii=False) + "\n" for row in rows)


def rows_up_to(path: Path, step: int) -> list[Row]:
    """The rows of a `steps.jsonl` up to a step. A crash may leave later ones, or half a line."""
    rows = []
    with suppress(OSError, ValueError, KeyError, TypeError):
        for line in path.read_text("utf-8").splitlines():
            row = json.loads(line)
            if row["step"] <= step:
                rows.append(row)
    return rows
