"""`fnrobust.train`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from .. import parallel, runs
from ..errors import InputError
from ..models.published.hub import is_hub, short
from ..runs.launch import must_spread, spread
from ..runs.signals import Resumable
from ..runs.storage.folder import CONFIG, holds_run
from ._build import settle
from ._request import Request, Settings, folder_for, request_of, way_to_resume
from ._resume import as_begun, resuming, saved_layers
from ._trust import check_trust
from .layers import Layer, merge, unheard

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
    set: Settings = None,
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
    keywords = dict(locals())
    request = request_of(keywords)
    saved = saved_layers(request.out) if request.resume and request.out else []
    config = merge(_layers(request, saved), unheard)
    check_trust(config, trust_code)
    if must_spread(devices):
        run = spread(_in_a_worker, keywords, devices, config.execution.device)
    else:
        with parallel.join(config.execution.device, timeout=config.execution.timeout) as world:
            # Other machines need not see the folder.
            run = _train(request, world.first(saved), keywords, world)
    splits = None if request.shared.images is None else request.shared.splits(config)
    return replace(run, architecture=request.shared.model, data=splits)


def _in_a_worker(**keywords: Any) -> runs.Run:
    return replace(train(**keywords), state=None, architecture=None, data=None)


def _layers(request: Request, saved: list[Layer]) -> list[Layer]:
    return as_begun([*(request.given or saved), Layer(request.flags)], saved)


def _train(
    request: Request, saved: list[Layer], keywords: dict[str, Any], world: parallel.World
) -> runs.Run:
    out, reset = request.out, keywords["reset_optimizer"]
    with world.together():
        if request.resume is True and out and not saved and world.rank == 0:
            if not holds_run(out):
                raise InputError(f"There is nothing to resume in {out}.")
            if not (request.given or request.flags):
                raise InputError(
                    f"The run in {out} has no {CONFIG}. Resume it with the call or the flags that "
                    "began it."
                )
    with world.together():
        config = merge(_layers(request, saved), unheard if world.rank else log.warning)
        check_trust(config, request.trust_code)
        asked = request.given or "execution.compile" in request.flags
        preferred = ["compile"] if saved and not asked else []
        resumed = out if saved else None
        config, experiment = settle(
            config, world, request.shared, fresh=not saved, resumed=resumed, preferred=preferred
        )
        experiment = resuming(experiment, saved, request.flags, str(out), reset)
    name = config.model.name
    name = short(name) if is_hub(name) else name.partition(":")[0]
    name = name if request.shared.model is None else type(request.shared.model).__name__
    with folder_for(out, Path(keywords["recipe"] or name).stem, world) as folder:
        try:
            return runs.fit(
                experiment,
                folder,
                resume=request.resume,
                reset_optimizer=reset,
                world=world,
                progress=not keywords["quiet"],
            )
        except Resumable as stop:
            stop.advice = way_to_resume("train", [config], folder, world)
            raise
