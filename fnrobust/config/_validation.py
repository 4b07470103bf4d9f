"""The validation of a run, from a configuration with nothing left to "auto"."""

from collections.abc import Sequence

from .. import attacks, data, runs
from ..attacks.annealing import Annealing
from ..attacks.union import worst_of
from ..errors import InputError, check_range
from ..training.objectives.table import is_unlabelled
from ._parts import attack_of, own_part, union_of
from ._schema import ANNEAL, Config
from .layers import to_values


def validation_of(config: Config, source: data.Source) -> runs.Validation | None:
    section = config.validation
    if section.every == 0 or is_unlabelled(config.objective.name):
        if config.schedule.shape == "plateau":
            raise InputError("The plateau schedule follows the validation, which is turned off.")
        return None
    eps = float(config.threat.eps if section.eps is None else section.eps)
    members = union_of(config, eps)
    threats = [build(eps * scale) for build, scale in members]
    attack = None
    if section.attack != "none":
        attack = _attack(config, eps, threats, [scale for _, scale in members])
    return runs.Validation(
        source,
        attack,
        batch_size=int(section.batch_size),
        every=section.every,
        initial=section.initial,
        select=section.select,
        flip=section.flip,
        metrics=None if config.metrics.name == "none" else own_part(config, "metrics.name")(),
        trace=threats[0] if section.trace else None,
        targets=int(section.targets) if attack else 0,
        threats=threats if attack else (),
        closing_images=section.closing_images,
    )


def _attack(
    config: Config, eps: float, threats: Sequence[attacks.ThreatModel], scales: Sequence[float]
) -> attacks.Attack:
    """The attack of each epoch. `scales` are the threat models' radii as multiples of `eps`."""
    section, steps = config.validation, to_values(config).get("validation.steps")
    check_range("validation.steps", steps, at_least=1)
    if section.attack == ANNEAL:
        return Annealing(threats, int(section.steps))
    size = section.step_size
    if size is None and steps:
        size = eps * max(1 / 4, 1.5 / steps)
    build = attack_of(config, "validation.attack", threats[0])
    each = [
        build(threat, steps=steps, step_size=size and size * scale, start="uniform")
        for threat, scale in zip(threats, scales, strict=True)
    ]
    return each[0] if len(each) == 1 else worst_of(each)
