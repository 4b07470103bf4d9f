"""How the steps are carried out on this machine."""

import logging
from collections.abc import Collection
from dataclasses import fields

import torch
from torch import nn

from .. import data, models, training
from ..errors import InputError
from ..parallel import World
from ..plugins import is_factory
from ..runs.experiment import is_object
from ..speed.compile import cannot_compile, cpu_has_bfloat16
from ..speed.quick import Survey
from ._parts import factories_of
from ._schema import Config, Execution
from .layers import Values, to_values

log = logging.getLogger("fnrobust")

_COMPILE_SECONDS = 200
"""On a GPU, a run that is estimated to take longer than this gains by compiling."""

PASSED_ON = [f.name for f in fields(training.Execution) if hasattr(Execution, f.name)]
"""The options that the step takes under the same names."""


def execution_of(config: Config) -> training.Execution:
    return training.Execution(**{name: getattr(config.execution, name) for name in PASSED_ON})


def settled_execution(
    config: Config,
    loader: data.Loader,
    module: nn.Module,
    counts: models.ModelCounts,
    world: World,
    preferred: Collection[str],
) -> tuple[Values, tuple[str, ...]]:
    """The section's settled values, and the speed-ups among them that nobody asked for."""
    section, on_gpu = config.execution, world.device.type == "cuda"
    precision, compile, graph = section.precision, section.compile, section.cuda_graph
    automatic = {name for name in ("compile", "cuda_graph") if getattr(section, name) == "auto"}
    automatic |= set(preferred)
    if precision == "mixed":
        modern = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if modern else "float16" if on_gpu else "float32"
    if compile == "auto":
        compile = _repays_compiling(config, loader, module, counts, world)
    if compile and (lack := cannot_compile(world.device)):
        if "compile" not in automatic:
            raise InputError(f"{lack} Or use --no-compile.")
        log.warning("The step is not compiled, which makes it slower. %s", lack)
        compile = False
    if section.attack_precision == "bfloat16" and not on_gpu and not cpu_has_bfloat16():
        log.warning("This processor emulates bfloat16, so execution.attack_precision slows it.")
    if graph is True and not on_gpu:
        raise InputError("execution.cuda_graph needs a CUDA device.")
    known = not (is_factory(config.model.name) or is_object(config.model.name))
    if graph == "auto":
        in_step = factories_of(config).keys() - {"validation.attack", "metrics.name"}
        graph = on_gpu and known and not in_step
    layout = known if section.channels_last == "auto" else section.channels_last
    settled = {"precision": precision, "compile": compile, "cuda_graph": graph}
    values = {f"execution.{k}": v for k, v in {**settled, "channels_last": layout}.items()}
    return values, tuple(name for name in sorted(automatic) if settled[name])


def _repays_compiling(
    config: Config, loader: data.Loader, module: nn.Module, counts: models.ModelCounts, world: World
) -> bool:
    """A rough estimate, and not a measurement, so that a command always makes the same choice."""
    iterations = to_values(config).get("attack.steps", config.attack.name != "none")
    passes = config.train.epochs * loader.steps_per_epoch * (2 * iterations + 3)
    images = loader.batch_size / world.size
    if world.device.type == "cuda":
        each = max(counts.macs * images / 1e14, 2e-5 * len(counts.by_module))
        return passes * each > _COMPILE_SECONDS
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    x = like.new_zeros(2, loader.preprocess.channels, *loader.size_at(config.train.epochs))
    return Survey(models.admit(module, x, copy=False), x).repays_compiling(passes * images)
