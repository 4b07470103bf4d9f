"""Configurations and plans of sweeps that earlier releases stored, as today's plain data.

Values are under their dotted names. Format 2 of a configuration has other defaults than format 1,
so an older file brings those defaults along. A run that began under them keeps them when the
command that began it is repeated.
"""

from collections.abc import Mapping
from typing import Any

Values = dict[str, Any]

CONFIG_VERSION = 2

SWEEP_PLAN_VERSION = 2

_FORMER_DEFAULTS: dict[str, Any] = {
    "attack.smoothed": False,
    "execution.attack_precision": "same",
    "objective.smoothing": 0.0,
    "optimizer.name": "adamw",
    "optimizer.weight_decay": 0.01,
    "validation.attack": "pgd",
    "validation.steps": 10,
    "validation.targets": 0,
}
"""The defaults under any file of format 1."""

_FORMER_BEHAVIOUR: dict[str, Any] = {
    "data.guess": True,
    "data.hold_out": False,
    "data.stratified": False,
    "data.crop_mode": "center",
    "model.frozen_statistics": "update",
    "model.lora_on": "calls",
}
"""What runs did before these options existed. It holds under a format 1 file that a run wrote."""

_FORMER_RECIPES: dict[str, Any] = {
    "train.batch_size": 96,
    "train.epochs": 25,
    "data.hold_out": False,
    "model.name": "wrn_28_10",
    "model.options": {},
    "model.bn_momentum": None,
    "execution.part_size": None,
    "attack.training_mode": False,
    "objective.clean_pass": False,
    "optimizer.nesterov": False,
    "optimizer.clip": 5.0,
    "optimizer.weight_decay": 1.0,
    "perturbation.delay": 0.05,
    "schedule.advance": "step",
    "schedule.milestones": (0.5, 0.75),
    "schedule.warmup": 20 / 300,
    "schedule.warmup_factor": 0.0,
    "validation.initial": False,
    "validation.select": "robust_accuracy",
}
"""Values that some recipe once gave."""

_WRITTEN_BY_A_RUN = {"train.seed", "data.crop_fraction", "execution.timeout", "output.save_minutes"}
"""Every run has recorded these options, and nobody would type them all."""

_GEOMETRY = ("data.size", "data.crop_fraction", "data.interpolation", "data.channels")


def upgrade_config(values: Mapping[str, Any], version: int) -> tuple[Values, Values]:
    """A file's values under today's options, and the defaults of its time that have changed."""
    defaults: Values = {}
    if version == 1:
        defaults |= _FORMER_DEFAULTS
        if values.keys() >= _WRITTEN_BY_A_RUN:
            defaults |= _FORMER_BEHAVIOUR
    return _without_squash(values), defaults


def upgrade_sweep_plan(plan: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a `sweep.json`. Format 1 had no layers of defaults."""
    layers = [
        {"is_default": False, **layer, "values": _without_squash(layer["values"])}
        for layer in plan["layers"]
    ]
    axes = {}
    for name, axis in plan["axes"].items():
        axes[name] = {text: _without_squash(values) for text, values in axis.items()}
    return {**plan, "layers": layers, "axes": axes}


def former_defaults_in(stored: Mapping[str, Any]) -> Values:
    """Those of a run's values that were once the defaults."""
    return _shared_with(stored, _FORMER_DEFAULTS | _FORMER_BEHAVIOUR)


def former_recipe_values_in(stored: Mapping[str, Any]) -> Values:
    """Those of a run's values that a recipe once gave."""
    return _shared_with(stored, _FORMER_RECIPES)


def former_geometry_in(stored: Mapping[str, Any]) -> Values:
    """The size and the crop of a run's images, if the run settled them by former rules."""
    if not stored.get("data.guess"):
        return {}
    return {key: stored[key] for key in _GEOMETRY if key in stored}


def _shared_with(stored: Mapping[str, Any], former: Values) -> Values:
    return {key: value for key, value in former.items() if key in stored and stored[key] == value}


def _without_squash(values: Mapping[str, Any]) -> Values:
    """`data.squash = true` was another way to write `data.crop_mode = "squash"`."""
    upgraded = dict(values)
    if isinstance(upgraded.get("data.squash"), bool) and upgraded.pop("data.squash"):
        upgraded["data.crop_mode"] = "squash"
    return upgraded
