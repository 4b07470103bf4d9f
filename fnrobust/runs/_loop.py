"""The training loop, for one run or for several that share a graph."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from typing import Literal

import torch

from .. import tree
from ..errors import InputError, RunError
from ..parallel import World, pick_device
from ..speed.switches import training_kernels
from ..training import Execution
from ..training.stages import Batches
from ._console import Console, transcribed
from ._member import Member
from ._plan import Plan
from ._result import Run
from ._speed_ups import CheckedStep
from ._stack import Stack
from .experiment import Experiment, as_resumed
from .history import verdict
from .signals import Interrupted, Request, stop_requests

Resume = bool | Literal["if-exists"]

_CUDA_CHECK_STEPS = 25  # Looking at the loss waits for the device.


class Diverged(RunError):
    """The loss or the weights of the runs in `folders` are no longer finite."""

    def __init__(self, message: str, folders: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.folders = folders


def fit(
    experiment: Experiment,
    out: str | PathLike[str],
    *,
    resume: Resume = False,
    reset_optimizer: bool = False,
    world: World | None = None,
    progress: bool = True,
) -> Run:
    """Train, with validation, checkpoints and logs in `out`, which is a folder or an fsspec URL.

    Args:
        resume: True continues the run in `out`, exactly. "if-exists" starts one if there is
            none. With False, an `out` that holds a run is refused, and so is resuming with
            another model, method, setting or data.
        reset_optimizer: Resume with a fresh state of the optimiser, which may then be another.
        world: From `parallel.join`. By default this process alone, on CUDA if there is one.
        progress: Print a progress bar and a line for each epoch.

    Raises:
        Interrupted: After Ctrl-C or SIGTERM, once the state is saved.
        RunError: If the loss stops being finite or the disk is full. The last good state stays.
    """
    if reset_optimizer and resume is not True:
        raise InputError("reset_optimizer acts on a run that exists, so it needs resume=True.")
    world = world or World(device=pick_device(None))
    console = Console(progress and world.rank == 0)
    member = Member(Plan(as_resumed(experiment, str(out), resume), world), str(out), console.say)
    with stop_requests() as request, opened([member], resume, reset_optimizer):
        Loop([member], request, console).train()
        if best := member.history.best():
            member.say(verdict(best, member.history.closing()))
        with world.together():
            member.close()
    return member.result()


@contextmanager
def opened(
    members: Sequence[Member], resume: Resume, reset_optimizer: bool = False
) -> Iterator[None]:
    """Hold the members' folders and loaders, and set the kernels that they ask for."""
    if resume not in (True, False, "if-exists"):
        raise InputError(f'resume must be True, False or "if-exists", but is {resume!r}.')

    def note(line: str) -> None:
        for member in members:
            member.note(line)

    plan = members[0].plan
    with ExitStack() as stack:
        stack.enter_context(transcribed(note))
        for member in members:
            stack.callback(member.close)
            member.open(resume, reset_optimizer)
            stack.enter_context(member.plan.experiment.loader.keep_workers())
        if plan.world.device.type == "cuda":
            stack.enter_context(training_kernels(deterministic=plan.experiment.deterministic))
        yield


