"""Recording what a run is, and refusing to resume it as something else.

A run is its configuration, the digests of its data, and the outputs of some probes. An experiment
that was composed in Python has no configuration, so its settings and its method are compared in
place of one.
"""

import math
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ... import __version__, probe, random, tree
from ...data import Source, digest, fingerprint, identities
from ...errors import InputError
from ...files import as_stored
from ...models import copy_module
from ...models.statistics import frozen_norms, update_frozen_statistics
from ...plugins import pin
from ...training import State
from .._setup import Setup
from ..history import History
from ..storage.remote import joined
from ..storage.state_file import Identity, Latest, SavedState
from .hook_probes import HOOKS, hook_probes
from .method_probe import OPTIMISER, probe_method

# Shares of a probe's outputs by which they may differ. The real model and the hooks round more
# than the method's stand-in, and another machine or a GPU rounds differently.
_STAND_IN_TOLERANCE = 1e-4
_MODEL_TOLERANCE = 1e-3
_LOOSE_TOLERANCE = 3e-2


class IdentityCache:
    """What is worked out once for the runs of a stack, which share their data and their method."""

    def __init__(self) -> None:
        self.digest = cache(digest)
        self.image_identities = cache(identities)
        self._method: probe.Outputs | None = None

    def method_outputs(self, setup: Setup) -> probe.Outputs:
        if self._method is None:
            self._method = probe.outputs_of(partial(probe_method, setup), setup.world.device)
        return self._method


def identity_of(setup: Setup, shared: IdentityCache) -> Identity:
    """What holds for the whole of a run. This reads all of its data."""
    experiment, record = setup.experiment, setup.experiment.record
    facts: dict[str, Any] = {}
    for name, source in _sources(setup).items():
        facts[name] = None if source is None else shared.digest(source)
    facts["the batch size"] = experiment.loader.batch_size
    facts["the steps in an epoch"] = setup.steps_per_epoch
    facts["the seed"] = experiment.seed
    facts["the model's file"] = experiment.spec.sha256 if experiment.spec else None

    method = dict(shared.method_outputs(setup))
    if record is None:
        for hook_probe in hook_probes(setup).values():
            method |= probe.outputs_of(hook_probe, setup.world.device)
    else:
        for option, (factory, _) in record.factories.items():
            if option != "model.name":
                _, facts[f"the file of {option}"] = pin(factory)
    return Identity(
        options=None if record is None else as_stored(dict(record.options)),
        epochs=experiment.epochs,
        facts=as_stored(dict(facts)),
        parts=as_stored(_parts(setup)),
        method=method,
        machine=_machine(setup.world.device),
        holds_statistics=bool(frozen_norms(experiment.module)),
    )


def latest_of(setup: Setup, state: State, history: History) -> Latest:
    """What goes with one saved state: what its model computes, and its last settings."""
    model = probe.outputs_of(partial(_probe_model, setup, state), setup.world.device)
    last_step = max(history.step, 1)
    settings = [{"step": step, **_settings_at(setup, step, history)} for step in (1, last_step)]
    return Latest(model=model, settings=settings)


def with_saved_statistics(setup: Setup, saved: Identity) -> Setup:
    """The setup, with frozen batch norm holding or updating its statistics as in the saved run.

    A configuration has an option for this, which is compared with the others.
    """
    experiment = setup.experiment
    holds = bool(frozen_norms(experiment.module))
    if experiment.record is not None or saved.holds_statistics == holds:
        return setup
    if saved.holds_statistics:
        raise InputError("Cannot resume, because the run's frozen layers held their statistics.")
    module = copy_module(experiment.module)
    update_frozen_statistics(module)
    return Setup(replace(experiment, module=module), setup.world)


def restore(
    saved: SavedState, now: Identity, setup: Setup, state: State, *, out: str, reset_optimizer: bool
) -> None:
    """Copy the saved tensors into `state`, unless the experiment is another one."""
    before, record = saved.identity, setup.experiment.record
    both_configured = record is not None and bool(before.options)
    if record is not None and before.options:
        check_options(before.options, record.options, record.free, out)
    _refuse(_changed_samples(before, setup) + _differing(before.facts, now.facts))
    saved.restore_into(state, reset_optimizer=reset_optimizer)

    changes = []
    same_machine = before.machine == now.machine
    if not both_configured:
        changes += _changed_settings(saved, setup, reset_optimizer)
        changes += _differing(before.parts, now.parts)
        changes += _changed_method(before, setup, same_machine, reset_optimizer)
        changes += _changed_hooks(before, setup, same_machine)
    elif same_machine and record is not None and record.factories:
        # A factory's file is among the facts, but the modules that it imports are not.
        changes += _changed_method(before, setup, same_machine, reset_optimizer)
    # Another kind of device has other random draws, which a model may make in inference.
    device = setup.world.device
    if before.machine[:1] == [device.type]:
        tolerance = _MODEL_TOLERANCE if same_machine and device.type == "cpu" else _LOOSE_TOLERANCE
        model_probe = partial(_probe_model, setup, state)
        changes += probe.changed(saved.latest.model, model_probe, device, tolerance=tolerance)
    _refuse(changes)


def check_options(
    before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str], out: str
) -> None:
    """Refuse a configuration that differs from a run's, in more than the `free` options."""
    before, now = as_stored(dict(before)), as_stored(dict(now))
    changed = [key for key in _differing(before, now) if key not in free]
    if changed:
        listed = "; ".join(f"{key} is {now[key]}, but was {before[key]}" for key in changed[:5])
        raise InputError(
            f"Cannot resume {out} with other settings: {listed}. Repeat the settings that it began "
            "with, and do not edit its config.toml. Only a flag can change its length. To start a "
            f"new run from its weights, use --weights {joined(out, 'last.safetensors')}."
        )


