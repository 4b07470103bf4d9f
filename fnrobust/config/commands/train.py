"""`fnrobust.train`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ... import parallel, runs
from ...errors import InputError
from ...models.origins import parse_origin
from ...runs.launch import must_spread, spread
from ...runs.signals import Resumable
from ...runs.storage.folder import CONFIG, holds_run
from ..building.experiment import settle
from ..loading.merge import Layer, check_trust, merge, silent
from ..loading.recipes import Warn
from ..loading.stored import as_at_start, stored_layers
from ..sections.schema import Config
from ._folder import folder_for
from ._request import Flags, Overrides, Request, make_request
from ._resuming import checked_against, how_to_resume

log = logging.getLogger("fnrobust")


def train(
    recipe: str | PathLike[str] | None = None,
    *,
    data: Any = None,
    read: Mapping[str, Any] | Sequence[str] | None = None,
    model: str | nn.Module | None = None,
    pretrained: bool = False,
    weights: str | PathLike[str] | None = None,
    attack: str | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    threats: str | Sequence[str] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    resume_if_exists: bool = False,
    reset_optimizer: bool = False,
    compile: bool | None = None,
    devices: int | None = None,
    set: Overrides = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> runs.Run:
    """Train a robust classifier, as `fnrobust train` does. The keywords are its flags.

    With no arguments, this trains a small CNN on a sample of Fashion-MNIST.

    Args:
        recipe: The name of a recipe, or a TOML file. The keywords override it.
        data: A name, a folder or a file; a pair of tensors or arrays; a `Dataset`; a
            `DataLoader`; or a dictionary of these under "train", "val" and "test".
        read: How to read data that could be read in two ways, such as `{"label": "true_label"}`.
        model: A name, `FILE.py:FACTORY`, or a module from [0, 1] images to logits. A module is
            not changed: the run's `module()` gives a trained copy.
        pretrained: Start from the named model's published weights.
        weights: A file or URL of weights to start from.
        attack: The attack of training: a name, "none" or `FILE.py:FACTORY`.
        norm: The threat model: a name or `FILE.py:FACTORY`.
        eps: Its radius for pixels in [0, 1], such as `8 / 255` or "8/255".
        threats: In place of those two, several to alternate between, as in "linf:8/255,l2:0.5".
        batch_size: The total over all devices.
        out: A folder or URL. By default a new folder in `runs/`.
        resume: Continue the run in `out`, with the settings that it stored.
        resume_if_exists: Continue the run in `out`, or start one if there is none.
        reset_optimizer: Resume with a fresh state of the optimiser, whose options may then change.
        compile: By default the step is compiled if the run is long enough.
        devices: Train in so many processes. The result then has no `state`.
        set: Any other options, as in `{"optimizer.lr": 0.1}` or `["optimizer.lr=0.1"]`.
        quiet: Print nothing but warnings.
        trust_code: Run the Python code that someone else's run names.

    Raises:
        InputError: For a mistake in the arguments, before any long work.
        RunError: If training fails. The last good state is kept.
        runs.Interrupted: After Ctrl-C or SIGTERM, once the state is saved.
    """
    flags = Flags(
        data=data,
        read=read,
        model=model,
        pretrained=pretrained,
        weights=weights,
        attack=attack,
        norm=norm,
        eps=eps,
        threats=threats,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        compile=compile,
        set=set,
    )
    request = make_request(
        recipe,
        flags,
        out=out,
        resume=resume,
        resume_if_exists=resume_if_exists,
        quiet=quiet,
        trust_code=trust_code,
    )
    if reset_optimizer and not resume:
        raise InputError("--reset-optimizer acts once, on a run that exists, so it needs --resume.")
    stored = stored_layers(request.out) if request.resume and request.out else []
    config = _config_of(request, stored, silent)
    job = _Job(request, stored, config, reset_optimizer)
    if must_spread(devices):
        run = spread(_train_in_a_worker, {"job": job}, devices, config.execution.device)
    else:
        run = _train(job)
    splits = None if request.shared.images is None else request.shared.splits(config)
    return replace(run, architecture=request.shared.module, data=splits)


class _Job(NamedTuple):
    """What each process is given.

    Attributes:
        stored: The configuration of the run that is resumed, as this machine sees it.
        config: The request's configuration, which says how the processes meet.
    """

    request: Request
    stored: list[Layer]
    config: Config
    reset_optimizer: bool


def _config_of(request: Request, stored: list[Layer], warn: Warn) -> Config:
    """The flags over the recipe or file or, with neither, over what the run stored."""
    layers = [*(request.layers or stored), Layer(request.flags)]
    config = merge(as_at_start(layers, stored), warn)
    check_trust(config, request.trust_code)
    return config


def _train_in_a_worker(job: _Job) -> runs.Run:
    """The run, less what is too large to send back."""
    return replace(_train(job), state=None, architecture=None, data=None)


def _train(job: _Job) -> runs.Run:
    request, execution = job.request, job.config.execution
    with parallel.join(execution.device, timeout=execution.timeout) as world:
        stored = world.first(job.stored)  # Other machines need not see the folder.
        with world.together():
            if request.resume is True and not stored and world.rank == 0:
                _check_resumes_without_config(request)
        with world.together():
            config, experiment = _build(request, stored, world)
            experiment = checked_against(
                experiment,
                stored,
                str(request.out),
                flags=request.flags,
                reset_optimizer=job.reset_optimizer,
            )
        label = _label(request, config) if request.out is None else ""
        with folder_for(request.out, label, world) as folder:
            try:
                return runs.fit(
                    experiment,
                    folder,
                    resume=request.resume,
                    reset_optimizer=job.reset_optimizer,
                    world=world,
                    progress=not request.quiet,
                )
            except Resumable as stop:
                stop.advice = how_to_resume("train", [config], folder, world)
                raise


def _check_resumes_without_config(request: Request) -> None:
    if not holds_run(str(request.out)):
        raise InputError(f"There is nothing to resume in {request.out}.")
    if not (request.layers or request.flags):
        raise InputError(
            f"The run in {request.out} has no {CONFIG}. Resume it with the call or the flags that "
            "began it."
        )


def _build(
    request: Request, stored: list[Layer], world: parallel.World
) -> tuple[Config, runs.Experiment]:
    config = _config_of(request, stored, log.warning if world.rank == 0 else silent)
    if not stored:
        return settle(config, world, request.shared)
    # A stored `compile = true` may be the run's own choice, which this machine need not honour.
    asks_for_it = request.layers or "execution.compile" in request.flags
    preferred = [] if asks_for_it else ["compile"]
    return settle(
        config, world, request.shared, fresh=False, resumed=request.out, preferred=preferred
    )


def _label(request: Request, config: Config) -> str:
    """What a new folder is named for."""
    if request.recipe:
        return Path(request.recipe).stem
    if request.shared.module is not None:
        return type(request.shared.module).__name__
    return Path(parse_origin(config.model.name).short_name).stem
