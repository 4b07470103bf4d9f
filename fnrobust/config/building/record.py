"""The record of the configuration that an experiment was built from.

A run stores it as `config.toml`, and compares it when it resumes. A user may change a built
experiment with `dataclasses.replace`. The record is then corrected if a configuration can
describe the change, and otherwise removed, so that a run's files never say what is false.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ...files import as_stored
from ...parallel import World
from ...runs import Experiment
from ...runs.architecture import architecture
from ...runs.experiment import Record
from ...runs.storage.folder import CONFIG
from ..loading.files import as_written, to_toml
from ..sections.run import STEP_OPTIONS, Output
from ..sections.schema import Config, own_parts, to_values

_FREE_SECTIONS = ("execution", "output")
_FREE_OPTIONS = (
    "validation.batch_size",
    "validation.closing_images",
    "data.workers",
    "data.skip_unreadable",
    # The state holds digests of the data, so that it may move.
    "data.source",
    "data.second",
    "data.val",
)
FREE_BY_FLAG = ("train.epochs", "output.keep_best", "output.snapshot_every", "execution.batch_norm")
"""Only a flag may change these, since a file's value may be one that a flag overrode at first."""


def with_record(experiment: Experiment, config: Config, world: World) -> Experiment:
    """The experiment, with its `config.toml`, its line of introduction and its `record`."""
    options = as_stored(to_values(config))
    free = frozenset(filter(_may_change_on_resuming, options))
    described = replace(
        experiment,
        files={CONFIG: to_toml(config)},
        introduction=[*experiment.introduction, _summary(config, world)],
    )
    # The user may change the dictionary of settings in place, so the original is a copy.
    original = replace(described, settings=dict(described.settings))
    amend = partial(_amendments, original, config, world)
    return replace(described, record=Record(options, free, own_parts(config), amend))


def _may_change_on_resuming(key: str) -> bool:
    return key in FREE_BY_FLAG or key in _FREE_OPTIONS or key.partition(".")[0] in _FREE_SECTIONS


def _summary(config: Config, world: World) -> str:
    threat, execution = config.threat, config.execution
    first = f"{threat.norm} {as_written(float(threat.eps))}"
    threats = " or ".join([first, *(other.replace(":", " ") for other in threat.others)])
    device = str(world.device) if world.size == 1 else f"{world.device} × {world.size}"
    how = [device, execution.precision, "compiled" if execution.compile else "not compiled"]
    if execution.cuda_graph:
        how.append("as a CUDA graph")
    noise = "" if config.objective.noise is None else f"Noise: sigma {config.objective.noise:g}. "
    return f"{noise}Attack: {config.attack.name}, {threats}. Device: {', '.join(how)}."


def _amendments(
    original: Experiment, config: Config, world: World, now: Experiment
) -> dict[str, Any]:
    """The fields to correct in an experiment that was derived from `original`."""
    changed = _changed_parts(original, now)
    step_options = {name: getattr(now.execution, name) for name in STEP_OPTIONS}
    execution = replace(config.execution, deterministic=now.deterministic, **step_options)
    if changed or execution.build() != now.execution:
        return _without_record(original, now, changed)
    corrected = replace(config, execution=execution, output=Output(**asdict(now.output)))
    if corrected == config:
        return {}
    return _with_corrected_record(original, corrected, world, now)


def _changed_parts(original: Experiment, now: Experiment) -> set[str]:
    """What has changed that no configuration can describe."""
    changed = set()
    for name in ("module", "method", "loader", "validation", "before_epoch", "spec"):
        if getattr(now, name) is not getattr(original, name):
            changed.add(name)
    for name in ("epochs", "seed"):
        if getattr(now, name) != getattr(original, name):
            changed.add(name)
    for name in now.settings.keys() | original.settings.keys():
        if now.settings.get(name) != original.settings.get(name):
            changed.add(f"settings.{name}")
    return changed


def _with_corrected_record(
    original: Experiment, config: Config, world: World, now: Experiment
) -> dict[str, Any]:
    *introduction, old_summary = original.introduction
    bare = replace(
        original,
        execution=now.execution,
        output=now.output,
        deterministic=now.deterministic,
        introduction=introduction,
    )
    anew = with_record(bare, config, world)
    assert anew.record is not None and now.record is not None
    files = dict(now.files)
    if _is_untouched(now.files, original.files, CONFIG):
        files[CONFIG] = anew.files[CONFIG]
    summary = anew.introduction[-1]
    return {
        "record": now.record._replace(options=anew.record.options, amend=anew.record.amend),
        "files": files,
        "introduction": [summary if line == old_summary else line for line in now.introduction],
    }


def _without_record(original: Experiment, now: Experiment, changed: set[str]) -> dict[str, Any]:
    """Remove what `original` said of itself, but for the facts that still hold."""
    info = dict(now.info)
    # With no attack in training, the recorded threat model is the validation's.
    validation_gave_threat = "eps" not in original.settings
    threat_changed = (
        "method" in changed
        or "settings.eps" in changed
        or ("validation" in changed and validation_gave_threat)
    )
    if threat_changed and _is_untouched(now.info, original.info, "threat"):
        del info["threat"]
    noise_changed = "method" in changed or "settings.sigma" in changed
    if noise_changed and _is_untouched(now.info, original.info, "objective"):
        del info["objective"]
    if _has_other_data(original, now) and _is_untouched(now.info, original.info, "data"):
        del info["data"]
    files = {k: v for k, v in now.files.items() if not _is_untouched(now.files, original.files, k)}
    has_own_spec = now.spec is not original.spec
    spec_fits = has_own_spec or architecture(now.module) == architecture(original.module)
    return {
        "record": None,
        "files": files,
        "info": info,
        "introduction": [line for line in now.introduction if line not in original.introduction],
        "spec": now.spec if spec_fits else None,
    }


def _has_other_data(original: Experiment, now: Experiment) -> bool:
    before, after = (each.validation and each.validation.source for each in (original, now))
    return now.loader.source is not original.loader.source or after is not before


def _is_untouched(now: Mapping[str, Any], original: Mapping[str, Any], key: str) -> bool:
    return key in now and now[key] == original.get(key)
