"""The plan of a sweep: its shared settings and its axes. It is kept in the sweep's `sweep.json`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ...errors import InputError, check_format, reading
from ...files import json_text
from ...migrate.config import SWEEP_PLAN_VERSION, upgrade_sweep_plan
from ...runs.storage.remote import is_remote, joined, local_path, reached, read_file, write_file
from ..building.shared import absolute_locations
from ..loading.keys import assignment, known_key, parse_values
from ..loading.merge import Layer
from ..sections.schema import Values
from ._request import OPTION_OF_FLAG, Request

PLAN = "sweep.json"

Grid = Mapping[str, Iterable[Any]] | Iterable[str]

Axis = dict[str, Layer]
"""The text of each value, as a folder's name has it, with the setting that it stands for."""

_USUAL_MAX_STACK = 16


class Plan(NamedTuple):
    """All that a sweep was asked to do.

    Attributes:
        layers: What the members share. The last layer is that of the flags.
    """

    layers: list[Layer]
    axes: dict[str, Axis]
    max_stack: int

    @property
    def grid(self) -> dict[str, list[str]]:
        return {name: list(axis) for name, axis in self.axes.items()}

    def layers_at(self, point: Mapping[str, str]) -> list[Layer]:
        """The layers of one member. The last holds its values on all axes."""
        chosen = [self.axes[name][text] for name, text in point.items()]
        values = {key: value for layer in chosen for key, value in layer.values.items()}
        twice = values.keys() & self.layers[-1].values.keys()
        if twice:
            raise InputError(f"{min(twice)} is given twice: as an axis, and by a flag.")
        return [*self.layers, Layer(values, stored_at=chosen[0].stored_at)]


def make_plan(request: Request, grid: Grid | None, max_stack: int | None) -> Plan:
    """The plan of a grid or, with none, that of the sweep which is resumed."""
    if grid:
        plan = Plan([*request.layers, Layer(request.flags)], _axes(grid), _USUAL_MAX_STACK)
    else:
        plan = _resumed_plan(request)
    return plan if max_stack is None else plan._replace(max_stack=max_stack)


def _resumed_plan(request: Request) -> Plan:
    """The stored plan. A file that the request gives replaces its file, and flags add to it."""
    location = joined(str(request.out), PLAN)
    content = read_file(location) if request.resume else None
    if not content:
        raise InputError("Give at least one axis, such as --grid seed=0,1,2.")
    stored = _parse_plan(content, location)
    *stored_files, stored_flags = stored.layers
    layers = [*(request.layers or stored_files), stored_flags]
    if request.flags:
        layers.append(Layer(request.flags))
    return stored._replace(layers=layers)


def _axes(grid: Grid) -> dict[str, Axis]:
    axes: dict[str, Axis] = {}
    keys = set()
    for typed, values in _names_and_values(grid):
        flag = typed.strip().lower().replace("-", "_")
        key = OPTION_OF_FLAG.get(flag) or known_key(typed)
        if isinstance(values, str):
            values = [text.strip() for text in values.split(",")] if values.strip() else None
        if not isinstance(values, Iterable) or key in keys:
            raise InputError(f"Write each axis once, as KEY=A,B,…, which {typed!r} is not.")
        keys.add(key)
        axes[flag if flag in OPTION_OF_FLAG else key] = _axis(typed, key, values)
    return axes


def _names_and_values(grid: Grid) -> Iterator[tuple[str, Any]]:
    if isinstance(grid, Mapping):
        yield from grid.items()
        return
    for text in [grid] if isinstance(grid, str) else grid:
        name, _, values = text.partition("=")
        yield name, values


def _axis(name: str, key: str, values: Iterable[Any]) -> Axis:
    axis: Axis = {}
    for value in values:
        if isinstance(value, str):
            setting = parse_values(dict([assignment(f"{key}={value}")]))
            text = value
        else:
            setting = parse_values({key: value})
            text = str(setting[key])
        if text in axis:
            raise InputError(f"The grid has the point {name}={text} twice.")
        axis[text] = Layer(setting)
    return axis


@contextmanager
def plan_stored(plan: Plan, out: str) -> Iterator[None]:
    """Keep the plan in the sweep's folder, unless the sweep fails with nothing to resume."""
    folder_existed = is_remote(out) or local_path(out).exists()
    write_file(joined(out, PLAN), json_text(_as_document(plan)).encode())
    try:
        yield
    except Exception:
        with suppress(InputError), reached(out) as (store, root):
            holds_only_the_plan = not is_remote(out) and len(store.ls(root)) == 1
            if holds_only_the_plan:
                store.rm_file(joined(root, PLAN))
                if not folder_existed:
                    store.rmdir(root)
        raise


def _as_document(plan: Plan) -> dict[str, Any]:
    def portable(layer: Layer) -> Values:
        return layer.values if layer.is_recipe else layer.values | absolute_locations(layer.values)

    layers = [
        {"values": portable(layer), "is_recipe": layer.is_recipe, "is_default": layer.is_default}
        for layer in plan.layers
    ]
    axes = {}
    for name, axis in plan.axes.items():
        axes[name] = {text: portable(layer) for text, layer in axis.items()}
    return {
        "format_version": SWEEP_PLAN_VERSION,
        "layers": layers,
        "axes": axes,
        "max_stack": plan.max_stack,
    }


def _parse_plan(content: bytes, location: str) -> Plan:
    def layer(values: Values, is_recipe: bool = False, is_default: bool = False) -> Layer:
        return Layer(parse_values(values), bool(is_recipe), bool(is_default), stored_at=location)

    with reading(location, "the plan of a sweep"):
        document = json.loads(content)
        check_format(location, document["format_version"], SWEEP_PLAN_VERSION)
        document = upgrade_sweep_plan(document)
        *files, flags = (layer(**each) for each in document["layers"])
        axes = {}
        for name, axis in document["axes"].items():
            axes[name] = {text: layer(values) for text, values in axis.items()}
        return Plan([*files, flags], axes, int(document["max_stack"]))
