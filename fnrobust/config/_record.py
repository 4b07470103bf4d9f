"""What a run's files say of the configuration, kept true when parts of the experiment change."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..parallel import World
from ..runs import Experiment
from ..runs.experiment import Record
from ..runs.architecture import architecture
from ..runs.storage.folder import CONFIG
from ._execution import PASSED_ON, execution_of
from ._parts import factories_of
from ._schema import Config
from .layers import as_written, to_toml, to_values

FREE = (
    "execution.",
    "output.",
    "validation.batch_size",
    "validation.closing_images",
    "data.workers",
    "data.skip_unreadable",
    # The state holds digests of the data, so that it may move.
    "data.source",
    "data.second",
    "data.val",
)
BY_FLAG = ("train.epochs", "output.keep_best", "output.snapshot_every", "execution.batch_norm")
"""Free, but only on purpose: a file's value may be one that a flag overrode at the start."""

_PARTS = ("module", "method", "loader", "validation", "before_epoch", "spec")
_NUMBERS = ("epochs", "seed")


def is_free(key: str) -> bool:
    """Whether an option may change when a run resumes."""
    return key in BY_FLAG or key in FREE or f"{key.partition('.')[0]}." in FREE


def recorded(experiment: Experiment, config: Config, world: World) -> Experiment:
    """The experiment, with the record of the configuration that it was built from."""
    options = json.loads(json.dumps(to_values(config)))
    free = frozenset(filter(is_free, options))
    described = replace(
        experiment,
        files={CONFIG: to_toml(config)},
        introduction=[*experiment.introduction, _summary(config, world)],
    )
    built = replace(described, settings=dict(described.settings))
    amend = partial(_amended, built, config, world)
    return replace(described, record=Record(options, free, factories_of(config), amend))


def _summary(config: Config, world: World) -> str:
    threat, run = config.threat, config.execution
    how = ("compiled" if run.compile else "not compiled") + ", as a CUDA graph" * bool(
        run.cuda_graph
    )
    others = "".join(f" or {other.replace(':', ' ')}" for other in threat.others)
    return (
        f"Attack: {config.attack.name}, {threat.norm} {as_written(float(threat.eps))}{others}. "
        f"Device: {world.device}{f' × {world.size}' * (world.size > 1)}, {run.precision}, {how}."
    )


def _amended(built: Experiment, config: Config, world: World, now: Experiment) -> dict[str, Any]:
    """The fields to correct in an experiment that was derived from `built`."""
    changed = {name for name in _PARTS if getattr(now, name) is not getattr(built, name)}
    changed |= {name for name in _NUMBERS if getattr(now, name) != getattr(built, name)}
    names = now.settings.keys() | built.settings.keys()
    changed |= {f"settings.{k}" for k in names if now.settings.get(k) != built.settings.get(k)}
    run = {name: getattr(now.execution, name) for name in PASSED_ON}
    run["deterministic"] = now.deterministic
    fitted = replace(config, output=now.output, execution=replace(config.execution, **run))
    if changed or execution_of(fitted) != now.execution:
        return _without_record(built, now, changed)
    if fitted == config:
        return {}
    anew = recorded(
        replace(built, **_free_parts(now), introduction=built.introduction[:-1]), fitted, world
    )
    lines = {built.introduction[-1]: anew.introduction[-1]}
    assert anew.record is not None and now.record is not None
    return {
        "record": now.record._replace(options=anew.record.options, amend=anew.record.amend),
        "files": {**now.files, **anew.files}
        if _shares(now.files, built.files, CONFIG)
        else now.files,
        "introduction": [lines.get(line, line) for line in now.introduction],
    }


def _free_parts(now: Experiment) -> dict[str, Any]:
    return {name: getattr(now, name) for name in ("execution", "output", "deterministic")}


def _without_record(built: Experiment, now: Experiment, changed: set[str]) -> dict[str, Any]:
    """No configuration describes the experiment. Keep only the facts that still hold."""
    sources = [each.validation and each.validation.source for each in (built, now)]
    doubtful = {
        "threat": bool(changed & {"method", "settings.eps"})
        or ("validation" in changed and "eps" not in built.settings),
        "data": now.loader.source is not built.loader.source or sources[0] is not sources[1],
    }
    stale = [key for key in doubtful if doubtful[key] and _shares(now.info, built.info, key)]
    files = [name for name in now.files if not _shares(now.files, built.files, name)]
    rebuilds = now.spec is not built.spec or architecture(now.module) == architecture(built.module)
    return {
        "record": None,
        "files": {name: now.files[name] for name in files},
        "info": {key: value for key, value in now.info.items() if key not in stale},
        "introduction": [line for line in now.introduction if line not in built.introduction],
        "spec": now.spec if rebuilds else None,
    }


def _shares(now: Mapping[str, Any], built: Mapping[str, Any], key: str) -> bool:
    return key in now and now[key] == built.get(key)
