"""Threat models, attacks, objectives, optimisers and metrics, by name or from a factory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .. import attacks, optim
from ..attacks.union import split_threats
from ..errors import InputError, check_range, unknown
from ..plugins import call_factory, is_factory, load_factory
from ._keywords import check_kinds, spare_keywords
from ._schema import PARTS, TRAINING_ATTACKS, Config
from .layers import to_values

Part = Callable[..., Any]

_WANTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "threat.norm": ("an attacks.ThreatModel", lambda part: isinstance(part, attacks.ThreatModel)),
    "attack.name": ("an attack", callable),
    "validation.attack": ("an attack", callable),
    "optimizer.name": ("an optim.Transform", lambda part: isinstance(part, optim.Transform)),
    "metrics.name": ("a function of a model and a batch", callable),
}


def factories_of(config: Config) -> dict[str, tuple[str, Mapping[str, Any]]]:
    """The user's own parts that act, each with its keywords, by the option that names it."""
    values = to_values(config)
    return {
        k: (values[k], values[table]) for k, table in PARTS.items() if is_factory(values.get(k))
    }


def options_of(config: Config, key: str, factory: Part | None = None) -> dict[str, Any]:
    """The `options` table of a part. A named part refuses those that its factory does not take."""
    values = to_values(config)
    options = values.get(PARTS[key], {})
    for name in () if is_factory(values.get(key)) else options:
        if name not in (spare := spare_keywords(key, values[key])):
            raise unknown(f"entry of {PARTS[key]},", name, spare)
    if factory is not None:
        check_kinds(PARTS[key], options, factory)
    return options


def own_part(config: Config, key: str, *sample: Any) -> Part:
    """A user's factory with its keywords, once it has made the right kind of thing from `sample`.

    The result reads no file, so a compiled step can call it.
    """
    name, options = factories_of(config)[key]
    wanted, is_right = _WANTED[key]
    if not is_right(part := call_factory(name, *sample, options=options)):
        raise InputError(f"{name} must return {wanted}, but gave {type(part).__name__}.")
    if not sample:
        return lambda: part
    factory = load_factory(name)
    return lambda argument: factory(argument, **options)


def threat_of(config: Config, eps: float) -> Callable[[Any], attacks.ThreatModel]:
    """From a radius, which may be a tensor, to the threat model. It is checked at `eps`."""
    if is_factory(norm := config.threat.norm):
        return own_part(config, "threat.norm", eps)
    attacks.threat_model(norm, eps)
    build, options = attacks.THREAT_MODELS[norm].build, options_of(config, "threat.norm")
    return lambda radius: build(radius, **options)


def union_of(
    config: Config, eps: float
) -> list[tuple[Callable[[Any], attacks.ThreatModel], float]]:
    """`threat_of` for each threat model of the run, with its radius as a multiple of the first."""
    members, first = [(threat_of(config, eps), 1.0)], float(config.threat.eps)
    for norm, radius in split_threats(config.threat.others) if config.threat.others else ():
        if is_factory(norm):
            raise InputError(f"A threat model of your own, such as {norm}, must come first.")
        other = attacks.threat_model(norm, radius)
        check_range("Each radius of a union", min(first, float(other.eps)), above=0)
        members.append((attacks.THREAT_MODELS[other.norm].build, float(other.eps) / first))
    return members


def attack_of(config: Config, key: str, sample: attacks.ThreatModel) -> Part:
    """`build(threat, **settings)` for the attack that `key` names, which takes what it knows."""
    if is_factory(name := to_values(config)[key]):
        own = own_part(config, key, sample)
        return lambda threat, **settings: own(threat)
    row = TRAINING_ATTACKS[name]
    train, known, options = row.train, tuple(row.options), options_of(config, key, row.train)
    assert train is not None
    return lambda threat, **settings: train(
        threat, **{k: v for k, v in settings.items() if k in known}, **options
    )
