"""The files that a call is asked to write: checked before the work, and written after it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from ..errors import InputError, RunError
from ..files import check_writable, writing
from ..plugins import file_of, is_factory
from ..report.charts import FIGURES
from ._subject import Location

_READ_IN_FOLDERS = re.compile(
    r"config\.toml|(metrics|steps)\.jsonl|log\.txt|(summary|sweep)\.json|.*\.safetensors"
    r"|.*\.npy"
    r"|(train|val|test)[./].*(?<!\.json)(?<!\.html)"
)


def checked(*outputs: Location | None) -> list[Path | None]:
    """The outputs as paths, once each is known to be writable and distinct."""
    paths = [None if each is None else Path(each).expanduser() for each in outputs]
    given = [path for path in paths if path is not None]
    if len({path.resolve() for path in given}) < len(given):
        raise InputError("Two outputs were given the same file.")
    for path in given:
        check_writable(path)
    return paths


def figure_kind(path: Location | None) -> str:
    """The ending of a figure's file, once it is known to be one that can be drawn."""
    if (suffix := ".pdf" if path is None else Path(path).suffix.lower()) not in FIGURES:
        raise InputError(f"{path} must end in {' or '.join(FIGURES)}.")
    return suffix


def spare_inputs(outputs: Iterable[Path | None], inputs: Iterable[object]) -> None:
    """Refuse an output that would replace an input, or a file of a run or a data set."""
    named = (file_of(str(each)) if is_factory(each) else each for each in inputs)
    sources = [
        Path(n).expanduser().resolve() for n in named if n and isinstance(n, (str, PathLike))
    ]
    for path in (path.resolve() for path in outputs if path and path.is_file()):
        inside = [path.relative_to(s).as_posix() for s in sources if path.is_relative_to(s)]
        if any(name == "." or _READ_IN_FOLDERS.fullmatch(name) for name in inside):
            raise InputError(f"{path} is part of the input, so it cannot be an output too.")


@contextmanager
def saving(path: Path, result: object) -> Iterator[None]:
    """A failure to write in the block still gives the user the figures."""
    try:
        with writing(path):
            yield
    except RunError as error:
        raise RunError(f"{error} The result was:\n{result}") from error
