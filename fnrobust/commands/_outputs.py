"""The files that a call is asked to write: checked before the work, and written after it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from ..errors import InputError, RunError
from ..files import check_writable, writing
from ..opening import Location
from ..plugins import file_of, is_factory
from ..report.charts import FIGURES

_READ_IN_FOLDERS = re.compile(
    r"""
    config\.toml | (metrics|steps)\.jsonl | log\.txt | .*\.safetensors  # A run.
    | (summary|sweep)\.json                                             # A sweep.
    | .*\.npy                                                           # Corruptions.
    | (train|val|test)[./].* (?<!\.json) (?<!\.html)                    # A data set's splits.
    """,
    re.VERBOSE,
)


def checked_paths(*outputs: Location | None) -> list[Path | None]:
    """The outputs as paths, once each is known to be writable and distinct."""
    paths = [None if each is None else Path(each).expanduser() for each in outputs]
    given = [path for path in paths if path is not None]
    if len({path.resolve() for path in given}) < len(given):
        raise InputError("Two outputs were given the same file.")
    for path in given:
        check_writable(path)
    return paths


def is_folder(output: Location | None) -> bool:
    """Whether an output names a folder: one that exists, or a new name with no file's ending."""
    if output is None:
        return False
    path = Path(output).expanduser()
    return path.is_dir() if path.exists() else not re.fullmatch(r"\.[a-zA-Z]\w*", path.suffix)


def figure_suffix(path: Location | None) -> str | None:
    """The ending of a figure's file, once it is known to be one that can be drawn."""
    if path is None:
        return None
    suffix = Path(path).suffix.lower()
    if suffix not in FIGURES:
        raise InputError(f"{path} must end in one of {', '.join(FIGURES)}.")
    return suffix


def refuse_overwriting_inputs(outputs: Iterable[Path | None], inputs: Iterable[object]) -> None:
    """Refuse an output that would replace an input, or a file of a run or a data set.

    Inputs that name no file or folder are passed over.
    """
    places = []
    for each in inputs:
        location = file_of(str(each)) if is_factory(each) else each
        if isinstance(location, (str, PathLike)) and location:
            places.append(Path(location).expanduser().resolve())
    existing = [path.resolve() for path in outputs if path is not None and path.is_file()]
    for path in existing:
        for place in places:
            if not path.is_relative_to(place):
                continue
            if path == place or _READ_IN_FOLDERS.fullmatch(path.relative_to(place).as_posix()):
                raise InputError(f"{path} is part of the input, so it cannot be an output too.")


@contextmanager
def saving(path: Path, result: object) -> Iterator[None]:
    """A failure to write in the block still gives the user the figures."""
    try:
        with writing(path):
            yield
    except RunError as error:
        raise RunError(f"{error} The result was:\n{result}") from error
