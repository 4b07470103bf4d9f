"""What must be the same when a run resumes. It rests on content, and not on names."""

import json
import math
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from itertools import repeat
from typing import Any

import torch

from .. import __version__
from ..data import Source, digest, fingerprint, identities
from ..errors import InputError
from ..plugins import pin
from ..training import State
from ._hook_probe import HOOKS, hook_sketches
from ._plan import Plan
from ._probe import OPTIMISER, Figures, method_figures, model_figures
from .history import History
from .storage.remote import joined
from .storage.state_file import Saved

Identity = dict[str, Any]


class Contents:
    """What is worked out once for the members of a stack, which share their data and method."""

    def __init__(self) -> None:
        self.digest, self.identities = cache(digest), cache(identities)
        self.figures: Figures | None = None


def identity_of(plan: Plan, contents: Contents) -> Identity:
    """The facts that hold for the whole of a run, as JSON gives them back.

    Those under `exact` are always compared. Those under `built`, `figures`, `hooks` and `sketches`
    serve where there is no configuration to compare.
    """
    experiment, loader, record = plan.experiment, plan.experiment.loader, plan.experiment.record
    parts = {key: name for key, (name, _) in record.factories.items()} if record else {}
    validation = experiment.validation
    if contents.figures is None:
        contents.figures = method_figures(plan)
    built = {
        **{f"the preprocessing's {k}": v for k, v in asdict(loader.preprocess).items()},
        **{f"the augmentation's {k}": v for k, v in asdict(loader.augment).items()},
        "the order of the data": loader.order,
        "the dropout": [
            getattr(layer, name)
            for layer in experiment.module.modules()
            for name in ("p", "drop_prob")
            if isinstance(getattr(layer, name, None), float)
        ],
        "the validation": validation
        and [validation.criterion, validation.flip, _kind(validation.attack)],
    }
    identity = {
        "exact": {
            **_shared_facts(plan, contents.digest),
            **{
                f"the file of {key}": pin(name)[1]
                for key, name in parts.items()
                if key != "model.name"
            },
        },
        "built": built,
        "figures": contents.figures,
        "hooks": {name: getattr(plan.parts, field) and [] for field, name in HOOKS.items()},
        "sketches": {} if record else hook_sketches(plan),
        "options": record and record.options,
        "epochs": experiment.epochs,
        "machine": _machine(plan.world.device),
    }
    return json.loads(json.dumps(identity, default=str))


def mark_of(plan: Plan, state: State, history: History) -> Identity:
    """The facts that go with one saved state: what its model computes, and its last settings."""
    step, epochs = max(history.step - 1, 0), max(history.step - 1, 0) // plan.steps_per_epoch
    last = {"step": step + 1, **plan.settings(step, history.scores[:epochs])}
    return {
        "logits": model_figures(plan, state),
        "settings": [{"step": 1, **plan.settings(0)}, last],
    }


def check_same(
    saved: Saved, now: Identity, plan: Plan, like: State, out: str, reset_optimizer: bool
) -> State:
    """The saved state in the memory of `like`, unless the experiment is another one."""
    before, record = saved.identity, plan.experiment.record
    if saved.version == 1:
        before, now = {"exact": before}, {**now, "exact": _shared_facts(plan, fingerprint)}
    if configured := bool(record and before.get("options")):
        check_options(before["options"], record.options, record.free, out)  # type: ignore[union-attr]
    _refuse(_differing(before["exact"], now["exact"]))
    state = saved.restored(like, reset_optimizer)
    changes = [] if configured else _other_settings(before, saved.history, plan, reset_optimizer)
    if saved.version > 1:
        same_machine = before["machine"] == now["machine"]
        tolerance = 1e-4 if same_machine else 3e-2
        if not configured:
            changes += _differing(before["built"], now["built"])
            changes += _other_method(before, now, plan, tolerance, reset_optimizer)
            if plan.world.rank == 0:  # A hook may depend on its rank.
                changes += _other_hooks(before, now, max(tolerance, 1e-3))
        elif same_machine and record and record.factories:
            # A factory's file is among the exact facts, but the modules that it imports are not.
            changes += _other_method(before, now, plan, tolerance, reset_optimizer)
        # Another kind of device has other random draws, which a model may make in inference.
        if before["machine"][0] == now["machine"][0]:
            logits, again = model_figures(plan, state), model_figures(plan, state)
            loose = 3e-2 if plan.world.device.type == "cuda" else max(tolerance, 1e-3)
            if _close(logits, again, loose) and not _close(before["logits"], logits, loose):
                changes.append("what the model computes")
    _refuse(changes)
    return state


