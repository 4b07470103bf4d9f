"""Which splits a name or a path holds, and in which format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from .._errors import InputError
from ._arrays import open_npz
from ._source import Source

Found = dict[str, Callable[[], Source]]


def find_splits(source: str | Path) -> Found:
    """A way to open each of "train", "val" and "test" that is there, or else "all"."""
    path = Path(__file__).parent / "sample" if source == "fashion-mnist-sample" else Path(source)
    if path.is_file():
        return {"all": partial(open_npz, path)}
    files = {split: path / f"{split}.npz" for split in ("train", "val", "test")}
    if found := {split: partial(open_npz, f) for split, f in files.items() if f.is_file()}:
        return dict(found)
    raise InputError(f"There is no data at {source}.")
