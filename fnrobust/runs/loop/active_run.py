"""One run in progress: its state, its history and its files, and what it does between steps."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
from torch import Tensor

from ... import tree
from ...errors import InputError
from ...training import Execution, State
from ...words import counted
from .._result import Run
from .._setup import Setup
from ..epoch_text import summary
from ..experiment import Row
from ..history import History
from ..resuming.identity import (
    IdentityCache,
    identity_of,
    latest_of,
    restore,
    with_saved_statistics,
)
from ..signals import StopRequest, StopRequested
from ..storage.retention import repair
from ..storage.seen import Seen
from ..storage.state_file import Identity, SavedState
from ..storage.writer import RunWriter, Save
from ..training_warnings import diagnose
from ..validation.candidates import candidates_of
from ..validation.closing import ClosingAttack, has_closing_attack
from ..validation.validator import Validator
from .rows import epoch_row, steps_row

Resume = bool | Literal["if-exists"]


class ActiveRun:
    """A run, alone or in a sweep. Every process has one, and only that of rank 0 writes or prints.

    Args:
        say: Prints a line, and with `warning=True` a warning.
    """

    state: State

    def __init__(
        self,
        setup: Setup,
        out: str,
        say: Callable[..., None],
        shared: IdentityCache,
        own_save: Save | None,
    ) -> None:
        self.setup = setup
        self.out = out
        self.history = History()
        self._world = setup.world
        self._say = say
        self._shared = shared
        self._own_save = own_save
        self._writer: RunWriter | None = None
        self._validator: Validator | None = None
        self._identity: Identity | None = None
        self._config_is_stale = False

    @property
    def progress(self) -> tuple[int, int]:
        """The steps and the epochs that are done."""
        return self.history.step, len(self.history.rows)

    @property
    def finished(self) -> bool:
        return len(self.history.rows) >= self.setup.experiment.epochs

    def settings(self, step: int) -> dict[str, float]:
        return self.setup.settings(step, self.history.scores)

    def say(self, line: str, *, warning: bool = False) -> None:
        """Print a line, and add it to the transcript."""
        if self._writer is not None:
            self.note(f"Warning: {line}" if warning else line)
            self._say(line, warning=warning)

    def note(self, line: str) -> None:
        """Add a line to the transcript alone."""
        if self._writer is not None:
            self._writer.transcript.add(line)

    def open(self, resume: Resume, reset_optimizer: bool) -> None:
        """Lock the folder, and begin from its saved state or else from a new one."""
        experiment = self.setup.experiment
        self.state = self.setup.initial_state()
        saved = None
        with self._world.together():
            if self._world.rank == 0:
                self._writer = RunWriter(self.out, resume, experiment, self._own_save)
                saved = self._writer.folder.saved_state()
        saved = self._world.first(saved)
        if saved is None:
            self.setup.check_memory_lines_up()
        else:
            self._resume_from(saved, reset_optimizer)
        self.state = self.setup.sharing_frozen(self.state)
        if self.setup.validation is not None:
            self._validator = Validator(self.setup, self.setup.validation)
        self.save()

        for line in experiment.introduction:
            self.say(line)
        warnings = list(experiment.loader.source.warnings)
        if experiment.validation is not None:
            warnings += experiment.validation.source.warnings
        for line in dict.fromkeys(warnings):
            self.note(f"Warning: {line}")  # These were shown when the data was opened.
        if saved is not None:
            self._repair_and_announce()

    def _resume_from(self, saved: SavedState, reset_optimizer: bool) -> None:
        self.setup = with_saved_statistics(self.setup, saved.identity)
        experiment = self.setup.experiment
        identity = identity_of(self.setup, self._shared)
        with self._world.together():
            restore(
                saved,
                identity,
                self.setup,
                self.state,
                out=self.out,
                reset_optimizer=reset_optimizer,
            )
        if saved.history.step > self.setup.total_steps:
            raise InputError(f"The run in {self.out} is already past {experiment.epochs} epochs.")
        if experiment.record is None and saved.identity.options:
            # The run began with a configuration, which still holds if the length does.
            if saved.identity.epochs == experiment.epochs:
                identity.options = saved.identity.options
            else:
                self._config_is_stale = True
        self.history, self._identity = saved.history, identity

    def _repair_and_announce(self) -> None:
        if self._writer is None:
            return
        lost = repair(self._writer.folder.path, self.history, self.setup.experiment.output)
        for name, epoch in lost.items():
            self.say(
                f"{name} in {self.out} is damaged or missing. It held epoch {epoch}, which the "
                "saved state cannot give back. Restore it from a copy, or use last.safetensors.",
                warning=True,
            )
        if not self.finished:
            self.say(f"Resuming {self.out} at step {self.history.step}.")
        elif lost:
            self.say(f"The run in {self.out} has no epochs left, but is not whole.")
        else:
            self.say(f"The run in {self.out} is already complete.")

    def start_writing(self) -> None:
        """Write the first files. A new run reads all of its data here, once a step has worked."""
        identity = self._identity or identity_of(self.setup, self._shared)
        experiment = self.setup.experiment
        with self._world.together():
            if self._writer is not None:
                train = self._shared.image_identities(experiment.loader.source)
                val = np.empty(0, np.uint64)
                if experiment.validation is not None:
                    val = self._shared.image_identities(experiment.validation.source)
                self._writer.start(identity, Seen(train, val), delete_config=self._config_is_stale)

    def record_execution(self, execution: Execution) -> None:
        """Have the files say that the steps are carried out otherwise than was planned."""
        if self._writer is not None:
            self._writer.experiment = replace(self._writer.experiment, execution=execution)

    def save(self) -> None:
        with self._world.together():
            if self._writer is not None:
                latest = latest_of(self.setup, self.state, self.history)
                self._writer.save(self.state, self.history, latest)

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        if self._writer is not None:
            self._writer.poll()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def try_validation(self) -> None:
        """Validate one batch, so that whatever would fail after an epoch fails now."""
        if self._validator is not None and self._validator.validation.every:
            self._validator.try_one_batch(self.state)

    def advance(
        self, state: State, sums: dict[str, float], step: int, seconds: Mapping[str, float]
    ) -> None:
        """Take over the result of some steps."""
        self.state = state
        self.history.step = step
        self.history.sums = sums
        for name, more in seconds.items():
            self.history.clock[name] += more

    def logs_at(self, steps_done: int) -> bool:
        every = self.setup.experiment.output.log_every
        return every > 0 and steps_done % every == 0

    def log_steps(self) -> None:
        row = steps_row(self.setup, self.history)
        self.history.logged = dict(self.history.sums)
        self.say(f"Step {self.history.step}/{self.setup.total_steps}: {summary(row)}")
        if self._writer is not None:
            self._writer.log_steps(row)

    def begin_epoch(self, request: StopRequest) -> None:
        """Do what comes before an epoch's first step. It may raise `StopRequested`."""
        history, validator = self.history, self._validator
        if validator and validator.validation.initial and history.step == 0 and not history.initial:
            history.initial = {"epoch": 0, "step": 0, **validator.validate(self.state, request)}
            self.say(f"Before training: {summary(history.initial)}")
            self.save()
        hook = self.setup.experiment.before_epoch
        state = hook(self.state, len(history.rows)) if hook else None
        if isinstance(state, State):
            self.state = _with_layout_of(self.state, state)
        elif state is not None:
            raise InputError(
                f"before_epoch must return the state or None, not {type(state).__name__}."
            )

    def end_epoch(self, request: StopRequest) -> None:
        """Validate, log and save. Raises `StopRequested` if the validation is interrupted."""
        experiment, history, validator = self.setup.experiment, self.history, self._validator
        epoch = len(history.rows) + 1
        began = time.perf_counter()
        validated: Row = {"score": None}
        if validator is not None and validator.is_due(epoch):
            validated = validator.validate(self.state, request)
        row = epoch_row(self.setup, history, validated, time.perf_counter() - began)
        if experiment.after_epoch is not None:
            more = experiment.after_epoch(self.state, dict(row)) or {}
            row.update({name: float(value) for name, value in more.items()})
        self.say(f"Epoch {epoch}/{experiment.epochs}: {summary(row)}")
        self._add_warnings(row)
        if epoch == experiment.epochs and has_closing_attack(self.setup.validation):
            self._add_closing_attack(row, request)
        self.history = History(
            history.step,
            [*history.rows, row],
            history.initial,
            attack_precision=history.attack_precision,
        )
        self.save()

    def _add_warnings(self, row: Row) -> None:
        """Record each warning in every epoch in which it holds, and print it once."""
        rows, validation = self.history.rows, self.setup.validation
        warnings = diagnose([*rows, row], len(validation.source) if validation else 0)
        if warnings:
            row["warnings"] = list(warnings)
        printed = {kind for earlier in rows for kind in earlier.get("warnings", ())}
        for kind in sorted(warnings.keys() - printed):
            self.say(warnings[kind], warning=True)

    def _add_closing_attack(self, row: Row, request: StopRequest) -> None:
        validation = self.setup.validation
        assert validation is not None
        self.save()  # Whatever happens now, no step has to be taken again.
        with self._world.together():
            best_tensors = self._writer.best_tensors() if self._writer else None
        best_tensors = self._world.first(best_tensors)
        best_row = self.history.best()
        candidates = candidates_of(validation.criterion, self.state, row, best_row, best_tensors)
        means = "a full attack" if validation.sigma is None else "proofs"
        self.say(f"Closing with {means} on {counted(len(candidates), 'candidate')}.")
        try:
            row["closing"] = ClosingAttack(self.setup, validation, request).run(candidates)
        except StopRequested:
            raise
        except Exception as error:  # The model is anyone's code, and its training must stand.
            if self._world.size > 1 and not isinstance(error, InputError):
                raise  # The other processes may not have met it.
            self.say(
                f"There is no closing figure, and those of the epochs overrate the model. {error}",
                warning=True,
            )
        else:
            row["elapsed_seconds"] += row["closing"]["seconds"]

    def result(self) -> Run:
        experiment = self.setup.experiment
        return Run(
            out=self.out,
            state=self.state,
            history=self.history.rows,
            best=self.history.best(),
            architecture=None if experiment.spec else experiment.module,
        )


def _with_layout_of(before: State, after: State) -> State:
    """A hook's state with the strides that a loaded one would have, so that resuming is exact."""
    originals = tree.named(before)

    def laid_out(name: str, tensor: Tensor) -> Tensor:
        original = originals.get(name, tensor)
        if tensor.shape != original.shape or tensor.stride() == original.stride():
            return tensor
        return tensor.new_empty_strided(original.shape, original.stride()).copy_(tensor)

    _, rebuild = tree.flatten(after)
    return rebuild([laid_out(name, tensor) for name, tensor in tree.named(after).items()])
