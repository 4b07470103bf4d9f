"""The training loop, for one run or for several whose steps are stacked with vmap."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from ... import tree
from ...errors import InputError, RunError
from ...speed.switches import training_kernels
from ...training import Execution
from ...tree.types import Batches
from ..signals import Interrupted, StopRequest, StopRequested
from .active_run import ActiveRun, Resume
from .attack_precision import chosen_precision
from .checked_step import CheckedStep
from .console import Console, copy_warnings
from .stepper import Stepper

_CUDA_CHECK_STEPS = 25  # Looking at the loss waits for the device.


class Diverged(RunError):
    """The loss or the weights of the runs in `folders` are no longer finite."""

    def __init__(self, message: str, folders: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.folders = folders


@contextmanager
def opened(
    runs: Sequence[ActiveRun], resume: Resume, reset_optimizer: bool = False
) -> Iterator[None]:
    """Hold the runs' folders and loaders, and set the kernels that they ask for."""
    if resume not in (True, False, "if-exists"):
        raise InputError(f'resume must be True, False or "if-exists", but is {resume!r}.')

    def note(line: str) -> None:
        for run in runs:
            run.note(line)

    setup = runs[0].setup
    with ExitStack() as stack:
        stack.enter_context(copy_warnings(note))
        for run in runs:
            stack.callback(run.close)
            run.open(resume, reset_optimizer)
            stack.enter_context(run.setup.experiment.loader.keep_workers())
        if setup.world.device.type == "cuda":
            stack.enter_context(training_kernels(deterministic=setup.experiment.deterministic))
        yield


