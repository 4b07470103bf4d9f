"""From a configuration to an experiment. Every "auto" is settled here, and then recorded."""

import json
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import nn

from ... import bounds, data, models, runs
from ...data.transforms.preprocess import crop_mode_of
from ...errors import InputError, check_range
from ...models.normalize import statistics_as_text
from ...parallel import World, pick_device
from ...plugins import pin
from ..loading.files import as_written
from ..loading.merge import check_trust
from ..loading.stored import defaults_at_start, stored_layers
from ..sections.schema import SECTIONS, Config, all_options, own_parts, to_values, updated
from ._execution import settled_execution
from ._method import MakeMethod, graph_of, method_of, replays_in, settings_of
from ._model import InitialModel, find_initial_model, implied_values, initial_model, with_own_labels
from .data import SMALL_SIDE, loader_of, preprocess_of, recorded_data, training_source
from .record import with_record
from .shared import Shared, absolute_locations

_SMALL_IMAGES_AT_ONCE = 256
"""Validation takes at least so many small images at a time."""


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
    assert experiment.record is not None
    follow = partial(_with_defaults_of_run, config, settled, world)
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
    check_range("train.epochs", config.train.epochs, at_least=1, at_most=10**6)
    check_range("train.seed", config.train.seed, at_least=0, below=2**63)
    shared = shared or Shared()
    config, splits, preprocess, model = _open(config, shared, fresh, resumed)
    config = _settle_parts(config, model, preprocess)

    source = training_source(config, splits, model.outputs)
    mean = model.spec.mean if model.spec else None
    loader = loader_of(config, source, shared.second_source(config), preprocess, mean)
    final_size = loader.size_at(config.train.epochs)
    counts = models.count_model(model.module, (preprocess.channels, *final_size))
    execution, automatic = settled_execution(config, loader, model.module, counts, world, preferred)
    config = replace(config, execution=execution)

    config.threat.members(float(config.threat.eps))  # A bad radius is named before its schedule.
    settings = settings_of(config, loader.steps_per_epoch)
    assert preprocess.size is not None
    shape = (preprocess.channels, *preprocess.size)
    graph = graph_of(config, model.module, shape, world)
    if model.is_new:
        config.objective.initialize(model.module, config.train.seed)
    method = _shared_method(config, list(settings), model.module, graph, shape, world, shared)
    replays = replays_in(method, settings)
    if replays > 1:
        settings = settings_of(config, loader.steps_per_epoch * replays)

    experiment = runs.Experiment(
        module=model.module,
        method=method,
        loader=loader,
        epochs=config.train.epochs,
        settings=settings,
        validation=_validation(config, splits.val, graph),
        execution=execution.build(),
        automatic=automatic,
        output=runs.Output(**asdict(config.output)),
        seed=config.train.seed,
        deterministic=execution.deterministic,
        spec=model.spec,
        info=_checkpoint_info(config, splits, shared),
        introduction=[
            *_model_lines(config, model, counts),
            _data_line(config, splits, model.outputs, preprocess),
        ],
    )
    return config, with_record(experiment, config, world)


def _open(
    config: Config, shared: Shared, fresh: bool, resumed: str | None
) -> tuple[Config, data.Splits, data.Preprocess, InitialModel]:
    """The data and the model, which depend on each other, with the model's name settled."""
    # A run's own file gives its normalisation, and leaves nothing to infer from the weights.
    infer = not shared.names_model and (fresh or config.model.normalization == "auto")
    source = find_initial_model(config, shared.module_for(config), resumed=resumed, infer=infer)
    config = updated(config, implied_values(config, source))
    labelled = config.objective.reads_labels
    splits = with_own_labels(source, shared.splits(config), labelled=labelled)
    preprocess = preprocess_of(config.data, splits.train, source.defaults)
    try:
        model = initial_model(config, source, splits, preprocess, fresh=fresh)
    except models.OtherChannels as error:
        if config.data.channels != "auto":
            raise
        return _open(updated(config, {"data.channels": error.channels}), shared, fresh, resumed)
    return config, splits, preprocess, model


