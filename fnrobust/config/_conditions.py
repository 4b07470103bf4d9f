"""When each option acts. One that would not is refused, or dropped if it was only inherited."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..optim._rates import READ_BY


class Condition(NamedTuple):
    """An option acts only if `holds` is true of the value of one of the options in `on`."""

    on: tuple[str, ...]
    holds: Callable[[Any], bool]
    wording: str


def _where(key: str, holds: Callable[[Any], bool], wording: str) -> Condition:
    return Condition((key,), holds, f"{key} {wording}")


def _one_of(key: str, *values: Any) -> Condition:
    listed = " or ".join(str(value).lower() for value in values)
    return _where(key, lambda value: value in values, f"is {listed}")


def _set(*keys: str) -> Condition:
    return Condition(
        keys, lambda value: bool(value) and value != "none", f"{' or '.join(keys)} is set"
    )


_RANDOM = ("rwp", "arwp", "m-rwp", "m-arwp")
_MOMENTS = ("adam", "adamw", "lamb", "adabelief", "radam", "nadam")
_MIXING = _set("augment.mixup", "augment.cutmix", "augment.cutmix_sides")
_ATTACKED = _set("attack.name")
_ADVERSARIAL = _one_of("objective.name", "adversarial")
_VALIDATED = _set("validation.every")

# An option comes after those that it depends on.
_TABLE: list[tuple[str, str, Condition]] = [
    ("data", "ratio", _set("data.second")),
    ("data", "noise_kind", _set("data.label_noise")),
    ("augment", "crop_area crop_aspect", _set("augment.resized_crop")),
    ("augment", "interpolation", _set("augment.resized_crop", "augment.policy")),
    ("augment", "fill", _set("augment.policy", "augment.cutout")),
    ("augment", "cutout_size", _set("augment.cutout")),
    ("augment", "erase_count erase_fill erase_clean_split", _set("augment.erase")),
    ("augment", "erase_clean_split", _where("augment.splits", lambda n: n > 1, "is 2 or more")),
    ("augment", "mix_probability mix_mode mix_off_epoch", _MIXING),
    ("augment", "cutmix_share", _set("augment.mixup")),
    ("augment", "cutmix_share", _set("augment.cutmix", "augment.cutmix_sides")),
    ("augment", "magnitude_std", _one_of("augment.policy", "randaugment", "randaugment-original")),
    ("augment", "operations", _where("augment.policy", lambda p: "rand" in p, "is a RandAugment")),
    (
        "augment",
        "magnitude",
        Condition(
            ("augment.policy",),
            lambda policy: policy.startswith(("rand", "augmix")),
            "augment.policy is a RandAugment or augmix",
        ),
    ),
    ("model", "new_head", _set("model.weights")),
    ("threat", "schedule", _ATTACKED),
    ("threat", "ramp delay", _one_of("threat.schedule", "linear", "sine")),
    ("objective", "name clean_pass", _ATTACKED),
    ("objective", "beta", _one_of("objective.name", "trades", "mart")),
    ("objective", "clean_pass", _ADVERSARIAL),
    ("objective", "loss smoothing", _one_of("objective.name", "adversarial", "trades")),
    ("objective", "bce_threshold", _one_of("objective.loss", "bce")),
    ("objective", "jsd_weight", _one_of("objective.loss", "jsd")),
    ("attack", "start loss targeted soft_labels training_mode", _ATTACKED),
    ("attack", "loss targeted soft_labels", _ADVERSARIAL),
    ("attack", "steps", _one_of("attack.name", "pgd", "apgd")),
    ("attack", "step_size step_ratio", _one_of("attack.name", "fgsm", "pgd")),
    ("attack", "noise project", _one_of("attack.name", "fgsm")),
    ("attack", "noise", _set("attack.start")),
    ("optimizer", "lr_power", _set("optimizer.base_batch_size")),
    ("optimizer", "decay_mask no_decay", _set("optimizer.weight_decay")),
    ("optimizer", "no_decay", _one_of("optimizer.decay_mask", "name")),
    ("optimizer", "momentum", _one_of("optimizer.name", "sgd", "rmsprop")),
    ("optimizer", "nesterov", _one_of("optimizer.name", "sgd")),
    ("optimizer", "betas", _one_of("optimizer.name", *_MOMENTS, "lion")),
    ("optimizer", "eps", _one_of("optimizer.name", *_MOMENTS, "rmsprop")),
    ("optimizer", "clip_mode", _set("optimizer.clip")),
    *[("schedule", name, _one_of("schedule.shape", *shapes)) for name, shapes in READ_BY.items()],
    ("schedule", "warmup_shape warmup_rate warmup_factor overlap_warmup", _set("schedule.warmup")),
    ("schedule", "noise_std noise_limit", _set("schedule.noise")),
    ("perturbation", "delay", _set("perturbation.name")),
    ("perturbation", "sigma final_sigma", _one_of("perturbation.name", *_RANDOM)),
    ("perturbation", "eta beta", _one_of("perturbation.name", "arwp", "m-arwp")),
    ("perturbation", "mix same_batch parallel", _one_of("perturbation.name", "m-rwp", "m-arwp")),
    ("perturbation", "rho adaptive", _one_of("perturbation.name", "sam")),
    ("perturbation", "gamma", _one_of("perturbation.name", "awp")),
    ("preconditioner", "damping period alpha sua constrain_norm", _set("preconditioner.name")),
    ("preconditioner", "pi", _one_of("preconditioner.name", "kfac")),
    ("preconditioner", "running_average", _one_of("preconditioner.name", "ekfac")),
    ("ema", "kind every warmup", _where("ema.decay", lambda decay: decay is not None, "is set")),
    ("validation", "batch_size attack steps step_size eps select flip trace initial", _VALIDATED),
    ("validation", "steps eps trace", _set("validation.attack")),
    ("validation", "step_size", _one_of("validation.attack", "pgd")),
    ("output", "project", _where("output.trackers", lambda names: "wandb" in names, "has wandb")),
    ("output", "keep_best", _VALIDATED),
]

CONDITIONS = [
    (f"{section}.{name}", condition)
    for section, names, condition in _TABLE
    for name in names.split()
]

RIVALS = [
    ("attack.step_size", "attack.step_ratio"),
    ("data.repeats", "data.epoch_size"),
    ("model.pretrained", "model.weights"),
]
"""Two ways to set one thing. The later replaces the earlier."""

TIED = {
    "attack.name": ("attack.steps", "attack.step_size", "attack.step_ratio", "attack.start"),
    "threat.norm": ("threat.eps", "validation.eps"),
    "data.source": ("data.size", "data.crop_fraction", "data.epoch_size", "data.val_size"),
    "model.name": ("model.options", "model.pretrained"),
}
"""What a recipe chose to suit one option, and gives up when that option is overridden."""
