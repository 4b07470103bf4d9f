"""The training loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Literal

import torch

from .._compile import tf32_products
from .._errors import InputError
from ..parallel import World, pick_device
from ._console import Console, transcribed
from ._experiment import Experiment, Run
from ._history import summary
from ._member import Member
from ._signals import stop_requests
from ._stack import Stack

Resume = bool | Literal["if-exists"]


def fit(
    experiment: Experiment,
    out: str | PathLike[str],
    *,
    resume: Resume = False,
    world: World | None = None,
    progress: bool = True,
) -> Run:
    """Train, with validation, checkpoints and logs in `out`, which is a folder or an fsspec URL.

    Args:
        resume: True continues the run in `out`, exactly. "if-exists" starts one if there is
            none. With False, an `out` that holds a run is refused.
        world: From `parallel.join`. By default this process alone, on CUDA if there is one.
        progress: Print a progress bar and a line for each epoch.

    Raises:
        Interrupted: After Ctrl-C or SIGTERM, once the state is saved.
        RunError: If the loss stops being finite or the disk is full. The last good state stays.
    """
    world = world or World(device=pick_device(None))
    console = Console(progress and world.rank == 0)
    member = Member(experiment, str(out), world, console.say)
    with stop_requests() as request, opened([member], resume):
        Stack([member], world, request, console).train()
        if best := member.history.best():
            weights = "EMA" if best["best_weights"] == "ema" else "live"
            figures = {name: value for name, value in best.items() if "val_" in name}
            member.say(f"Best: epoch {best['epoch']}, {weights} weights. {summary(figures)}")
        with world.together():
            member.close()
    return member.result()


@contextmanager
def opened(members: Sequence[Member], resume: Resume) -> Iterator[None]:
    """Hold the members' folders, and set the kernels that they ask for."""
    if resume not in (True, False, "if-exists"):
        raise InputError(f'resume must be True, False or "if-exists", but is {resume!r}.')

    def note(line: str) -> None:
        for member in members:
            if member.folder is not None:
                member.folder.note(line)

    with ExitStack() as stack:
        stack.enter_context(transcribed(note))
        for member in members:
            stack.callback(member.close)
            member.open(resume)
        if members[0].world.device.type == "cuda":
            stack.enter_context(_kernels(deterministic=members[0].experiment.deterministic))
        yield


@contextmanager
def _kernels(*, deterministic: bool) -> Iterator[None]:
    """TF32, and either tuned kernels or only those that give the same bits each time."""
    cudnn = torch.backends.cudnn
    tuned, strict = cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = not deterministic
    torch.use_deterministic_algorithms(deterministic or strict)
    try:
        with tf32_products(True):
            yield
    finally:
        cudnn.benchmark = tuned
        torch.use_deterministic_algorithms(strict)
