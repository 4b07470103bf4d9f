"""The step's parts and their schedules, from a configuration with nothing left to "auto"."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import attacks, models, optim, training
from ..attacks.union import Alternating
from ..errors import InputError, check_range
from ..optim.table import OPTIMIZERS
from ..parallel import World
from ..plugins import call_factory, is_factory
from ..training.objectives.remembering import replays_of
from ..training.objectives.table import OBJECTIVES, built_once
from ..tree.types import Weights
from ._parts import attack_of, options_of, own_part, union_of
from ._schema import Config
from .layers import to_values

log = logging.getLogger("fnrobust")

Settings = dict[str, Any]

_CLIPS = {"norm": optim.clip_by_norm, "value": optim.clip_by_value, "adaptive": optim.clip_adaptive}


def passes_of(config: Config) -> int:
    """How many batches a step takes."""
    section = config.perturbation
    return (
        2 if section.name.startswith("m-") and not (section.same_batch or section.parallel) else 1
    )


def settings_of(config: Config, steps_per_epoch: int) -> Settings:
    """The numbers that enter the step as tensors, as constants or as functions of the step."""
    train, optimizer, acting = config.train, config.optimizer, to_values(config)
    steps, peak = train.epochs * steps_per_epoch, float(optimizer.lr)
    if optimizer.base_batch_size is not None:
        peak = optim.scale_rate(
            peak,
            train.batch_size,
            base_batch_size=optimizer.base_batch_size,
            optimiser="sgd" if is_factory(optimizer.name) else optimizer.name,
            power=optimizer.lr_power,
        )
    settings: Settings = {
        "lr": config.schedule.build(peak, train.epochs, steps_per_epoch, train.seed)
    }
    if acting.get("optimizer.weight_decay"):
        settings["weight_decay"] = optimizer.weight_decay
    if config.attack.name != "none":
        settings.update(_attack_settings(config, steps_per_epoch))
    if "objective.beta" in acting:
        settings["beta"] = config.objective.beta
    if (row := OBJECTIVES.get(config.objective.name)) and "progress" in row.keywords:
        settings["progress"] = lambda step: step / steps
    if (noise := config.perturbation).name != "none":
        check_range("perturbation.delay, a fraction of the run,", noise.delay, at_least=0, below=1)
        start = {"sam": noise.rho, "awp": noise.gamma}.get(noise.name, noise.sigma)
        end = start if noise.final_sigma is None else noise.final_sigma
        delay = min(round(noise.delay * train.epochs), train.epochs - 1) * steps_per_epoch
        settings["noise"] = optim.noise_schedule(start, end, steps=steps, delay=delay)
    if (ema := config.ema).decay is not None:
        check_range("ema.warmup, a fraction of the run,", ema.warmup, at_least=0, at_most=1)
        settings["ema_decay"] = optim.ema_schedule(
            ema.decay,
            ema.kind,
            epochs=train.epochs,
            steps_per_epoch=steps_per_epoch,
            batch_size=train.batch_size,
            every=ema.every,
            warmup_steps=round(ema.warmup * steps),
        )
    return settings


def replays_in(method: Callable[..., training.Method], settings: Settings) -> int:
    """How many steps the method takes on each batch."""
    first = {name: value(0) if callable(value) else value for name, value in settings.items()}
    return replays_of(method(**first).objective)


def _attack_settings(config: Config, steps_per_epoch: int) -> Settings:
    threat, attack, epochs = config.threat, config.attack, config.train.epochs
    eps, acting = float(threat.eps), to_values(config)
    check_range("threat.ramp, a fraction of the run,", threat.ramp, at_least=0, at_most=1)
    check_range("threat.delay", threat.delay, at_least=0, at_most=threat.ramp)
    if threat.schedule != "constant" and round(threat.ramp * epochs) == 0:
        log.warning("threat.ramp rounds to 0 of %d epochs, so the radius starts full.", epochs)
    settings: Settings = {
        "eps": optim.radius_schedule(
            eps,
            threat.schedule,
            steps_per_epoch=steps_per_epoch,
            ramp_epochs=round(threat.ramp * epochs),
            zero_epochs=round(threat.delay * epochs),
        )
    }
    if threat.others:
        settings["turn"] = lambda step: float(step % (1 + len(threat.others)))
    if "attack.step_size" in acting:
        check_range("attack.steps", attack.steps, at_least=1)
        usual = 1.5 / int(attack.steps) if "attack.steps" in acting else 1.0
        size = eps * (usual if attack.step_ratio is None else attack.step_ratio)
        settings["step_size"] = size if attack.step_size is None else attack.step_size
    return settings


def method_of(config: Config, module: nn.Module, world: World) -> Callable[..., training.Method]:
    """The function from settings to a method, which the step calls as it runs."""
    _check_combination(config)
    attack, objective = _attack(config), _objective(config, world)
    optimizer, preconditioner = _optimizer(config, module), _preconditioner(config, module, world)

    def method(**settings: Any) -> training.Method:
        return training.Method(
            objective(attack(settings), settings),
            optimizer(settings),
            _perturbation(config, settings.get("noise"), world),
            preconditioner,
            optim.ema(settings["ema_decay"]) if "ema_decay" in settings else None,
        )

    return method


def _check_combination(config: Config) -> None:
    objective, attack, augment = config.objective, config.attack, config.augment
    if objective.loss == "jsd" and augment.splits < 2:
        raise InputError(
            "The JSD loss compares views of an image: set augment.splits to 2 or more."
        )
    row, name = OBJECTIVES.get(objective.name), objective.name.upper()
    if row and row.hard_labels and augment.mixes:
        raise InputError(f"{name} needs hard labels, so it cannot follow Mixup or CutMix.")
    if row and row.own_step and attack.name != "fgsm":
        raise InputError(
            f"The objective {objective.name} takes one step of FGSM, so it needs --attack fgsm, "
            f"and not {attack.name}."
        )
    if row and row.random_start and (attack.start == "none" or attack.noise == 0):
        raise InputError(
            f"{name} has no gradient at the clean image, so its attack needs a random start."
        )
    norms = [config.threat.norm, *(text.partition(":")[0] for text in config.threat.others)]
    kinds = (attacks.THREAT_MODELS.get(norm.strip().lower()) for norm in norms)
    bounded = attack.project and getattr(attacks.ATTACKS.get(attack.name), "bounded", True)
    if not bounded and any(kind and kind.whole for kind in kinds):
        raise InputError("Under l0 and patch, an attack that does not project changes every pixel.")
    if attack.name == "square" and config.threat.others:
        raise InputError("Square cannot alternate between threat models. Use PGD or APGD.")
    if attack.start == "gaussian" and attack.name != "pgd":
        raise InputError(f"The gaussian start is PGD's, and {attack.name} does not have it.")


def _attack(config: Config) -> Callable[[Settings], attacks.Attack]:
    section, eps = config.attack, float(config.threat.eps)
    if section.name == "none":
        return lambda settings: _unattacked
    members = tuple(union_of(config, eps))
    first = members[0][0]
    build = attack_of(config, "attack.name", first(eps))
    fixed = {name: getattr(section, name) for name in ("steps", "start", "noise", "project")}

    def attack(settings: Settings) -> attacks.Attack:
        radius, turn = settings["eps"], settings.get("turn")
        threat = first(radius) if turn is None else Alternating(radius, members, turn)
        return build(threat, step_size=settings.get("step_size"), **fixed)

    return attack


def _unattacked(score: attacks.Score, x: Tensor, key: Tensor) -> Tensor:
    return x


def _objective(config: Config, world: World) -> Callable[[Any, Settings], Any]:
    section, attack = config.objective, config.attack
    if is_factory(section.name):
        options = options_of(config, "objective.name")
        own = built_once(lambda search: call_factory(section.name, search, options=options))
        return lambda search, settings: own(search)
    if section.loss == "jsd":
        criterion = training.jensen_shannon(splits=config.augment.splits, weight=section.jsd_weight)
    elif section.loss == "bce":
        criterion = training.binary_cross_entropy(threshold=section.bce_threshold)
    else:
        criterion = training.cross_entropy()
    if attack.name == "none":
        standard = training.standard(criterion=criterion, smoothing=section.smoothing)
        return lambda search, settings: standard
    offered = {
        "criterion": criterion,
        "smoothing": section.smoothing,
        "clean_pass": section.clean_pass,
        "attack_loss": attacks.LOSSES[attack.loss],
        "soft_labels": attack.soft_labels,
        "targeted": attack.targeted,
        "attack_in_training_mode": attack.training_mode,
        "smoothed_attack": to_values(config).get("attack.smoothed", False),
        "world": world,
    }
    row = OBJECTIVES[section.name]
    options = options_of(config, "objective.name", row.factory)
    factory, fixed = row.factory, {k: v for k, v in offered.items() if k in row.keywords} | options
    if row.own_step:
        return lambda search, settings: factory(
            search.threat, **fixed, **_picked(settings, "step_size", "progress")
        )
    return lambda search, settings: factory(search, **fixed, **_picked(settings, "beta"))


def _optimizer(config: Config, module: nn.Module) -> Callable[[Settings], optim.Transform]:
    section, fixed = config.optimizer, {}
    if is_factory(section.name):
        factory = own_part(config, "optimizer.name", float(section.lr))
    else:
        row = OPTIMIZERS[section.name]
        params: Weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        offered = {k: getattr(section, k) for k in ("momentum", "nesterov", "betas", "eps")}
        offered["mask"] = optim.decay_mask(
            params, section.decay_mask, names=section.no_decay, module=module
        )
        offered["hidden"] = _hidden(config, module) if "hidden" in row.keywords else None
        fixed = {k: v for k, v in offered.items() if k in row.keywords and v is not None}
        factory, fixed = row.factory, fixed | options_of(config, "optimizer.name", row.factory)

    def optimizer(settings: Settings) -> optim.Transform:
        update = factory(settings["lr"], **fixed, **_picked(settings, "weight_decay"))
        if section.clip is None:
            return update
        return optim.chain(_CLIPS[section.clip_mode](section.clip), update)

    return optimizer


def _hidden(config: Config, module: nn.Module) -> list[str]:
    settled: Any = config.data
    return models.hidden_weights(module, (settled.channels, *settled.size))


def _picked(settings: Settings, *names: str) -> Settings:
    return {name: settings[name] for name in names if name in settings}


def _perturbation(config: Config, size: Any, world: World) -> optim.Perturbation | None:
    section = config.perturbation
    if section.name == "none":
        return None
    if section.name == "sam":
        return optim.sam(size, adaptive=section.adaptive)
    if section.name == "awp":
        return optim.awp(size)
    eta = section.eta if section.name.endswith("arwp") else 0.0
    if not section.name.startswith("m-"):
        return optim.arwp(size, eta=eta, beta=section.beta)
    return optim.mixed_rwp(
        size,
        eta=eta,
        beta=section.beta,
        mix=section.mix,
        same_batch=section.same_batch,
        world=world if section.parallel else None,
    )


def _preconditioner(config: Config, module: nn.Module, world: World) -> optim.Preconditioner | None:
    section = config.preconditioner
    if section.name == "none":
        return None
    names = ["damping", "period", "alpha", "sua", "constrain_norm"]
    names.append("pi" if section.name == "kfac" else "running_average")
    options = {name: getattr(section, name) for name in names}
    return getattr(optim, section.name)(module, world=world, **options)