class Loop:
    """Trains open runs to their end, all in one step.

    A crash can leave some runs ahead of others. Those behind then catch up in a stack of the full
    size, padded with copies, since another size would round differently.
    """

    def __init__(self, runs: Sequence[ActiveRun], request: StopRequest, console: Console) -> None:
        self._runs = runs
        self._request = request
        self._console = console
        self._setup = runs[0].setup
        self._world = self._setup.world
        self._step = CheckedStep(
            self._setup.trainer,
            self._setup.experiment.execution,
            automatic=self._setup.experiment.automatic,
            world=self._world,
            stacked=len(runs) > 1,
            dropped=partial(_on_speed_up_dropped, runs),
        )
        self._writing = False

    def train(self) -> None:
        """Raises `Interrupted`, `Diverged` or, at the first step of a stack, `Unstackable`."""
        steps_done = min(run.history.step for run in self._runs)
        images = self._setup.experiment.loader.batch_size * len(self._runs)
        with closing(self._step), self._console.bar(self._setup.total_steps, steps_done, images):
            while not all(run.finished for run in self._runs):
                self._stop_if_requested()
                self._advance()
        self._start_writing()

    def _advance(self) -> None:
        """Train the runs that are furthest behind, to their epoch's end or to the next run."""
        unfinished = [run for run in self._runs if not run.finished]
        step, epoch = min(run.progress for run in unfinished)
        active = [run for run in unfinished if run.progress == (step, epoch)]
        epoch_start = epoch * self._setup.steps_per_epoch
        epoch_end = epoch_start + self._setup.steps_per_epoch
        steps_ahead = [run.history.step for run in unfinished if run.history.step > step]
        until = min([epoch_end, *steps_ahead])
        if step == epoch_start:
            with suppress(StopRequested):
                for run in active:
                    run.begin_epoch(self._request)
            self._stop_if_requested()  # With no save, since resuming calls `before_epoch` again.
        try:
            if step < until:
                self._take_steps(active, range(step, until))
            if until == epoch_end:
                self._start_writing()
                for run in active:
                    run.end_epoch(self._request)
        except StopRequested:
            raise self._interruption(unsaved=active) from None

    def _take_steps(self, active: Sequence[ActiveRun], steps: range) -> None:
        """Take these steps of one epoch, saving now and then, and when asked to stop."""
        if self._setup.experiment.execution.attack_precision == "auto" and len(self._runs) == 1:
            precision = chosen_precision(active[0], self._step.trainer, announce=not self._writing)
            self._step.set_attack_precision(precision)
        padded = [run if run in active else active[0] for run in self._runs]
        states, sums = [run.state for run in padded], [run.history.sums for run in padded]
        stepper = Stepper(self._setup, self._step, states, sums, steps)
        timer = _Timer()
        save_seconds = 60 * self._setup.experiment.output.save_minutes
        next_save = time.monotonic() + save_seconds
        with closing(_batches(padded, steps, timer)) as stream:
            for step, batches in zip(steps, stream, strict=True):
                if not self._writing:
                    with timer.paused():
                        self._before_first_step(active[0], batches)
                stepper.step(step, batches, [run.settings(step) for run in padded])
                self._console.advance()
                if not self._writing:
                    with timer.paused():
                        self._start_writing()

                done = step + 1
                is_last = done == steps.stop
                logging = [run for run in active if run.logs_at(done)]
                if not (is_last or logging or self._is_time_to_check(done)):
                    continue
                stopping, saving = self._agree(time.monotonic() >= next_save)
                if is_last or logging or stopping or saving or not stepper.is_finite():
                    self._update_runs(stepper, active, done, timer)
                for run in logging:
                    run.log_steps()
                if stopping:
                    raise StopRequested
                if saving and not is_last:
                    next_save = time.monotonic() + save_seconds
                    for run in active:
                        run.save()

    def _is_time_to_check(self, steps_done: int) -> bool:
        if self._world.device.type != "cuda" or steps_done % _CUDA_CHECK_STEPS == 0:
            return True
        # Several processes must all check at the same step.
        return self._world.size == 1 and self._request.made

    def _before_first_step(self, run: ActiveRun, batches: list[Batches]) -> None:
        run.try_validation()
        batch = tree.stack(batches) if len(batches) > 1 else batches[0]
        tuning = self._step.trainer.tuning(batch)
        if tuning:
            run.say(f"Using {tuning}.")
        if self._step.execution.compile:
            run.say("Compiling the step. The first time takes a minute or more.")

    def _start_writing(self) -> None:
        """Nothing is written until there is something to resume."""
        if not self._writing:
            self._writing = True
            for run in self._runs:
                run.start_writing()

    def _update_runs(
        self, stepper: Stepper, active: Sequence[ActiveRun], steps_done: int, timer: "_Timer"
    ) -> None:
        """Give each run its state and its sums. Raise if those of any are not finite."""
        results = dict(zip(self._runs, stepper.results(), strict=True))
        finite = [run for run in active if results[run].is_finite()]
        seconds = timer.lap()
        for run in finite:
            run.advance(results[run].state, results[run].sums, steps_done, seconds)
        diverged = [run.out for run in active if run not in finite]
        if diverged:
            for run in finite:
                run.save()
            raise Diverged(
                f"The loss or the weights became non-finite by step {steps_done}. The last good "
                f"state is kept in {diverged[0]}. Try a lower rate, or gradient clipping.",
                diverged,
            )

    def _stop_if_requested(self) -> None:
        if any(self._world.gather(self._request.made)):
            raise self._interruption(unsaved=[])

    def _interruption(self, unsaved: Sequence[ActiveRun]) -> Interrupted:
        """Save, and make the error to stop with."""
        signal = max(self._world.gather(self._request.signal))
        self._start_writing()
        for run in unsaved:
            run.save()
        step = min(run.history.step for run in self._runs)
        return Interrupted(f"Stopped at step {step}. The state is saved.", signal)

    def _agree(self, save_is_due: bool) -> tuple[bool, bool]:
        """Whether any process is to stop, and whether any is to save. A failed save ends all."""
        failure = None
        try:
            for run in self._runs:
                run.poll()
        except (InputError, RunError) as error:
            failure = error
        flags = torch.tensor(
            [self._request.made, save_is_due, failure is not None], dtype=torch.int32
        )
        stopping, saving, failed = self._world.sum(flags).tolist()
        if failed:
            raise next(error for error in self._world.gather(failure) if error)
        return bool(stopping), bool(saving)


def _on_speed_up_dropped(runs: Sequence[ActiveRun], execution: Execution, warning: str) -> None:
    """Not a method of `Loop`, since a cycle would keep finished runs on the device."""
    asked_for = runs[0].setup.experiment.execution.attack_precision  # Not what "auto" chose.
    for run in runs:
        run.record_execution(replace(execution, attack_precision=asked_for))
    runs[0].say(warning, warning=True)


class _Timer:
    """The seconds of training, and those of it that were spent waiting for data."""

    def __init__(self) -> None:
        self.waiting = 0.0
        self._since = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def lap(self) -> dict[str, float]:
        """The seconds since the last lap, as in `History.clock`."""
        now = time.perf_counter()
        seconds = {"training": now - self._since, "waiting": self.waiting}
        self.waiting, self._since = 0.0, now
        return seconds


def _batches(
    runs: Sequence[ActiveRun], steps: range, timer: _Timer
) -> Generator[list[Batches], None, None]:
    """For each step, the batch of each run. A run that is listed twice is loaded once."""
    with ExitStack() as stack:
        streams = {
            run: stack.enter_context(closing(run.setup.batches(steps)))
            for run in dict.fromkeys(runs)
        }
        for _ in steps:
            began = time.perf_counter()
            batches = {run: next(stream) for run, stream in streams.items()}
            timer.waiting += time.perf_counter() - began
            yield [batches[run] for run in runs]