def _settle_parts(config: Config, model: InitialModel, preprocess: data.Preprocess) -> Config:
    """The configuration with what the data and the model decide, and each part's usual values."""
    assert preprocess.size is not None
    spec = model.spec
    statistics = spec.statistics if spec else None
    decided = {
        "data.size": preprocess.size,
        "data.crop_fraction": preprocess.crop_fraction,
        "data.interpolation": preprocess.interpolation,
        "data.crop_mode": crop_mode_of(preprocess),
        "data.channels": preprocess.channels,
        "model.options": spec.options if spec else config.model.options,
        "model.normalization": statistics_as_text(statistics) if statistics else "none",
    }
    config = updated(config, decided | absolute_locations(to_values(config)))

    objective, threat = config.objective.settled_with(config.threat)
    trained = model.is_trained
    rate_divisor = objective.rate_divisor(trained=trained, lora=bool(config.model.lora))
    random_start = objective.needs_random_start or objective.prefers_random_start
    batch_size = config.train.batch_size
    if config.execution.accumulate == 1 and max(preprocess.size) <= SMALL_SIDE:
        batch_size = max(batch_size, _SMALL_IMAGES_AT_ONCE)
    optimizer, validation = config.optimizer, config.validation
    if objective.uses_bounds:  # Bounds already hold the weights down.
        optimizer = optimizer.with_auto_as(weight_decay=0.0)
        validation = validation.with_auto_as(select="proved_accuracy")
    return replace(
        config,
        objective=objective,
        threat=threat.settled(preprocess.channels, preprocess.size),
        attack=config.attack.settled(random_start=random_start),
        optimizer=optimizer.settled(rate_divisor=rate_divisor, trained=trained),
        validation=validation.settled(batch_size=batch_size, trains_with_attack=config.is_attacked),
    )


def _shared_method(
    config: Config,
    settings: list[str],
    module: nn.Module,
    graph: bounds.Graph | None,
    shape: tuple[int, ...],
    world: World,
    shared: Shared,
) -> MakeMethod:
    """The method. Runs that differ only in stackable options get the same one."""
    constants = to_values(config)
    for section in SECTIONS:
        for name in getattr(config, section).stackable():
            constants.pop(f"{section}.{name}", None)
    digests = [pin(part.name)[1] for part in own_parts(config).values()]
    signature = json.dumps([constants, settings, digests])
    method: Any = shared.cached(signature, lambda: method_of(config, module, graph, shape, world))
    method.same_as = signature  # By this, a sweep also stacks methods that were built apart.
    return method


def _validation(
    config: Config, source: data.Source, graph: bounds.Graph | None
) -> runs.Validation | None:
    if config.validation.every != 0 and config.objective.reads_labels:
        return config.validation.build(
            source, config.threat, config.objective, config.metrics.build(), graph
        )
    if config.schedule.shape == "plateau":
        raise InputError("The plateau schedule follows the validation, which is turned off.")
    return None


def _checkpoint_info(config: Config, splits: data.Splits, shared: Shared) -> dict[str, Any]:
    """What `evaluate` and `certify` need to find a checkpoint's threat model, noise and images."""
    section = config.threat
    threat: dict[str, Any] = {"norm": section.norm, "eps": as_written(float(section.eps))}
    own = own_parts(config).get("threat.norm")
    if own and own.options:
        threat["options"] = own.options
    if section.others:
        threat["others"] = ",".join(section.others)
    info: dict[str, Any] = {
        "threat": threat,
        "data": recorded_data(config.data, splits, shared.fingerprint(config, splits)),
    }
    if config.objective.noise is not None:
        info["objective"] = {"name": config.objective.name, "sigma": config.objective.noise}
    if config.model.lora:
        info["lora"] = config.model.lora
    return info


def _model_lines(config: Config, model: InitialModel, counts: models.ModelCounts) -> list[str]:
    lines = [
        f"Model: {config.model.name}, {counts.parameters:,} parameters, "
        f"{counts.macs:,} multiply-accumulates an image.",
        *model.notes,
    ]
    if counts.trainable < counts.parameters:
        share = counts.trainable / counts.parameters
        lines.append(f"Trainable: {counts.trainable:,} parameters ({share:.2%}).")
    return lines


def _data_line(
    config: Config, splits: data.Splits, classes: int, preprocess: data.Preprocess
) -> str:
    images = f"{len(splits.train):,} images, with no labels and so no validation"
    if config.objective.reads_labels:
        images = (
            f"{len(splits.train):,} training and {len(splits.val):,} validation images "
            f"({splits.val.split} split), {classes} classes"
        )
    return f"Data: {config.data.source}, {images}; {preprocess}."


def _with_defaults_of_run(
    config: Config, settled: Config, world: World, experiment: runs.Experiment, out: str
) -> runs.Experiment:
    """The experiment, built again if the run in `out` began under other defaults."""
    given, now = to_values(config), to_values(settled)
    former = {}
    for key, value in defaults_at_start(world.first(stored_layers(out))).items():
        is_unset = key in given and given[key] == all_options()[key].default
        if is_unset and value != now[key]:
            former[key] = value
    if not former:
        return experiment
    _, rebuilt = settle(updated(config, former), world)
    return replace(
        rebuilt,
        files={**experiment.files, **rebuilt.files},
        info={**experiment.info, **rebuilt.info},
        execution=experiment.execution,
        automatic=experiment.automatic,
        output=experiment.output,
        deterministic=experiment.deterministic,
        after_epoch=experiment.after_epoch,
    )
