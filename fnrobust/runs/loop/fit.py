"""`runs.fit`: train one experiment."""

from os import PathLike

from ...errors import InputError
from ...parallel import World, pick_device
from .._result import Run
from .._setup import Setup
from ..epoch_text import verdict
from ..experiment import Experiment, as_resumed
from ..resuming.identity import IdentityCache
from ..signals import stop_requests
from ..storage.writer import Save
from .active_run import ActiveRun, Resume
from .console import Console
from .loop import Loop, opened


def fit(
    experiment: Experiment,
    out: str | PathLike[str],
    *,
    resume: Resume = False,
    reset_optimizer: bool = False,
    world: World | None = None,
    progress: bool = True,
    save: Save | None = None,
) -> Run:
    """Train, with validation, checkpoints and logs in `out`, which is a folder or an fsspec URL.

    Args:
        resume: True continues the run in `out`, exactly. "if-exists" starts one if there is
            none. With False, an `out` that holds a run is refused, and so is resuming with
            another model, method, setting or data.
        reset_optimizer: Resume with a fresh state of the optimiser, which may then be another.
        world: From `parallel.join`. By default this process alone, on CUDA if there is one.
        progress: Print a progress bar and a line for each epoch.
        save: `save(folder, checkpoint, is_best)` decides which epochs are kept, and how. It is
            called after each epoch, in a background thread of the first process, and what it
            writes in `folder` goes to `out`. Resuming calls it again for the last epoch. The state
            and the last and best checkpoints are written in any case, as the library reads them.

    Raises:
        Interrupted: After Ctrl-C or SIGTERM, once the state is saved.
        RunError: If the loss stops being finite or the disk is full. The last good state stays.
    """
    if reset_optimizer and resume is not True:
        raise InputError("reset_optimizer acts on a run that exists, so it needs resume=True.")
    world = world or World(device=pick_device(None))
    console = Console(progress and world.rank == 0)
    setup = Setup(as_resumed(experiment, str(out), resume), world)
    run = ActiveRun(setup, str(out), console.say, IdentityCache(), save)
    with stop_requests() as request, opened([run], resume, reset_optimizer):
        Loop([run], request, console).train()
        best = run.history.best()
        if best is not None:
            run.say(verdict(best, run.history.closing()))
        with world.together():
            run.close()
    return run.result()
