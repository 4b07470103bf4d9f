"""The folder of a run or a sweep: the user's, or a new one in `runs/`."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import InputError
from ...parallel import World

_RUNS = Path("runs")


@contextmanager
def folder_for(out: str | None, label: str, world: World) -> Iterator[str]:
    """`out`, or a new folder in runs/, which is removed again if nothing is written to it."""
    created = []
    try:
        with world.together():
            if out is None and world.rank == 0:
                if not _RUNS.exists():
                    created.append(_RUNS)
                created.append(_new_folder(label))
                out = str(created[-1])
        yield world.first(out or "")
    finally:
        with suppress(OSError):  # rmdir refuses a folder that is not empty.
            for path in reversed(created):
                path.rmdir()


def _new_folder(label: str) -> Path:
    """Make a folder that no other process has, named for the time and the label."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_.]+', '-', label)}"
    for number in itertools.count():
        path = _RUNS / (f"{name}-{number}" if number else name)
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise InputError(f"Cannot make {path}: {error.strerror}. Choose --out.") from error
    return path
