"""The training method and its schedules, put together from the parts of a settled configuration."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import bounds, optim, training
from ...errors import InputError
from ...parallel import World
from ...training.objectives.memory import replays_of
from ..sections.base import Settings, Timing
from ..sections.objective_base import AttackOptions, ObjectiveContext
from ..sections.optimizer_base import OptimizerContext
from ..sections.schema import Config, to_values

MakeMethod = Callable[..., training.Method]
"""Takes the settings of a step as keywords. The step calls it as it runs."""


def settings_of(config: Config, steps_per_epoch: int) -> Settings:
    """The numbers that enter the step as tensors, as constants or as functions of the step."""
    train = config.train
    timing = Timing(train.epochs, steps_per_epoch, train.batch_size, train.seed)
    settings = config.schedule.settings(config.optimizer.peak_rate(train.batch_size), timing)
    settings |= config.optimizer.settings()
    if config.is_attacked or config.objective.uses_bounds:
        settings |= config.threat.settings(timing)
        settings |= config.attack.settings(float(config.threat.eps))
    settings |= config.objective.settings(timing)
    settings |= config.perturbation.settings(timing)
    settings |= config.ema.settings(timing)
    return settings


def graph_of(
    config: Config, module: nn.Module, image_shape: tuple[int, ...], world: World
) -> bounds.Graph | None:
    """The model's graph, if the objective uses bounds. A run that can have none is refused."""
    objective, eps = config.objective, float(config.threat.eps)
    if not objective.uses_bounds:
        return None
    obstacles = {
        "threat.others": config.threat.others,
        "augment.size": config.augment.size,
        "augment.min_size": config.augment.min_size,
        "a preconditioner": config.preconditioner.name != "none",
        "execution.recompute": config.execution.recompute,
    }
    for obstacle, is_set in obstacles.items():
        if is_set:
            raise InputError(f"The objective {objective.name} cannot be combined with {obstacle}.")
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    grey = torch.full((1, *image_shape), 0.5, dtype=like.dtype, device=world.device)
    try:
        bounds.check_threat(config.threat.maker(eps)(eps))
        return bounds.trace(module, grey)
    except InputError as error:
        reason = str(error).replace("--method smoothing", "the objective gaussian")
        raise InputError(f"The objective {objective.name} cannot be used. {reason}") from error


def method_of(
    config: Config,
    module: nn.Module,
    graph: bounds.Graph | None,
    image_shape: tuple[int, ...],
    world: World,
) -> MakeMethod:
    _check_combination(config)
    eps = float(config.threat.eps)
    make_threat = config.threat.build()
    make_attack = config.attack.build(config.threat.maker(eps)(eps))
    make_objective = config.objective.build(_objective_context(config, graph, world))
    make_optimizer = config.optimizer.build(
        OptimizerContext(module, image_shape, config.train.batch_size)
    )
    preconditioner = config.preconditioner.build(module, world)
    objective, perturbation, is_attacked = config.objective, config.perturbation, config.is_attacked

    def method(**settings: Any) -> training.Method:
        for_attack = objective.attack_settings(settings)
        threat: Any = make_threat(for_attack) if is_attacked else None
        return training.Method(
            make_objective(make_attack(threat, for_attack), settings),
            make_optimizer(settings),
            perturbation.build(settings, world),
            preconditioner,
            optim.ema(settings["ema_decay"]) if "ema_decay" in settings else None,
        )

    return method


def replays_in(method: MakeMethod, settings: Settings) -> int:
    """How many steps the method takes on each batch."""
    first = {name: value(0) if callable(value) else value for name, value in settings.items()}
    return replays_of(method(**first).objective)


def _objective_context(
    config: Config, graph: bounds.Graph | None, world: World
) -> ObjectiveContext:
    acting = to_values(config)
    options = {}
    for name in AttackOptions._fields:
        if f"attack.{name}" in acting:
            options[name] = acting[f"attack.{name}"]
    return ObjectiveContext(
        config.is_attacked,
        AttackOptions(**options),
        config.augment.splits,
        world,
        config.threat.build(),
        graph,
    )


def _check_combination(config: Config) -> None:
    """Refuse parts that are each valid, but do not go together."""
    objective, attack, threat = config.objective, config.attack, config.threat
    if objective.needs_hard_labels and config.augment.mixes:
        raise InputError(
            f"{objective.name.upper()} needs hard labels, so it cannot follow Mixup or CutMix."
        )
    if objective.takes_own_step and attack.name != "fgsm":
        raise InputError(
            f"The objective {objective.name} takes one step of FGSM, so it needs --attack fgsm, "
            f"and not {attack.name}."
        )
    if objective.needs_random_start and attack.starts_at_image:
        raise InputError(
            f"{objective.name.upper()} has no gradient at the clean image, so its attack needs a "
            "random start."
        )
    if threat.counts_pixels and not attack.projects:
        raise InputError("Under l0 and patch, an attack that does not project changes every pixel.")
    if threat.others and not attack.alternates:
        raise InputError(
            f"{attack.name.capitalize()} cannot alternate between threat models. Use PGD or APGD."
        )
