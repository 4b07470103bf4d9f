"""Settling how the steps are carried out on this machine: precision, compiling and CUDA graphs."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import torch
from torch import nn

from ... import data, models
from ...errors import InputError
from ...parallel import World
from ...plugins import is_factory
from ...runs.experiment import is_object
from ...speed.compile import cannot_compile
from ...speed.quick import Survey
from ...torch_internals.hardware import cpu_has_bfloat16
from ..sections.run import Execution
from ..sections.schema import Config, own_parts

log = logging.getLogger("fnrobust")

_COMPILE_SECONDS = 200
"""On a GPU, a run that is estimated to take longer than this gains by compiling."""

_GPU_MACS_PER_SECOND = 1e14
_LAUNCH_SECONDS = 2e-5
"""What a layer costs on a GPU, however little it computes."""


def settled_execution(
    config: Config,
    loader: data.Loader,
    module: nn.Module,
    counts: models.ModelCounts,
    world: World,
    preferred: Collection[str],
) -> tuple[Execution, tuple[str, ...]]:
    """The section with nothing left to "auto", and the speed-ups in it that nobody asked for.

    Args:
        preferred: Speed-ups that the configuration turns on, but that the user did not ask for.
    """
    section, on_gpu = config.execution, world.device.type == "cuda"
    unasked = [
        name
        for name in ("compile", "cuda_graph")
        if getattr(section, name) == "auto" or name in preferred
    ]
    if section.precision == "mixed":
        section = replace(section, precision=_mixed_precision(on_gpu))
    if section.attack_precision == "bfloat16" and not on_gpu and not cpu_has_bfloat16():
        log.warning("This processor emulates bfloat16, so execution.attack_precision slows it.")

    if section.compile == "auto":
        section = replace(section, compile=_repays_compiling(config, loader, module, counts, world))
    obstacle = cannot_compile(world.device) if section.compile else None
    if obstacle and "compile" not in unasked:
        raise InputError(f"{obstacle} Or use --no-compile.")
    if obstacle:
        log.warning("The step is not compiled, which makes it slower. %s", obstacle)
        section = replace(section, compile=False)

    if section.cuda_graph is True and not on_gpu:
        raise InputError("execution.cuda_graph needs a CUDA device.")
    is_named_model = not (is_factory(config.model.name) or is_object(config.model.name))
    section = section.with_auto_as(
        cuda_graph=on_gpu and is_named_model and _fits_cuda_graph(config),
        channels_last=is_named_model,
    )
    return section, tuple(name for name in unasked if getattr(section, name))


def _mixed_precision(on_gpu: bool) -> Literal["float32", "bfloat16", "float16"]:
    if not on_gpu:
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def _fits_cuda_graph(config: Config) -> bool:
    """A graph runs a step's Python only once, which the user's own code may not expect."""
    own_in_step = own_parts(config).keys() - {"validation.attack", "metrics.name"}
    return not own_in_step and config.optimizer.fits_cuda_graph


def _repays_compiling(
    config: Config, loader: data.Loader, module: nn.Module, counts: models.ModelCounts, world: World
) -> bool:
    """A rough estimate, and not a measurement, so that a command always makes the same choice."""
    # In forward passes, an iteration of the attack costs two, and the update three.
    passes = config.train.epochs * loader.steps_per_epoch * (2 * config.attack.iterations + 3)
    images = loader.batch_size / world.size
    if world.device.type == "cuda":
        computing = counts.macs * images / _GPU_MACS_PER_SECOND
        launching = _LAUNCH_SECONDS * len(counts.by_module)
        return passes * max(computing, launching) > _COMPILE_SECONDS
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    x = like.new_zeros(2, loader.preprocess.channels, *loader.size_at(config.train.epochs))
    return Survey(models.check_model(module, x, copy=False), x).repays_compiling(passes * images)
