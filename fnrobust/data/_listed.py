"""The images that a text file lists, for `--files`."""

from pathlib import Path, PurePosixPath

from ..errors import InputError
from ._names import end_alike
from .labels import nfc_text
from .source import Source, read_lines


def listed_rows(source: Source, path: Path) -> list[int]:
    """The row of each line, which matches the end of an image's path, with or without extension."""
    by_stem: dict[str, dict[int, PurePosixPath]] = {}
    for row in range(len(source)):
        file = _as_path(source.locate(row))
        by_stem.setdefault(_first_stem(file), {})[row] = file
    rows: dict[int, None] = {}  # A set that keeps its order.
    for line in read_lines(path):
        wanted = _as_path(line)
        matches = _matching_rows(wanted, by_stem.get(_first_stem(wanted), {}))
        if len(matches) != 1:
            problem = f"matches {len(matches)} images of" if matches else "is not in"
            raise InputError(f"{line!r}, listed in {path}, {problem} {source.name}.")
        if matches[0] in rows:
            raise InputError(f"{line!r} is listed twice in {path}.")
        rows[matches[0]] = None
    return list(rows)


def _matching_rows(wanted: PurePosixPath, files: dict[int, PurePosixPath]) -> list[int]:
    """Those in the right folder that have the wanted name, or else its stem."""
    rows = [row for row, file in files.items() if end_alike(file.parts[:-1], wanted.parts[:-1])]
    same_name = [row for row in rows if files[row].name == wanted.name]
    return same_name or [row for row in rows if files[row].stem == wanted.stem]


def _as_path(name: str) -> PurePosixPath:
    return PurePosixPath(nfc_text(name).replace("\\", "/"))


def _first_stem(file: PurePosixPath) -> str:
    return file.name.partition(".")[0]