class Loop:
    """Trains open members to their end, in one stack.

    A crash can leave some members ahead of others. Those behind then catch up in a stack of the
    full size, since another size would round differently.
    """

    def __init__(self, members: Sequence[Member], request: Request, console: Console) -> None:
        self._members, self._request, self._console = members, request, console
        self._plan, self._world = members[0].plan, members[0].plan.world
        self._step = CheckedStep(self._plan, len(members) > 1, self._dropped)
        self._begun = False

    def train(self) -> None:
        """Raises `Interrupted`, `Diverged` or, at the first step of a stack, `Unstackable`."""
        plan, members = self._plan, self._members
        total, done = (
            plan.experiment.epochs * plan.steps_per_epoch,
            min(m.place for m in members)[0],
        )
        with self._console.bar(total, done, plan.experiment.loader.batch_size * len(members)):
            while places := [member.place for member in members if not member.finished]:
                step, epoch = min(places)
                behind = [member for member in members if member.place == (step, epoch)]
                start, end = epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch
                stop = min([end, *(later for later, _ in places if later > step)])
                self._stop_if(False)
                if step == start:
                    self._stop_if(not all(m.begin_epoch(self._stopping) for m in behind))
                if step < stop:
                    self._steps(behind, range(step, stop))
                if stop == end:
                    self._begin()
                    self._stop_if(not all(m.end_epoch(self._stopping) for m in behind), behind)
        self._begin()

    def _steps(self, active: Sequence[Member], steps: range) -> None:
        """Take these steps of one epoch, saving now and then, and when asked to stop."""
        world, output = self._world, self._plan.experiment.output
        seats = [member if member in active else active[0] for member in self._members]
        sums = [member.history.sums for member in seats]
        stack = Stack(self._plan, self._step, [member.state for member in seats], sums, steps)
        clock, saved_at = _Clock(), time.monotonic()
        with closing(_batches(active, seats, steps, clock)) as batches:
            for number, each in zip(steps, batches, strict=True):
                if not self._begun:
                    with clock.paused():
                        self._prepare(active, each)
                stack.step(number, each, [member.settings(number) for member in seats])
                self._console.advance()
                if not self._begun:
                    with clock.paused():
                        self._begin()
                last, urgent = number + 1 == steps.stop, world.size == 1 and self._stopping()
                logs = [m for m in active if m.logs_after(number)]
                quiet = world.device.type == "cuda" and (number + 1) % _CUDA_CHECK_STEPS
                if quiet and not (last or urgent or logs):
                    continue
                stopping, due = self._agree(time.monotonic() - saved_at >= output.save_minutes * 60)
                if last or stopping or due or logs or not stack.is_finite():
                    self._hand_back(stack, active, number + 1, clock)
                    for member in logs:
                        member.log_steps()
                    if stopping:
                        self._stop_if(True, active)
                    if due and not last:
                        saved_at = time.monotonic()
                        for member in active:
                            member.save()

    def _prepare(self, active: Sequence[Member], batches: list[Batches]) -> None:
        """Before the first step, find what would otherwise fail after the first epoch."""
        active[0].rehearse()
        if tuning := self._step.trainer.tuning(tree.stack(batches) if batches[1:] else batches[0]):
            active[0].say(f"Using {tuning}.")
        if self._step.execution.compile:
            active[0].say("Compiling the step. The first time takes a minute or more.")

    def _begin(self) -> None:
        """Nothing is written until there is something to resume."""
        if not self._begun:
            self._begun = True
            for member in self._members:
                member.begin()

    def _dropped(self, execution: Execution, warning: str) -> None:
        for member in self._members:
            member.use(execution)
        self._members[0].say(warning, warning=True)

    def _hand_back(
        self, stack: Stack, active: Sequence[Member], step: int, clock: "_Clock"
    ) -> None:
        """Give each member its state and sums, unless they are not finite."""
        results = dict(zip(self._members, stack.results(), strict=True))
        seconds = clock.lap()
        for member in active:
            if result := results[member]:
                member.advance(*result, step, seconds)
        if failed := [member.out for member in active if not results[member]]:
            for member in active:
                if results[member]:
                    member.save()
            raise Diverged(
                f"The loss or the weights became non-finite by step {step}. The last good state is "
                f"kept in {failed[0]}. Try a lower rate, or gradient clipping.",
                failed,
            )

    def _stopping(self) -> bool:
        return bool(self._request.signal)

    def _stop_if(self, interrupted: bool, unsaved: Sequence[Member] = ()) -> None:
        number = max(self._world.gather(self._request.signal))
        if interrupted or (number and not all(member.finished for member in self._members)):
            self._begin()
            for member in unsaved:
                member.save()
            step = min(member.history.step for member in self._members)
            raise Interrupted(f"Stopped at step {step}. The state is saved.", number)

    def _agree(self, due: bool) -> tuple[bool, bool]:
        """Whether any process is to stop, and whether any is due to save."""
        failure = None
        try:
            for member in self._members:
                member.poll()
        except (InputError, RunError) as error:
            failure = error
        flags = [self._stopping(), due, failure is not None]
        stopping, due, failed = self._world.sum(torch.tensor(flags, dtype=torch.int32)).tolist()
        if failed:
            raise next(error for error in self._world.gather(failure) if error)
        return bool(stopping), bool(due)


class _Clock:
    """The seconds of training, and those of it that were spent waiting for data."""

    def __init__(self) -> None:
        self.waiting, self._since = 0.0, time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def lap(self) -> dict[str, float]:
        now = time.perf_counter()
        seconds = {"training": now - self._since, "waiting": self.waiting}
        self.waiting, self._since = 0.0, now
        return seconds


def _batches(
    active: Sequence[Member], seats: Sequence[Member], steps: range, clock: _Clock
) -> Generator[list[Batches], None, None]:
    """For each step, the batch of the member in each seat of the stack."""
    with ExitStack() as stack:
        streams = {
            member: stack.enter_context(closing(member.plan.batches(steps.start, steps.stop)))
            for member in active
        }
        for _ in steps:
            began = time.perf_counter()
            batches = {member: next(stream) for member, stream in streams.items()}
            clock.waiting += time.perf_counter() - began
            yield [batches[member] for member in seats]
