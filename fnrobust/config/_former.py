"""What options meant in files of the first format, so that those keep their meaning."""

from typing import Any

FORMER_DEFAULTS: dict[str, Any] = {
    "attack.smoothed": False,
    "objective.smoothing": 0.0,
    "optimizer.name": "adamw",
    "optimizer.weight_decay": 0.01,
    "validation.attack": "pgd",
    "validation.steps": 10,
    "validation.targets": 0,
}
"""The defaults under any file that says `format_version = 1`."""

FORMER_BEHAVIOUR: dict[str, Any] = {
    "data.guess": True,
    "data.hold_out": False,
    "data.stratified": False,
    "data.crop_mode": "center",
    "model.frozen_statistics": "update",
    "model.lora_on": "calls",
}
"""What runs did before these options existed. It holds under such a file that a run wrote."""

GUESSED = ("data.size", "data.crop_fraction", "data.interpolation", "data.channels")
"""Such a run settled these by other rules, so it keeps its own values when it resumes."""

FORMER_RECIPES: dict[str, Any] = {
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
"""Values that some recipe once gave. A run that has one keeps it when it resumes."""

_OF_A_RUN = {"train.seed", "data.crop_fraction", "execution.timeout", "output.save_minutes"}
"""Among the options that every run has recorded, some that no one would write out together."""


def defaults_under(values: dict[str, Any]) -> dict[str, Any]:
    """The defaults on which a file of the first format with these values relied."""
    if values.keys() >= _OF_A_RUN:
        return FORMER_DEFAULTS | FORMER_BEHAVIOUR
    return FORMER_DEFAULTS
