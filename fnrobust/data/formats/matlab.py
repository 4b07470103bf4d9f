"""MATLAB's .mat files, such as SVHN's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ..options import ReadOptions
from ..source import Openers, Source, only_file
from .arrays import array_source
from .npz import splits_by_name


def mat_splits(paths: list[Path], options: ReadOptions) -> Openers:
    path = only_file(paths)
    with _reading(path) as scipy_io:
        names = {name: name for name, _, _ in scipy_io.whosmat(path)}
    return splits_by_name(str(path), names, partial(_open, path), options)


def _open(path: Path, images: str, labels: str, _: str | None, options: ReadOptions) -> Source:
    with _reading(path) as scipy_io:
        stored = scipy_io.loadmat(path, variable_names=[images, labels])
    x, y = stored[images], stored[labels].squeeze()
    count = len(np.atleast_1d(y))
    comes_last = x.shape[-1] == count and (x.shape[0] != count or x.ndim == 4)
    if comes_last:  # MATLAB's own order is H×W×C×N.
        x = np.ascontiguousarray(np.moveaxis(x, -1, 0))
    is_svhn = (images, labels) == ("X", "y") and (
        x.shape[1:] == (32, 32, 3) or "32x32" in path.name or "svhn" in str(path).lower()
    )
    are_digits = y.dtype.kind in "iuf" and np.isin(y, range(1, 11)).all() and y.max() == 10
    if is_svhn and are_digits and "first_label" not in options.given:
        y, options = y % 10, options.counting_from_zero()  # SVHN's digit 0 has the label 10.
    return array_source(str(path), x.shape, x.__getitem__, np.atleast_1d(y), None, options)


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    import scipy.io

    try:
        yield scipy.io
    except NotImplementedError as error:
        raise InputError(f"{path} is in MATLAB's format 7.3. Save it with -v7.") from error
    except MemoryError:
        raise
    except Exception as error:  # A damaged file fails in many ways.
        raise InputError(f"Cannot read {path} as a .mat file: {error}") from error
