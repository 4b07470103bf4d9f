"""The step's parts and their schedules, from a configuration with nothing left to "auto"."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import attacks, optim, training
from .._errors import InputError, check_range
from .._types import Weights
from ..parallel import World
from ._schema import Config

log = logging.getLogger("fnrobust")

Settings = dict[str, Any]

_THREATS = {"linf": attacks.linf, "l2": attacks.l2, "l1": attacks.l1}
_LOSSES = {"ce": attacks.cross_entropy, "dlr": attacks.dlr, "margin": attacks.margin}
_CLIPS = {"norm": optim.clip_by_norm, "value": optim.clip_by_value, "adaptive": optim.clip_adaptive}


def passes_of(config: Config) -> int:
    """How many batches a step takes."""
    section = config.perturbation
    return (
        2 if section.name.startswith("m-") and not (section.same_batch or section.parallel) else 1
    )


def settings_of(config: Config, steps_per_epoch: int) -> Settings:
    """The numbers that enter the step as tensors, as constants or as functions of the step."""
    train, optimizer = config.train, config.optimizer
    steps, peak = train.epochs * steps_per_epoch, float(optimizer.lr)
    if optimizer.base_batch_size is not None:
        scaling = {"base_batch_size": optimizer.base_batch_size, "power": optimizer.lr_power}
        peak = optim.scale_rate(peak, train.batch_size, optimiser=optimizer.name, **scaling)  # type: ignore[arg-type]
    settings: Settings = {
        "lr": config.schedule.build(peak, train.epochs, steps_per_epoch, train.seed)
    }
    if optimizer.weight_decay:
        settings["weight_decay"] = optimizer.weight_decay
    eps = float(attacks.threat_model(config.threat.norm, config.threat.eps).eps)
    if config.attack.name != "none":
        settings.update(_attack_settings(config, eps, steps_per_epoch))
    if config.objective.name != "adversarial":
        settings["beta"] = config.objective.beta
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


def _attack_settings(config: Config, eps: float, steps_per_epoch: int) -> Settings:
    threat, attack, epochs = config.threat, config.attack, config.train.epochs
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
    if attack.name != "apgd":
        check_range("attack.steps", attack.steps, at_least=1)
        usual = 1.5 / int(attack.steps) if attack.name == "pgd" else 1.0
        size = eps * (usual if attack.step_ratio is None else attack.step_ratio)
        settings["step_size"] = size if attack.step_size is None else attack.step_size
    return settings


def method_of(config: Config, module: nn.Module, world: World) -> Callable[..., training.Method]:
    """The function from settings to a method, which the step calls as it runs."""
    _check_combination(config)
    section = config.optimizer
    params: Weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
    mask = optim.decay_mask(params, section.decay_mask, names=section.no_decay, module=module)
    preconditioner = _preconditioner(config, module, world)
    optimizer, constants = getattr(optim, section.name), _optimizer_constants(config)

    def method(**settings: Any) -> training.Method:
        decay = settings.get("weight_decay", 0.0)
        update = optimizer(settings["lr"], weight_decay=decay, mask=mask, **constants)
        if section.clip is not None:
            update = optim.chain(_CLIPS[section.clip_mode](section.clip), update)
        return training.Method(
            _objective(config, settings),
            update,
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
    if objective.name == "mart" and augment.mixes:
        raise InputError("MART needs hard labels, so it cannot follow Mixup or CutMix.")
    still = attack.start == "none" or (attack.name == "fgsm" and attack.noise == 0)
    if objective.name == "trades" and still:
        raise InputError(
            "TRADES has no gradient at the clean image, so its attack needs a random start."
        )
    if attack.start == "gaussian" and attack.name != "pgd":
        raise InputError(f"The gaussian start is PGD's, and {attack.name} does not have it.")


def _objective(config: Config, settings: Settings) -> training.Objective:
    section, attack = config.objective, config.attack
    if section.loss == "jsd":
        criterion = training.jensen_shannon(splits=config.augment.splits, weight=section.jsd_weight)
    elif section.loss == "bce":
        criterion = training.binary_cross_entropy(threshold=section.bce_threshold)
    else:
        criterion = training.cross_entropy()
    if attack.name == "none":
        return training.standard(criterion=criterion, smoothing=section.smoothing)
    search, mode = _attack(config, settings), attack.training_mode
    if section.name == "mart":
        return training.mart(search, beta=settings["beta"], attack_in_training_mode=mode)
    if section.name == "trades":
        return training.trades(
            search,
            beta=settings["beta"],
            criterion=criterion,
            smoothing=section.smoothing,
            attack_in_training_mode=mode,
        )
    return training.adversarial(
        search,
        criterion=criterion,
        smoothing=section.smoothing,
        attack_loss=_LOSSES[attack.loss],
        soft_labels=attack.soft_labels,
        targeted=attack.targeted,
        attack_in_training_mode=mode,
        clean_pass=section.clean_pass,
    )


def _attack(config: Config, settings: Settings) -> attacks.Attack:
    section, threat = config.attack, _THREATS[config.threat.norm](settings["eps"])
    if section.name == "apgd":
        return attacks.apgd(threat, steps=int(section.steps), random_start=section.start != "none")
    size = settings["step_size"]
    if section.name == "pgd":
        return attacks.pgd(threat, steps=int(section.steps), step_size=size, start=section.start)
    noise = 0.0 if section.start == "none" else section.noise
    return attacks.fgsm(threat, step_size=size, noise=noise, project=section.project)


def _optimizer_constants(config: Config) -> dict[str, Any]:
    section = config.optimizer
    constants: dict[str, Any] = {"betas": section.betas, "eps": section.eps}
    if section.name in ("sgd", "rmsprop"):
        constants["momentum"] = section.momentum
    if section.name == "sgd":
        constants["nesterov"] = section.nesterov
    return {name: value for name, value in constants.items() if value is not None}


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