def check_options(
    before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str], out: str
) -> None:
    """Refuse a configuration that differs from a run's, in more than the `free` options."""
    before, now = (json.loads(json.dumps(dict(each))) for each in (before, now))
    changed = [key for key in _differing(before, now) if key not in free]
    if changes := [f"{key} is {now[key]}, but was {before[key]}" for key in changed[:5]]:
        raise InputError(
            f"Cannot resume {out} with other settings: {'; '.join(changes)}. Repeat the settings "
            "that it began with, and do not edit its config.toml. Only a flag can change its "
            f"length. To start a new run from its weights, use --weights "
            f"{joined(out, 'last.safetensors')}."
        )


def _shared_facts(plan: Plan, summarise: Any) -> Identity:
    """The facts that states of the first format have too, with a sample in place of a digest."""
    experiment, loader = plan.experiment, plan.experiment.loader
    sources: dict[str, Source | None] = {
        "the training data": loader.source,
        "the second source": loader.second,
        "the validation data": plan.validator.validation.source if plan.validator else None,
    }
    return {
        **{name: None if each is None else summarise(each) for name, each in sources.items()},
        "the batch size": loader.batch_size,
        "the steps in an epoch": plan.steps_per_epoch,
        "the seed": experiment.seed,
        "the model's file": experiment.spec and experiment.spec.sha256,
    }


def _other_settings(
    before: Identity, history: History, plan: Plan, reset_optimizer: bool
) -> list[str]:
    """The settings that would not have had their recorded values in the steps so far.

    Another length stretches the schedules, so then only constants are compared.
    """
    stretched = before.get("epochs") != plan.experiment.epochs
    rows = [*before.get("settings", ()), *history.rows]
    expected = [
        plan.settings(step, history.scores[: step // plan.steps_per_epoch])
        for step in (row["step"] - 1 for row in rows)
    ]
    changed = []
    for name, setting in plan.experiment.settings.items():
        pairs = [
            (row[name], each[name]) for row, each in zip(rows, expected, strict=True) if name in row
        ]
        steady = name == "eps" and all(len(set(side)) == 1 for side in zip(*pairs, strict=True))
        steady = steady and bool(pairs) and plan.settings(0)[name] == pairs[0][1]
        if reset_optimizer and name in ("lr", "weight_decay"):
            continue
        compared = not stretched or not callable(setting) or steady
        if compared and not all(math.isclose(a, b, rel_tol=1e-9) for a, b in pairs):
            changed.append(f"the setting {name}")
    return changed


def _other_method(
    before: Identity, now: Identity, plan: Plan, tolerance: float, reset_optimizer: bool
) -> list[str]:
    def differing(a: Identity, b: Identity) -> list[str]:
        names = [name for name in a if name in b and not (reset_optimizer and name == OPTIMISER)]
        return [name for name in names if not _each_close(a[name], b[name], tolerance)]

    changed = differing(before["figures"], now["figures"])
    if changed:  # A method that does not repeat itself says nothing by differing.
        erratic = differing(now["figures"], method_figures(plan))
        changed = [name for name in changed if name not in erratic][:1]
    return changed


def _other_hooks(before: Identity, now: Identity, tolerance: float) -> list[str]:
    """Each must be there or not as it was, and compute the same if both runs could probe it."""
    changed = []
    for name in HOOKS.values():
        a, b = (each.get("sketches", {}).get(name) for each in (before, now))
        alike = not (a and b) or (len(a) == len(b) and all(map(_close, a, b, repeat(tolerance))))
        if not alike or (before["hooks"].get(name) is None) != (now["hooks"][name] is None):
            changed.append(name)
    return changed


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The entries that both have, and that differ. A later release may add others."""
    return [name for name in now if name in before and before[name] != now[name]]


def _refuse(changes: Sequence[str]) -> None:
    if changes:
        raise InputError(f"Cannot resume, because these have changed: {', '.join(changes)}.")


def _close(a: Sequence[float], b: Sequence[float], tolerance: float) -> bool:
    return len(a) == len(b) and not math.dist(a, b) > tolerance * math.hypot(*a) + 1e-12


def _each_close(a: Sequence[float], b: Sequence[float], tolerance: float) -> bool:
    return len(a) == len(b) and all(_close([u], [v], tolerance) for u, v in zip(a, b, strict=True))


def _kind(attack: Any) -> Any:
    """The radius and the options of one of the library's attacks. Of another, that there is one."""
    threat = getattr(attack, "threat", None)
    if threat is None or not hasattr(attack, "options"):
        return attack is not None
    radius = torch.as_tensor(threat.eps, dtype=torch.float64).mean()
    return [attack.__name__, threat.norm, round(float(radius), 9), attack.options.get("steps")]


def _machine(device: torch.device) -> list[str]:
    """What decides the rounding of the probes."""
    cuda = device.type == "cuda"
    kind = torch.cuda.get_device_name(device) if cuda else torch.backends.cpu.get_cpu_capability()
    return [device.type, kind, platform.python_version(), str(torch.__version__), __version__]
