"""Dividing a sweep's runs into stacks, each of which takes its steps as one, under vmap."""

import math
from collections.abc import Hashable, Mapping

from ... import tree
from ...parallel import World
from ...speed.memory import activation_bytes, available_bytes
from .._setup import Setup
from ..architecture import architecture
from ..experiment import Experiment
from .definition import definition


def stacks_of(experiments: Mapping[str, Experiment], most: int, world: World) -> list[list[str]]:
    """The names in each stack, largest stack first. No process is left without one if avoidable."""
    groups: dict[Hashable, list[str]] = {}
    for name, experiment in experiments.items():
        key = _shared_in_a_stack(experiment) if _runs_under_vmap(experiment) else name
        groups.setdefault(key, []).append(name)
    per_process = math.ceil(len(experiments) / world.size)
    stacks = []
    for names in groups.values():
        # This refuses a group that cannot train before any other has trained.
        setup = Setup(experiments[names[0]], World(device=world.device))
        size = min(most, per_process, len(names)) if setup.method.optimizer.traceable else 1
        if size > 1:
            size = 1 if _is_quicker_alone(setup) else min(size, _runs_that_fit(setup, world))
        count = math.ceil(len(names) / size)
        stacks += [names[i::count] for i in range(count)]
    return sorted(stacks, key=len, reverse=True)


def _runs_under_vmap(experiment: Experiment) -> bool:
    execution = experiment.execution
    return not (execution.is_lowered or execution.recompute or execution.ema_on_cpu)


def _is_quicker_alone(setup: Setup) -> bool:
    """The kernels of a ViT or a ConvNeXt do not run under vmap, and gain more than it does."""
    trainer = setup.trainer(setup.experiment.execution, donate=True)
    return "int8" in trainer.lower_precisions(setup.shape, setup.world.device)


def _shared_in_a_stack(experiment: Experiment) -> Hashable:
    loader = experiment.loader
    return (
        definition(experiment.method),
        architecture(experiment.module),
        tuple(experiment.settings),
        experiment.epochs,
        experiment.execution,
        tuple(experiment.automatic),
        experiment.deterministic,
        loader.batch_size,
        loader.steps_per_epoch,
        loader.examples,
        loader.preprocess,
        loader.augment,
        loader.mean,
    )


def _runs_that_fit(setup: Setup, world: World) -> int:
    loader, model = setup.experiment.loader, setup.model
    params = tree.map(lambda t: t.detach().requires_grad_(), model.params)
    x = tree.leaves(params)[0].new_zeros(2, *setup.shape)
    activations = activation_bytes(lambda x: model.apply(params, model.buffers, x)[0], x)
    weights = sum(t.nbytes for t in tree.leaves((model.params, model.buffers)))
    images = loader.batch_size * loader.augment.splits / setup.experiment.execution.accumulate
    # An objective may hold two passes, and a state has up to five copies of the weights, twice.
    each = 3 * activations * images + 12 * weights + 4 * setup.memory_bytes
    return max(int(available_bytes(world.device, world.size) / each), 1)
