"""`fnrobust.sweep`."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from os import PathLike
from typing import Any, NamedTuple

from torch import nn

from .. import parallel, runs
from ..errors import InputError, check_format, reading
from ..plugins import remember
from ..runs.launch import must_spread, spread
from ..runs.signals import Resumable
from ..runs.storage.remote import is_remote, joined, local_path, reached, read_file, write_file
from ..runs.sweeps.grid import folder_name, points_of
from ..runs.sweeps.sweep import run_sweep
from ._build import located, settle
from ._parts import factories_of
from ._request import KEYS, Request, Settings, folder_for, request_of, way_to_resume
from ._resume import as_begun, resuming, saved_layers
from ._schema import Config
from ._trust import check_trust
from ._values import known_key
from .layers import Layer, Values, assignment, merge, parsed, unheard

log = logging.getLogger("fnrobust")

PLAN = "sweep.json"
FORMAT_VERSION = 2
"""The second marks the layers that hold defaults."""

Grid = Mapping[str, Iterable[Any]] | Iterable[str]

_MAX_STACK = 16
_MEETING_SECONDS = 30 * 86400
"""Processes meet only at the start and the end, so they may wait as long as a run takes."""


class Plan(NamedTuple):
    """All that a sweep was asked to do.

    Attributes:
        layers: What the members share. The last layer is that of the flags.
        axes: For each axis, the text of each value and the setting that it stands for.
    """

    layers: list[Layer]
    axes: dict[str, dict[str, Layer]]
    max_stack: int

    @property
    def grid(self) -> dict[str, list[str]]:
        return {key: list(values) for key, values in self.axes.items()}

    def layers_at(self, point: Mapping[str, str]) -> list[Layer]:
        chosen = [self.axes[key][text] for key, text in point.items()]
        values = {key: value for layer in chosen for key, value in layer.values.items()}
        if twice := values.keys() & self.layers[-1].values.keys():
            raise InputError(f"{min(twice)} is given twice: as an axis, and by a flag.")
        return [*self.layers, chosen[0]._replace(values=values)]


def sweep(
    recipe: str | PathLike[str] | None = None,
    *,
    grid: Grid | None = None,
    data: Any = None,
    read: Mapping[str, Any] | Sequence[str] | None = None,
    model: str | nn.Module | None = None,
    pretrained: bool = False,
    weights: str | PathLike[str] | None = None,
    attack: str | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    threats: str | Sequence[str] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    resume_if_exists: bool = False,
    compile: bool | None = None,
    devices: int | None = None,
    max_stack: int | None = None,
    set: Settings = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> runs.Sweep:
    """Train a grid of runs, many at once on each device, as `fnrobust sweep` does.

    The keywords that are not described here are those of `train`. If `model` is a module, every
    member starts from its weights, whatever the seed.

    Args:
        grid: The values of each axis, as in `{"seed": [0, 1], "optimizer.lr": [0.01, 0.1]}` or
            `["seed=0,1"]`. An axis is a keyword of `train` or an option. A sweep that resumes
            needs none, since it has stored its own.
        max_stack: The most members to train at once on a device. By default 16.

    Returns:
        Every member's run by the name of its folder, with the table of means over seeds.
    """
    keywords = dict(locals())
    request = request_of({**keywords, "reset_optimizer": False})
    plan = _plan(request, grid, max_stack)
    points = points_of(plan.grid)
    configs = {name: merge(plan.layers_at(point), unheard) for name, point in points.items()}
    for config in configs.values():
        check_trust(config, trust_code)
    device = next(iter(configs.values())).execution.device
    if must_spread(devices):
        done = spread(_in_a_worker, keywords, devices, device)
    else:
        with parallel.join(device, timeout=_MEETING_SECONDS) as world:
            done = _sweep(request, plan, quiet, world)
    shared = request.shared
    for name, config in configs.items():
        splits = None if shared.images is None else shared.splits(config)
        done[name] = replace(done[name], architecture=shared.model, data=splits)
    return done


def _in_a_worker(**keywords: Any) -> runs.Sweep:
    done = sweep(**keywords)
    done.update({name: replace(run, architecture=None, data=None) for name, run in done.items()})
    return done


def _sweep(request: Request, plan: Plan, quiet: bool, world: parallel.World) -> runs.Sweep:
    note = unheard if world.rank else cache(lambda text: log.warning("%s", text))
    configs: list[Config] = []
    with folder_for(request.out, "sweep", world) as out:
        names = points_of(plan.grid)
        saved = {n: saved_layers(joined(out, n)) if request.resume else [] for n in names}
        any_saved = max(saved.values(), key=len)

        def make(point: dict[str, Any]) -> runs.Experiment:
            layers, name = plan.layers_at(point), folder_name(point)
            begun = as_begun(layers, saved[name] or any_saved, own=bool(saved[name]))
            config = merge(begun, note)
            alone = parallel.World(device=world.device)
            resumed = joined(out, name) if saved[name] else None
            config, experiment = settle(config, alone, request.shared, resumed=resumed)
            configs.append(config)
            flags = {
                k: v
                for layer in layers
                if layer not in request.given
                for k, v in layer.values.items()
            }
            return resuming(experiment, saved[name], flags, joined(out, name), False)

        try:
            return run_sweep(
                make,
                plan.grid,
                out,
                resume=request.resume,
                max_stack=plan.max_stack,
                world=world,
                progress=not quiet,
                during=lambda: _stored(plan, configs, out),
            )
        except Resumable as stop:
            stop.advice = way_to_resume("sweep", configs, out, world)
            raise


def _plan(request: Request, grid: Grid | None, max_stack: int | None) -> Plan:
    if grid:
        plan = Plan([*request.given, Layer(request.flags)], _axes(grid), _MAX_STACK)
    elif request.resume and (content := read_file(place := joined(str(request.out), PLAN))):
        plan = _read(content, place)
        below = request.given or plan.layers[:-1]
        if request.flags:
            below, plan = [*below, plan.layers[-1]], plan._replace(layers=[Layer(request.flags)])
        plan = plan._replace(layers=[*below, plan.layers[-1]])
    else:
        raise InputError("Give at least one axis, such as --grid seed=0,1,2.")
    return plan if max_stack is None else plan._replace(max_stack=max_stack)


def _axes(grid: Grid) -> dict[str, dict[str, Layer]]:
    given: Iterable[tuple[str, Any]]
    if isinstance(grid, Mapping):
        given = grid.items()
    else:
        texts = [grid] if isinstance(grid, str) else grid
        given = [(key, values) for key, _, values in (text.partition("=") for text in texts)]
    axes: dict[str, dict[str, Layer]] = {}
    options = []
    for key, values in given:
        flag = key.strip().lower().replace("-", "_")
        option = KEYS.get(flag) or known_key(key)
        if not isinstance(values, Iterable) or (isinstance(values, str) and not values.strip()):
            values = None
        if values is None or option in options:
            raise InputError(f"Write each axis once, as KEY=A,B,…, which {key!r} is not.")
        options.append(option)
        axis = axes[flag if flag in KEYS else option] = {}
        for value in map(str.strip, values.split(",")) if isinstance(values, str) else values:
            setting = assignment(f"{option}={value}") if isinstance(value, str) else (option, value)
            layer = Layer(parsed(dict([setting])))
            if (text := str(value if isinstance(value, str) else layer.values[option])) in axis:
                raise InputError(f"The grid has the point {key}={text} twice.")
            axis[text] = layer
    return axes


@contextmanager
def _stored(plan: Plan, configs: list[Config], out: str) -> Iterator[None]:
    """Keep the plan in the sweep's folder, unless the sweep fails with nothing to resume."""

    def plain(layer: Layer) -> Values:
        return layer.values if layer.is_recipe else {**layer.values, **located(layer.values)}

    document = {
        "format_version": FORMAT_VERSION,
        "layers": [
            {"values": plain(each), "is_recipe": each.is_recipe, "is_default": each.is_default}
            for each in plan.layers
        ],
        "axes": {k: {text: plain(v) for text, v in axis.items()} for k, axis in plan.axes.items()},
        "max_stack": plan.max_stack,
    }
    for config in configs:
        for part in factories_of(config).values():
            remember(*part)
    existed = is_remote(out) or local_path(out).exists()
    write_file(joined(out, PLAN), json.dumps(document, indent=1).encode())
    try:
        yield
    except Exception:
        with suppress(InputError), reached(out) as (store, root):
            if not is_remote(out) and len(store.ls(root)) == 1:
                store.rm_file(joined(root, PLAN))
                if not existed:
                    store.rmdir(root)
        raise


def _read(content: bytes, location: str) -> Plan:
    def layer(
        values: Mapping[str, Any], is_recipe: bool = False, is_default: bool = False
    ) -> Layer:
        return Layer(parsed(dict(values)), bool(is_recipe), location, bool(is_default))

    with reading(location, "the plan of a sweep"):
        document = json.loads(content)
        check_format(location, document["format_version"], FORMAT_VERSION)
        *below, flags = (layer(**each) for each in document["layers"])
        axes = {key: dict(axis) for key, axis in dict(document["axes"]).items()}
        axes = {key: {text: layer(v) for text, v in axis.items()} for key, axis in axes.items()}
        return Plan([*below, flags], axes, int(document["max_stack"]))
