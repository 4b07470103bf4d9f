"""From a configuration to an experiment. Every "auto" is settled here, and then recorded."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from .. import attacks, data, models, runs
from ..data.layout import SAMPLE
from ..data.transforms.preprocess import crop_mode_of
from ..errors import InputError, check_range, choose
from ..models.door import OtherChannels
from ..models.published.hub import is_hub
from ..optim.table import OPTIMIZERS
from ..parallel import World, pick_device
from ..plugins import is_factory, pin
from ..plugins.load import absolute
from ..runs.experiment import is_object
from ..training.objectives.table import OBJECTIVES, is_unlabelled
from ._data import open_second, open_splits, opening_options, preprocess_of, recorded_data
from ._execution import execution_of, settled_execution
from ._method import method_of, passes_of, replays_in, settings_of
from ._model import find_initial_model, implied_values, initial_model, with_own_labels
from ._parts import factories_of, union_of
from ._record import recorded
from ._resume import inherited, saved_layers
from ._schema import ANNEAL, PARTS, TRAINING_ATTACKS, Config
from ._trust import check_trust
from ._validation import validation_of
from ._values import options
from .layers import Values, as_written, to_values, updated

_SMALL_SIDE = 64
_PATHS = ("data.source", "data.val", "data.second", "model.weights")

_VALUES = {
    "train.seed",
    "data.label_noise",
    "threat.eps",
    "attack.step_size",
    "attack.step_ratio",
    "objective.beta",
    "optimizer.lr",
    "optimizer.weight_decay",
    "perturbation.sigma",
    "perturbation.final_sigma",
    "perturbation.rho",
    "perturbation.gamma",
    "ema.decay",
}
"""Options that reach the step only as values, so that runs which differ in them share a graph."""


@dataclass
class Shared:
    """What the members of a sweep share: open data, and methods that differ only in values.

    Attributes:
        model, images: The Python objects for which a configuration holds only a description.
        names_model: The user chose the model's name, even if that is the default.
    """

    things: dict[str, Any] = field(default_factory=dict)
    model: nn.Module | None = None
    images: Any = None
    names_model: bool = False

    def get(self, name: Any, make: Callable[[], Any]) -> Any:
        if (key := json.dumps(name, default=str)) not in self.things:
            self.things[key] = make()
        return self.things[key]

    def splits(self, config: Config) -> data.Splits:
        section = config.data
        source = _object("data", section.source, self.images)
        labelled = not is_unlabelled(config.objective.name)
        key = [absolute_path(section.source), labelled, opening_options(section)]
        return self.get(key, lambda: open_splits(source, section, labelled=labelled))


def build(
    config: Config, *, world: World | None = None, trust_code: bool = False
) -> runs.Experiment:
    """Open the data, make the model and compose the method, for `runs.fit`.

    The experiment's `files` hold the configuration as it was settled, as `config.toml`. If you
    replace a part of the experiment that the file describes, the file is corrected or left out.

    Args:
        trust_code: Run the Python code that the configuration of someone else's run names.
    """
    check_trust(config, trust_code)
    world = world or World(device=pick_device(config.execution.device))
    settled, experiment = settle(config, world)

    def follow(now: runs.Experiment, out: str) -> runs.Experiment:
        stored = inherited(world.first(saved_layers(out))).values
        given, chosen = to_values(config), to_values(settled)
        unset = [key for key in stored if key in given and given[key] == options()[key].default]
        if not (earlier := {key: stored[key] for key in unset if stored[key] != chosen[key]}):
            return now
        built = settle(updated(config, earlier), world)[1]
        names = ("execution", "automatic", "output", "deterministic", "after_epoch")
        files, info = {**now.files, **built.files}, {**now.info, **built.info}
        return replace(built, files=files, info=info, **{n: getattr(now, n) for n in names})

    assert experiment.record is not None
    return replace(experiment, record=experiment.record._replace(follow=follow))


def settle(
    config: Config,
    world: World,
    shared: Shared | None = None,
    *,
    fresh: bool = True,
    resumed: str | None = None,
    preferred: Collection[str] = (),
) -> tuple[Config, runs.Experiment]:
    """The configuration with nothing left to "auto", and its experiment.

    Args:
        fresh: Load the initial weights, which a run that resumes does not need.
        resumed: The folder of that run, whose checkpoint stands in for what it began from.
        preferred: Speed-ups that the configuration turns on, but that the user did not ask for.
    """
    shared, section = shared or Shared(), config.data
    check_range("train.epochs", config.train.epochs, at_least=1, at_most=10**6)
    check_range("train.seed", config.train.seed, at_least=0, below=2**63)
    is_open = config.model.normalization == "auto"  # A run's own file leaves nothing open.
    infer = not shared.names_model and (fresh or is_open)
    model = _object("model", config.model.name, shared.model)
    given = None if isinstance(model, str) else model
    source = find_initial_model(config, given, resumed=resumed, infer=infer)
    config = updated(config, implied_values(config, source))
    own, labelled = source.defaults, not is_unlabelled(config.objective.name)
    splits = with_own_labels(source, shared.splits(config), labelled=labelled)
    preprocess = preprocess_of(config.data, splits.train, own)
    assert preprocess.size is not None
    try:
        module, spec, classes, notes = initial_model(
            config, source, splits, preprocess, labelled=labelled, fresh=fresh
        )
    except OtherChannels as error:
        if section.channels != "auto":
            raise
        converted = updated(config, {"data.channels": error.channels})
        return settle(converted, world, shared, fresh=fresh, resumed=resumed, preferred=preferred)
    train = splits.train
    if classes != len(splits.classes):
        train = data.match_classes(train, classes)
    if section.label_noise:
        noise = {"kind": section.noise_kind, "seed": config.train.seed}
        train = data.with_label_noise(train, section.label_noise, **noise)  # type: ignore[arg-type]
    config = updated(config, _choices(config, spec, preprocess))
    loader = _loader(config, train, preprocess, spec.mean if spec else None, shared)
    counts = models.count_model(module, (preprocess.channels, *loader.size_at(config.train.epochs)))
    if counts.trainable < counts.parameters:
        share = counts.trainable / counts.parameters
        notes.append(f"Trainable: {counts.trainable:,} parameters ({share:.2%}).")
    choices, automatic = settled_execution(config, loader, module, counts, world, preferred)
    config = updated(config, choices)
    union_of(config, float(config.threat.eps))
    settings = settings_of(config, loader.steps_per_epoch)
    method = _shared_method(config, list(settings), module, world, shared)
    if (replays := replays_in(method, settings)) > 1:
        settings = settings_of(config, loader.steps_per_epoch * replays)
    images = (
        f"{len(train):,} images, with no labels and so no validation"
        if is_unlabelled(config.objective.name)
        else f"{len(train):,} training and {len(splits.val):,} validation images "
        f"({splits.val.split} split), {classes} classes"
    )
    experiment = runs.Experiment(
        module=module,
        method=method,
        loader=loader,
        epochs=config.train.epochs,
        settings=settings,
        validation=validation_of(config, splits.val),
        execution=execution_of(config),
        automatic=automatic,
        output=config.output,
        seed=config.train.seed,
        deterministic=config.execution.deterministic,
        spec=spec,
        info=_info(config, splits, shared),
        introduction=[
            f"Model: {config.model.name}, {counts.parameters:,} parameters, "
            f"{counts.macs:,} multiply-accumulates an image.",
            *notes,
            f"Data: {config.data.source}, {images}; {preprocess}.",
        ],
    )
    return config, recorded(experiment, config, world)


def default_radius(norm: str, channels: int, size: tuple[int, ...]) -> float:
    if is_factory(norm):
        raise InputError(f"{norm} has no usual radius. Give one with --eps.")
    return choose("norm", norm, attacks.THREAT_MODELS).usual_radius(channels, size)


def located(values: Values) -> Values:
    """The paths and factories among some values, as they read from any working directory."""
    return {
        **{key: absolute_path(values[key]) for key in _PATHS if key in values},
        **{key: absolute(str(values[key])) for key in PARTS if is_factory(values.get(key))},
    }


def absolute_path(location: str | None) -> str | None:
    if location in (None, SAMPLE) or not (path := Path(str(location)).expanduser()).exists():
        return location
    return str(path.resolve())


def _object(keyword: str, name: str, given: Any) -> Any:
    """A name as it is, or the Python object that it describes."""
    if not is_object(name):
        return name
    if given is None:
        raise InputError(
            f"The {keyword} of this run was {name}, which a file cannot hold. Pass it again, as in "
            f"fnrobust.train({keyword}=...)."
        )
    return given


def _shared_method(
    config: Config, settings: list[str], module: nn.Module, world: World, shared: Shared
) -> Any:
    values = _VALUES - {"threat.eps"} if config.threat.others else _VALUES  # It sets proportions.
    constants = {k: v for k, v in to_values(config).items() if k not in values}
    digests = [pin(name)[1] for name, _ in factories_of(config).values()]
    signature = json.dumps([constants, settings, digests])
    method = shared.get(signature, lambda: method_of(config, module, world))
    method.same_as = signature  # A sweep stacks methods that were built apart by this.
    return method


def _info(config: Config, splits: data.Splits, shared: Shared) -> dict[str, Any]:
    section, threat = config.data, config.threat
    whole = None
    if not is_object(section.source):
        whole = shared.get(["fingerprint", section.source], lambda: data.fingerprint(splits.whole))
    more = {"options": threat.options, "others": ",".join(threat.others)}
    keywords = {name: value for name, value in more.items() if value}
    return {
        "threat": {"norm": threat.norm, "eps": as_written(float(threat.eps)), **keywords},
        "data": recorded_data(section, splits, whole),
        **({"lora": config.model.lora} if config.model.lora else {}),
    }


def _choices(config: Config, spec: models.ModelSpec | None, preprocess: data.Preprocess) -> Values:
    """What the data and the model decide."""
    values, size, parts = to_values(config), preprocess.size or (), config.execution.accumulate
    trained = config.model.pretrained or config.model.weights or is_hub(config.model.name)
    optimizer = OPTIMIZERS.get(config.optimizer.name, OPTIMIZERS["adamw"])
    rate, decay = optimizer.lr, optimizer.weight_decay
    anneals = config.validation.attack == ANNEAL
    gentle = is_unlabelled(config.objective.name) and not config.model.lora
    attack, objective = config.attack.name, OBJECTIVES.get(config.objective.name)
    usual = TRAINING_ATTACKS[attack].options if attack in TRAINING_ATTACKS else {}
    clean = attack == "none" or config.validation.attack == "none"
    least = 256 if parts == 1 and max(size) <= _SMALL_SIDE else 1
    automatic = {
        "attack.steps": usual.get("steps"),
        "attack.start": "uniform"
        if not objective or objective.random_start
        else usual.get("start"),
        "optimizer.lr": float(f"{rate / 300 if gentle else rate / 10 if trained else rate:g}"),
        "optimizer.weight_decay": decay / 10 if trained else decay,
        "validation.steps": 5 if anneals else 10,
        "validation.targets": 2 if anneals else 0,
        "validation.batch_size": max(config.train.batch_size, least),
        "validation.select": "accuracy" if clean else "robust_accuracy",
    }
    if config.threat.eps == "auto":
        automatic["threat.eps"] = default_radius(config.threat.norm, preprocess.channels, size)
    statistics = (spec.mean, spec.std) if spec and spec.mean and spec.std else ()
    return {
        **{key: value for key, value in automatic.items() if values.get(key) == "auto"},
        **located(values),
        "data.size": size,
        "data.crop_fraction": preprocess.crop_fraction,
        "data.interpolation": preprocess.interpolation,
        "data.crop_mode": crop_mode_of(preprocess),
        "data.channels": preprocess.channels,
        "model.options": spec.options if spec else config.model.options,
        "model.normalization": "/".join(",".join(map(repr, s)) for s in statistics) or "none",
    }


def _loader(
    config: Config,
    source: data.Source,
    preprocess: data.Preprocess,
    mean: tuple[float, ...] | None,
    shared: Shared,
) -> data.Loader:
    section, augment, second = config.data, config.augment, None
    if passes_of(config) == 2:  # The loader counts passes, where the configuration counts epochs.
        first, last = augment.ramp_epochs
        augment = replace(augment, ramp_epochs=(2 * first, 2 * last))
    if section.second is not None:
        key = [section.second, opening_options(section)]
        second = shared.get(key, lambda: open_second(section))
    return data.Loader(
        source,
        config.train.batch_size,
        preprocess,
        augment,
        seed=config.train.seed,
        workers=section.workers,
        second=second,
        ratio=section.ratio,
        repeats=section.repeats,
        epoch_size=section.epoch_size,
        skip_unreadable=section.skip_unreadable,
        mean=mean,
    )
