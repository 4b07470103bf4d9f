"""When each option acts. One that would not is refused, or dropped if it was only inherited."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..optim.rates import READ_BY
from ..plugins import is_factory
from ..training.objectives.table import OBJECTIVES, is_unlabelled
from ._keywords import KEYWORDS, spare_keywords


class Condition(NamedTuple):
    """An option acts only if `holds` is true of the values of the options in `on`."""

    on: tuple[str, ...]
    holds: Callable[..., bool]
    wording: str

    def is_met(self, values: Mapping[str, Any]) -> bool:
        return self.holds(*(values[key] for key in self.on))


def _where(key: str, holds: Callable[[Any], bool], wording: str) -> Condition:
    return Condition((key,), holds, f"{key} {wording}")


def _one_of(key: str, *values: Any) -> Condition:
    listed = " or ".join(str(value).lower() for value in values)
    return _where(key, lambda value: value in values, f"is {listed}")


def _set(*keys: str) -> Condition:
    def holds(*values: Any) -> bool:
        return any(value and value != "none" for value in values)

    return Condition(keys, holds, f"{' or '.join(keys)} is set")


def _own_or(key: str, names: Collection[str]) -> Condition:
    listed = " or ".join([*names, "a factory"])
    return _where(key, lambda value: is_factory(value) or value in names, f"is {listed}")


def _taking(key: str, keyword: str) -> Condition:
    """The part that `key` names has this keyword, as its row in the library's table says."""
    return _one_of(key, *(name for name, taken in KEYWORDS[key].items() if keyword in taken))


def _with_options(key: str) -> Condition:
    return _own_or(key, [name for name in KEYWORDS.get(key, ()) if spare_keywords(key, name)])


_RANDOM = ("rwp", "arwp", "m-rwp", "m-arwp")
_MIXING = _set("augment.mixup", "augment.cutmix", "augment.cutmix_sides")
_ATTACKED = _set("attack.name")
_OBJECTIVE_ACTS = Condition(
    ("attack.name", "objective.name"),
    lambda attack, objective: attack != "none" or is_factory(objective),
    "attack.name is set, or objective.name is a factory",
)
_GIVEN_ATTACK = _own_or("objective.name", [k for k, row in OBJECTIVES.items() if not row.own_step])
_NAMED_OPTIMIZER = _where("optimizer.name", lambda name: not is_factory(name), "is no factory")
_AVERAGED = _where("ema.decay", lambda decay: decay is not None, "is set")
_LABELLED = _where("objective.name", lambda name: not is_unlabelled(name), "reads labels")
_VALIDATED = Condition(
    ("validation.every", "objective.name"),
    lambda every, objective: bool(every) and not is_unlabelled(objective),
    "validation.every is set, and objective.name reads labels",
)

# An option comes after those that it depends on.
_TABLE: list[tuple[str, str, Condition]] = [
    ("data", "val val_size hold_out stratified second label_noise", _LABELLED),
    ("data", "hold_out stratified", _where("data.val", lambda val: val is None, "is not set")),
    ("data", "crop_mode", _one_of("data.squash", False)),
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
    ("model", "lora_on", _set("model.lora")),
    ("threat", "schedule", _ATTACKED),
    ("threat", "ramp delay", _one_of("threat.schedule", "linear", "sine")),
    ("threat", "options", _with_options("threat.norm")),
    ("objective", "name", _OBJECTIVE_ACTS),
    ("objective", "clean_pass", _ATTACKED),
    ("objective", "options", _with_options("objective.name")),
    ("objective", "beta", _taking("objective.name", "beta")),
    ("objective", "clean_pass", _taking("objective.name", "clean_pass")),
    ("objective", "loss", _taking("objective.name", "criterion")),
    ("objective", "smoothing", _taking("objective.name", "smoothing")),
    ("objective", "bce_threshold", _one_of("objective.loss", "bce")),
    ("objective", "jsd_weight", _one_of("objective.loss", "jsd")),
    ("attack", "loss targeted soft_labels training_mode", _ATTACKED),
    ("attack", "loss", _taking("objective.name", "attack_loss")),
    ("attack", "targeted", _taking("objective.name", "targeted")),
    ("attack", "soft_labels", _taking("objective.name", "soft_labels")),
    ("attack", "smoothed", _ATTACKED),
    ("attack", "smoothed", _taking("objective.name", "smoothed_attack")),
    ("attack", "smoothed", _set("objective.smoothing")),
    ("attack", "smoothed", _one_of("attack.loss", "ce")),
    ("attack", "smoothed", _one_of("attack.targeted", False)),
    ("attack", "start noise project", _GIVEN_ATTACK),
    ("attack", "training_mode", _taking("objective.name", "attack_in_training_mode")),
    ("attack", "options", _with_options("attack.name")),
    *[("attack", n, _taking("attack.name", n)) for n in ("start", "steps", "noise", "project")],
    ("attack", "step_size step_ratio", _taking("attack.name", "step_size")),
    ("attack", "noise", _set("attack.start")),
    ("optimizer", "options", _with_options("optimizer.name")),
    ("optimizer", "lr_power", _set("optimizer.base_batch_size")),
    ("optimizer", "weight_decay decay_mask no_decay", _NAMED_OPTIMIZER),
    ("optimizer", "decay_mask no_decay", _set("optimizer.weight_decay")),
    ("optimizer", "no_decay", _one_of("optimizer.decay_mask", "name")),
    *[
        ("optimizer", name, _taking("optimizer.name", name))
        for name in ("momentum", "nesterov", "betas", "eps")
    ],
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
    ("ema", "kind every warmup", _AVERAGED),
    ("validation", "batch_size attack steps step_size eps select flip trace initial", _VALIDATED),
    ("validation", "targets closing_images", _VALIDATED),
    ("validation", "eps trace targets closing_images", _set("validation.attack")),
    ("validation", "trace", _where("threat.others", lambda others: not others, "is not set")),
    ("validation", "options", _VALIDATED),
    ("validation", "options", _with_options("validation.attack")),
    ("validation", "steps", _taking("validation.attack", "steps")),
    ("validation", "step_size", _taking("validation.attack", "step_size")),
    ("metrics", "name", _VALIDATED),
    ("metrics", "options", _with_options("metrics.name")),
    ("execution", "ema_on_cpu", _AVERAGED),
    ("execution", "attack_precision", _ATTACKED),
    ("execution", "attack_precision", _where("objective.name", "free".__ne__, "is not free")),
    ("output", "project", _where("output.trackers", lambda names: "wandb" in names, "has wandb")),
    ("output", "keep_best", _VALIDATED),
]

CONDITIONS = [
    (f"{section}.{name}", condition)
    for section, names, condition in _TABLE
    for name in names.split()
]

OFF = {"objective.smoothing": 0.0, "attack.smoothed": False, "validation.closing_images": 0}
"""Values that ask for nothing to be done, and so hold also where their option is idle."""

RIVALS = [
    ("attack.step_size", "attack.step_ratio"),
    ("data.repeats", "data.epoch_size"),
    ("model.pretrained", "model.weights"),
]
"""Two ways to set one thing. The later replaces the earlier."""

TIED = {
    "attack.name": tuple(
        f"attack.{name}" for name in ("steps", "step_size", "step_ratio", "start", "options")
    ),
    "threat.norm": ("threat.eps", "validation.eps"),
    "data.source": (
        "data.size",
        "data.crop_fraction",
        "data.epoch_size",
        "data.val_size",
    ),
    "model.name": ("model.pretrained",),
    "optimizer.name": ("optimizer.options",),
}
"""What a recipe chose to suit one option, and gives up when that option is overridden."""