def _sources(setup: Setup) -> dict[str, Source | None]:
    return {
        "the training data": setup.experiment.loader.source,
        "the second source": setup.experiment.loader.second,
        "the validation data": setup.validation.source if setup.validation else None,
    }


def _parts(setup: Setup) -> dict[str, Any]:
    """The choices that a configuration would record, as far as the objects show them."""
    loader, validation = setup.experiment.loader, setup.validation
    parts = {f"the preprocessing's {k}": value for k, value in asdict(loader.preprocess).items()}
    parts |= {f"the augmentation's {k}": value for k, value in asdict(loader.augment).items()}
    parts["the order of the data"] = loader.order
    parts["the dropout"] = [
        getattr(layer, name)
        for layer in setup.experiment.module.modules()
        for name in ("p", "drop_prob")
        if isinstance(getattr(layer, name, None), float)
    ]
    parts["the validation"] = None
    if validation is not None:
        attack = validation.attack
        parts["the validation"] = [validation.criterion, validation.flip, attack is not None]
        parts["the validation's attack"] = _describe_attack(attack)
        if validation.sigma is not None:
            parts["the validation's noise"] = [validation.sigma, float(validation.threats[0].eps)]
    for field, name in HOOKS.items():
        parts[name] = getattr(setup.method, field) is not None
    return parts


def _describe_attack(attack: Any) -> list[Any] | None:
    """The name, the norm, the radius and the steps of one of the library's attacks."""
    threat = getattr(attack, "threat", None)
    if threat is None or not hasattr(attack, "options"):
        return None
    radius = float(torch.as_tensor(threat.eps, dtype=torch.float64).mean())
    return [attack.__name__, threat.norm, round(radius, 9), attack.options.get("steps")]


def _machine(device: torch.device) -> list[str]:
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    else:
        processor = torch.backends.cpu.get_cpu_capability()
    return [device.type, processor, platform.python_version(), str(torch.__version__), __version__]


def _probe_model(setup: Setup, state: State) -> dict[str, list[Tensor]]:
    """Some logits of the state's weights, for two fixed images."""
    x = random.uniform(random.key(0, setup.world.device), (2, *setup.shape))
    with torch.no_grad():
        dtype = tree.leaves(state.params)[0].dtype
        logits, _ = setup.model.apply(state.params, state.buffers, x.to(dtype))
    return {"what the model computes": [logits[:, :16]]}


def _changed_samples(before: Identity, setup: Setup) -> list[str]:
    now = {
        name: None if source is None else fingerprint(source)
        for name, source in _sources(setup).items()
        if name in before.samples
    }
    return _differing(before.samples, now)


def _settings_at(setup: Setup, step: int, history: History) -> dict[str, float]:
    """The settings of a step that has been taken, counted from 1 as in the history's rows."""
    epochs_before = (step - 1) // setup.steps_per_epoch
    return setup.settings(step - 1, history.scores[:epochs_before])


def _changed_settings(saved: SavedState, setup: Setup, reset_optimizer: bool) -> list[str]:
    """The settings that would not have had their recorded values in the steps so far."""
    rows = [*saved.latest.settings, *saved.history.rows]
    planned = [_settings_at(setup, int(row["step"]), saved.history) for row in rows]
    same_length = saved.identity.epochs == setup.experiment.epochs
    changed = []
    for name, setting in setup.experiment.settings.items():
        if reset_optimizer and name in ("lr", "weight_decay"):
            continue
        before = [row[name] for row in rows if name in row]
        now = [each[name] for row, each in zip(rows, planned, strict=True) if name in row]
        # Another length stretches the schedules, so then only constants are compared. A radius
        # is often a schedule with one value.
        is_constant = not callable(setting)
        if name == "eps" and len(set(before)) == 1:
            is_constant = is_constant or set(now) == {setup.settings(0)[name]}
        if (same_length or is_constant) and not all(map(math.isclose, before, now)):
            changed.append(f"the setting {name}")
    return changed


def _changed_method(
    before: Identity, setup: Setup, same_machine: bool, reset_optimizer: bool
) -> list[str]:
    """The first part of the method that has changed. Those after it then differ too."""
    stored = dict(before.method)
    if reset_optimizer:
        stored.pop(OPTIMISER, None)
    tolerance = _STAND_IN_TOLERANCE if same_machine else _LOOSE_TOLERANCE
    method_probe = partial(probe_method, setup)
    return probe.changed(stored, method_probe, setup.world.device, tolerance=tolerance)[:1]


def _changed_hooks(before: Identity, setup: Setup, same_machine: bool) -> list[str]:
    device = setup.world.device
    tolerance = _MODEL_TOLERANCE if same_machine else _LOOSE_TOLERANCE
    changed = []
    for name, hook_probe in hook_probes(setup).items():
        if name in before.method:
            changed += probe.changed(before.method, hook_probe, device, tolerance=tolerance)
    # A hook may depend on its rank, and the stored outputs are those of rank 0.
    return changed if setup.world.rank == 0 else []


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The entries that both have, and that differ. A later release may add others."""
    return [name for name in now if name in before and before[name] != now[name]]


def _refuse(changes: Sequence[str]) -> None:
    if changes:
        raise InputError(f"Cannot resume, because these have changed: {', '.join(changes)}.")
