"""From a configuration to an experiment. Every "auto" is settled here, and then recorded."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import attacks, data, models, runs, training
from .._compile import has_compiler
from .._errors import InputError, check_range, choose
from ..data._layout import SAMPLE
from ..models._factory import is_factory
from ..models._loading import unwrap
from ..models._normalize import network_of
from ..parallel import World, pick_device
from ..runs._remote import local_copy
from ._load import Values, as_written, to_toml, to_values, updated
from ._method import method_of, passes_of, settings_of
from ._schema import Config

_SMALL_SIDE = 64
_RADII = {"linf": (0.1, 8 / 255, 4 / 255), "l2": (1.0, 0.5, 2.0), "l1": (10.0, 12.0, 75.0)}
"""For grey images, small colour ones and large ones."""

_COMPILE_SECONDS = 600
"""Compiling costs about two minutes and saves at least a fifth, so longer runs gain."""


@dataclass
class Shared:
    """What the members of a sweep can share: open data, and methods that differ only in values."""

    things: dict[str, Any] = field(default_factory=dict)

    def get(self, name: Any, make: Callable[[], Any]) -> Any:
        if (key := json.dumps(name, default=str)) not in self.things:
            self.things[key] = make()
        return self.things[key]


def build(config: Config, *, world: World | None = None) -> runs.Experiment:
    """Open the data, make the model and compose the method, for `runs.fit`.

    The experiment's `files` hold the configuration as it was settled, as `config.toml`.
    """
    return settle(config, world or World(device=pick_device(config.execution.device)))[1]


def settle(
    config: Config, world: World, shared: Shared | None = None, *, fresh: bool = True
) -> tuple[Config, runs.Experiment]:
    """The configuration with nothing left to "auto", and its experiment.

    Args:
        fresh: Load the initial weights, which a run that resumes does not need.
    """
    shared, section = shared or Shared(), config.data
    check_range("train.epochs", config.train.epochs, at_least=1, at_most=10**6)
    check_range("train.seed", config.train.seed, at_least=0, below=2**63)
    own = models.model_defaults(config.model.name)
    opening: dict[str, Any] = {
        "val": section.val,
        "val_size": section.val_size,
        "limit": section.limit,
    }
    splits = shared.get(
        [section.source, opening], lambda: data.open_data(section.source, **opening)
    )
    preprocess = _preprocess(config, splits.train, own)
    notes: list[str] = []
    spec, module = _model(config, splits, preprocess, own, fresh, notes)
    train = splits.train
    if spec.classes != len(splits.classes):
        train = data.match_classes(train, spec.classes)
    if section.label_noise:
        noise = {"kind": section.noise_kind, "seed": config.train.seed}
        train = data.with_label_noise(train, section.label_noise, **noise)  # type: ignore[arg-type]
    config = updated(config, _choices(config, spec, preprocess))
    loader = _loader(config, train, preprocess, spec, shared)
    counts = models.count_model(module, (preprocess.channels, *loader.size_at(config.train.epochs)))
    config = updated(config, _execution(config, loader, counts, world))
    settings = settings_of(config, loader.steps_per_epoch)
    constants = {k: v for k, v in to_values(config).items() if k not in _VALUES}
    method = shared.get([constants, list(settings)], lambda: method_of(config, module, world))
    run, radius = config.execution, as_written(float(config.threat.eps))
    return config, runs.Experiment(
        module=module,
        method=method,
        loader=loader,
        epochs=config.train.epochs,
        settings=settings,
        validation=_validation(config, splits.val),
        execution=training.Execution(
            precision=run.precision,  # type: ignore[arg-type]
            accumulate=run.accumulate,
            channels_last=bool(run.channels_last),
            batch_norm=run.batch_norm,
            compile=bool(run.compile),
            cuda_graph=bool(run.cuda_graph),
        ),
        output=config.output,
        seed=config.train.seed,
        deterministic=run.deterministic,
        spec=spec,
        info={
            "threat": {"norm": config.threat.norm, "eps": radius},
            "data": {
                "source": config.data.source,
                "val_size": section.val_size,
                "validated_on": splits.val.split,
                "fingerprint": shared.get(
                    ["fingerprint", section.source], lambda: data.fingerprint(splits.whole)
                ),
            },
        },
        files={"config.toml": to_toml(config)},
        introduction=[
            f"Model: {config.model.name}, {counts.parameters:,} parameters, "
            f"{counts.macs:,} multiply-accumulates an image.",
            *notes,
            f"Data: {config.data.source}, {len(train):,} training and {len(splits.val):,} "
            f"validation images ({splits.val.split} split), {spec.classes} classes; {preprocess}.",
            f"Attack: {config.attack.name}, {config.threat.norm} {radius}. "
            f"Device: {world.device}{f' × {world.size}' * (world.size > 1)}, {run.precision}, "
            f"{'compiled' if run.compile else 'not compiled'}.",
        ],
    )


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


def default_radius(norm: str, channels: int, size: tuple[int, ...]) -> float:
    return choose("norm", norm, _RADII)[2 if max(size) > _SMALL_SIDE else channels > 1]


def _preprocess(
    config: Config, source: data.Source, own: models.ModelDefaults | None
) -> data.Preprocess:
    section, base = config.data, data.default_preprocess(source)
    resized = base.crop_fraction < 1
    if own is not None and resized:
        ratio = min(own.crop_ratio, 1.0)
        base = replace(base, size=own.size, crop_fraction=ratio, interpolation=own.interpolation)
    names = ("size", "crop_fraction", "interpolation", "channels")
    given = {name: value for name in names if (value := getattr(section, name)) != "auto"}
    return replace(base, squash=section.squash, **given)


def _model(
    config: Config,
    splits: data.Splits,
    preprocess: data.Preprocess,
    own: models.ModelDefaults | None,
    fresh: bool,
    notes: list[str],
) -> tuple[models.ModelSpec, nn.Module]:
    section, augment, seed = config.model, config.augment, config.train.seed
    if section.split_bn and augment.splits < 2:
        raise InputError("model.split_bn needs augment.splits of 2 or more.")
    assert preprocess.size is not None
    spec = models.ModelSpec(
        section.name,
        len(splits.classes),
        preprocess.channels,
        preprocess.size,
        options=section.options,
        variable_size=bool(augment.size or augment.min_size),
        blurpool=section.blurpool,
        bn_splits=augment.splits if section.split_bn else 1,
        bn_momentum=section.bn_momentum,
        bn_eps=section.bn_eps,
    )
    module = models.create_model(spec, pretrained=section.pretrained and fresh, seed=seed)
    spec = replace(spec, classes=models.count_outputs(module, (spec.channels, *spec.size)))
    statistics = (own.mean, own.std) if own and own.mean and own.std else None
    if section.weights is not None and (fresh or section.normalization == "auto"):
        with local_copy(section.weights) as path:
            weights = models.read_weights(path)
        statistics = unwrap(weights, module)[1] or statistics
        notes.append(str(models.finetune_from(module, weights, new_head=section.new_head)))
    if section.normalization.lower() == "data":
        statistics = data.channel_stats(splits.train, preprocess)
    elif section.normalization.lower() != "auto":
        statistics = models.normalization(section.normalization)
    if statistics is not None:
        spec = replace(spec, mean=statistics[0], std=statistics[1])
        module = models.Normalized(network_of(module), spec.mean or (), spec.std or ())
    if section.freeze:
        notes.append(f"Frozen: {len(models.freeze(module, section.freeze))} tensors.")
    return spec, module


def _choices(config: Config, spec: models.ModelSpec, preprocess: data.Preprocess) -> Values:
    """What the data and the model decide."""
    small = max(spec.size) <= _SMALL_SIDE
    attack, trained = config.attack.name, config.model.pretrained or config.model.weights
    rate = {"sgd": 0.1, "lion": 3e-4}.get(config.optimizer.name, 3e-3)
    at_image = attack == "apgd" and config.objective.name != "trades"
    clean = attack == "none" or config.validation.attack == "none"
    automatic = {
        "threat.eps": default_radius(config.threat.norm, spec.channels, spec.size),
        "attack.steps": 10 if attack == "pgd" else 2,
        "attack.start": "none" if at_image else "uniform",
        "optimizer.lr": float(f"{rate / 10 if trained else rate:g}"),
        "validation.batch_size": max(config.train.batch_size, 256 * small),
        "validation.select": "accuracy" if clean else "robust_accuracy",
    }
    values = to_values(config)
    paths = ("data.source", "data.val", "data.second", "model.weights")
    statistics = (",".join(map(repr, each)) for each in (spec.mean, spec.std) if each)
    return {
        **{key: value for key, value in automatic.items() if values.get(key) == "auto"},
        **{key: _absolute(values[key]) for key in paths},
        "data.size": spec.size,
        "data.crop_fraction": preprocess.crop_fraction,
        "data.interpolation": preprocess.interpolation,
        "data.channels": preprocess.channels,
        "model.name": spec.name,
        "model.normalization": "/".join(statistics) or "none",
    }


def _absolute(location: str | None) -> str | None:
    if location in (None, SAMPLE) or not (path := Path(str(location)).expanduser()).exists():
        return location
    return str(path.resolve())


def _loader(
    config: Config,
    source: data.Source,
    preprocess: data.Preprocess,
    spec: models.ModelSpec,
    shared: Shared,
) -> data.Loader:
    section, augment, second = config.data, config.augment, None
    if passes_of(config) == 2:  # The loader counts passes, where the configuration counts epochs.
        first, last = augment.ramp_epochs
        augment = replace(augment, ramp_epochs=(2 * first, 2 * last))
    if (location := section.second) is not None:
        second = shared.get([location], lambda: data.open_source(location))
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
        mean=spec.mean,
    )


def _execution(
    config: Config, loader: data.Loader, counts: models.ModelCounts, world: World
) -> Values:
    section, on_gpu = config.execution, world.device.type == "cuda"
    precision, compile, graph = section.precision, section.compile, section.cuda_graph
    if precision == "mixed":
        modern = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if modern else "float16" if on_gpu else "float32"
    if compile is True and not has_compiler():
        raise InputError(
            "Compiling needs a C++ compiler, such as g++. Install one, or use --no-compile."
        )
    if compile == "auto":
        # A rough estimate, and not a measurement, so that a command always makes the same choice.
        attacks_ = {"none": 0, "fgsm": 1}.get(config.attack.name, config.attack.steps)
        passes = config.train.epochs * loader.steps_per_epoch * (2 * int(attacks_) + 3)
        macs = counts.macs * loader.batch_size / world.size
        each = max(macs / 1e14, 2e-5 * len(counts.by_module)) if on_gpu else macs / 3e10
        compile = passes * each > _COMPILE_SECONDS / (3 if on_gpu else 1) and has_compiler()
    if graph is True and not on_gpu:
        raise InputError("execution.cuda_graph needs a CUDA device.")
    layout, known = section.channels_last, not is_factory(config.model.name)
    capture = compile and on_gpu and world.size == 1 and known
    return {
        "execution.precision": precision,
        "execution.compile": compile,
        "execution.cuda_graph": capture if graph == "auto" else graph,
        "execution.channels_last": known if layout == "auto" else layout,
    }


def _validation(config: Config, source: data.Source) -> runs.Validation | None:
    section = config.validation
    if section.every == 0:
        if config.schedule.shape == "plateau":
            raise InputError("The plateau schedule follows the validation, which is turned off.")
        return None
    eps = float(config.threat.eps if section.eps is None else section.eps)
    threat, attack = attacks.threat_model(config.threat.norm, eps), None
    check_range("validation.steps", section.steps, at_least=1)
    if section.attack == "apgd":
        attack = attacks.apgd(threat, steps=section.steps, random_start=True)
    elif section.attack == "pgd":
        size = section.step_size
        size = eps * max(1 / 4, 1.5 / section.steps) if size is None else size
        attack = attacks.pgd(threat, steps=section.steps, step_size=size)
    return runs.Validation(
        source,
        attack,
        batch_size=int(section.batch_size),
        every=section.every,
        initial=section.initial,
        select=section.select,
        flip=section.flip,
        trace=threat if section.trace else None,
    )
