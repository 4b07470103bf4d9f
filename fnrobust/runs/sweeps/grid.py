"""The points of a sweep's grid, and the names of their folders."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import InputError

MAX_MEMBERS = 1024


def folder_name(point: Mapping[str, Any]) -> str:
    settings = ",".join(f"{axis}={value}" for axis, value in point.items())
    return re.sub(r"[^\w.=,+-]+", "_", settings)


def points_of(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """The points of a grid, by the names of their folders."""
    count = math.prod(map(len, grid.values())) if grid else 0
    if count == 0 or count > MAX_MEMBERS:
        raise InputError(
            f"A sweep must have 1 to {MAX_MEMBERS} members, but this grid has {count}."
        )
    points = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        name = folder_name(point)
        if name in points:
            raise InputError(f"The grid has the point {name} twice.")
        points[name] = point
    return points
