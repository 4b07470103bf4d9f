"""One run in progress: its state, its history and its folder, and what it does between steps."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from .. import tree
from ..errors import InputError
from ..training import Execution, State
from ..words import counted
from ._alignment import check_alignment
from ._candidates import candidates_of, weights_of
from ._closing import Stopped, closing_figure, ends_with_attack
from ._plan import Plan
from ._result import Run
from ._statistics import statistics_of, with_saved_statistics
from .experiment import Row
from .history import PREFIXES, History, diagnose, means, scored, summary
from .identity import Contents, check_same, identity_of, mark_of
from .storage.folder import Folder
from .storage.state_file import Saved

FORMAT_VERSION = 1
"""Of the rows of `metrics.jsonl` and `steps.jsonl`."""

_UNMOVED = 0.99
"""An epoch's attack did nothing if it returned this share of the images unchanged."""


class Member:
    """A run, alone or in a sweep. Every process has one, and that of rank 0 holds the folder.

    Args:
        say: Prints a line, and with `warning=True` a warning.
    """

    def __init__(
        self, plan: Plan, out: str, say: Callable[..., None], contents: Contents | None = None
    ) -> None:
        self.plan, self.out, self._say = plan, out, say
        self.history, self._contents = History(), contents or Contents()
        self._experiment, self._world = plan.experiment, plan.world
        self._folder: Folder | None = None
        self._identity: dict[str, Any] = {}

    def open(self, resume: bool | str, reset_optimizer: bool) -> None:
        """Claim the folder, and take up the saved state or else a new one."""
        experiment, world, saved = self._experiment, self._world, None
        self.state = self.plan.initial_state()
        with world.together():
            if world.rank == 0:
                self._folder = Folder(self.out, resume, experiment)
                saved = self._folder.saved()
        if saved := world.first(saved):
            self._take_up(saved, reset_optimizer)
        else:
            check_alignment(self.plan)
        self.state = self.plan.sharing_frozen(self.state)
        self.save()
        for line in experiment.introduction:
            self.say(line)
        held_out = experiment.validation.source.warnings if experiment.validation else ()
        for line in dict.fromkeys([*experiment.loader.source.warnings, *held_out]):
            self.note(f"Warning: {line}")
        damaged = self._folder.damaged(self.history) if self._folder and saved else {}
        for name, epoch in damaged.items():
            self.say(
                f"{name} in {self.out} is damaged or missing. It held epoch {epoch}, which the "
                "saved state cannot give back. Restore it from a copy, or use last.safetensors.",
                warning=True,
            )
        if saved and not self.finished:
            self.say(f"Resuming {self.out} at step {self.history.step}.")
        elif saved:
            how = "has no epochs left, but is not whole" if damaged else "is already complete"
            self.say(f"The run in {self.out} {how}.")

    def _take_up(self, saved: Saved, reset_optimizer: bool) -> None:
        self.plan = with_saved_statistics(self.plan, saved)
        self._identity = identity_of(self.plan, self._contents)
        with self._world.together():
            self.state = check_same(
                saved, self._identity, self.plan, self.state, self.out, reset_optimizer
            )
        self.history = saved.history
        if self.history.step > (epochs := self._experiment.epochs) * self.plan.steps_per_epoch:
            raise InputError(f"The run in {self.out} is already past {epochs} epochs.")
        if self._experiment.record is None and (options := saved.identity.get("options")):
            # The run was configured, and the configuration still holds if the length does.
            same = saved.identity["epochs"] == epochs
            self._identity.update({"options": options} if same else {"outgrown": True})

    @property
    def place(self) -> tuple[int, int]:
        """The steps and the epochs that are done."""
        return self.history.step, len(self.history.rows)

    @property
    def finished(self) -> bool:
        return len(self.history.rows) >= self._experiment.epochs

    def settings(self, step: int) -> dict[str, float]:
        return self.plan.settings(step, self.history.scores)

    def say(self, line: str, *, warning: bool = False) -> None:
        if self._folder is not None:
            self.note(f"Warning: {line}" if warning else line)
            self._say(line, warning=warning)

    def note(self, line: str) -> None:
        if self._folder is not None:
            self._folder.note(line)

    def use(self, execution: Execution) -> None:
        """Record that the steps are carried out otherwise than was planned."""
        self._experiment = replace(self._experiment, execution=execution)
        if self._folder is not None:
            self._folder.experiment = self._experiment

    def begin(self) -> None:
        """Let the folder write. A new run reads all of its data here, once a step has worked."""
        self._identity = self._identity or identity_of(self.plan, self._contents)
        validation, identities = self._experiment.validation, self._contents.identities
        with self._world.together():
            if self._folder is not None:
                train = identities(self._experiment.loader.source)
                self._folder.begin(
                    self._identity, train, identities(validation.source) if validation else None
                )

    def save(self) -> None:
        with self._world.together():
            if self._folder is not None:
                mark = mark_of(self.plan, self.state, self.history) | statistics_of(self.plan)
                self._folder.save(self.state, self.history, mark)

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        if self._folder is not None:
            self._folder.poll()

    def rehearse(self) -> None:
        if (validator := self.plan.validator) and validator.validation.every:
            validator.rehearse((self.state.params, self.state.buffers))

    def advance(
        self, state: State, sums: dict[str, float], step: int, seconds: Mapping[str, float]
    ) -> None:
        self.state, self.history.step, self.history.sums = state, step, sums
        for name, more in seconds.items():
            self.history.clock[name] += more

    def logs_after(self, step: int) -> bool:
        every = self._experiment.output.log_every
        return bool(every) and (step + 1) % every == 0

    def log_steps(self) -> None:
        """Log the means over the steps since the last such line, or since the epoch began."""
        history, plan = self.history, self.plan
        window = {name: v - history.logged.get(name, 0.0) for name, v in history.sums.items()}
        history.logged = dict(history.sums)
        row = {"epoch": len(history.rows) + 1, "step": history.step, **self._training(window)}
        row |= {**self.settings(history.step - 1), "format_version": FORMAT_VERSION}
        total = self._experiment.epochs * plan.steps_per_epoch
        self.say(f"Step {history.step}/{total}: {summary(row)}")
        if self._folder is not None:
            self._folder.log_steps(row)

    def begin_epoch(self, stopping: Callable[[], bool]) -> bool:
        """Do what comes before an epoch's first step. False if that was interrupted."""
        history, validation = self.history, self._experiment.validation
        if history.step == 0 and validation and validation.initial and not history.initial:
            if (figures := self._validated(stopping)) is None:
                return False
            history.initial = {"epoch": 0, "step": 0, **figures}
            self.say(f"Before training: {summary(history.initial)}")
            self.save()
        hook = self._experiment.before_epoch
        if hook and (state := hook(self.state, len(history.rows))) is not None:
            if not isinstance(state, State):
                raise InputError(
                    f"before_epoch must return the state or None, not {type(state).__name__}."
                )
            self.state = _like(self.state, state)
        return True

    def end_epoch(self, stopping: Callable[[], bool]) -> bool:
        """Validate, log and save. False if the validation was interrupted."""
        experiment, history, began = self._experiment, self.history, time.perf_counter()
        epoch, validation = len(history.rows) + 1, experiment.validation
        every = validation.every if validation else 0
        due = every and (epoch % every == 0 or epoch == experiment.epochs)
        if (figures := self._validated(stopping) if due else {"score": None}) is None:
            return False
        row = self._row(figures, time.perf_counter() - began)
        if hook := experiment.after_epoch:
            row.update({k: float(v) for k, v in (hook(self.state, dict(row)) or {}).items()})
        warned = {kind for earlier in history.rows for kind in earlier.get("warnings", ())}
        if warnings := diagnose([*history.rows, row], len(validation.source) if validation else 0):
            row["warnings"] = list(warnings)
        self.say(f"Epoch {epoch}/{experiment.epochs}: {summary(row)}")
        for kind in sorted(warnings.keys() - warned):
            self.say(warnings[kind], warning=True)
        closes = epoch == experiment.epochs and ends_with_attack(validation)
        if closes and not self._add_closing(row, stopping):
            return False
        self.history = History(history.step, [*history.rows, row], history.initial)
        self.save()
        return True

    def _add_closing(self, row: Row, stopping: Callable[[], bool]) -> bool:
        """Attack the candidates, and note the result in the last row. False if interrupted."""
        self.save()  # Whatever happens now, no step has to be taken again.
        with self._world.together():
            stored = self._folder.best_tensors() if self._folder else None
        earlier, stored = self.history.best(), self._world.first(stored)
        candidates = candidates_of(self.plan, self.state, row, earlier, stored)
        self.say(f"Closing with a full attack on {counted(len(candidates), 'candidate')}.")
        try:
            row["closing"] = closing_figure(self.plan, candidates, stopping)
        except Stopped:
            return False
        except Exception as error:  # The model is anyone's code, and its training must stand.
            if self._world.size > 1 and not isinstance(error, InputError):
                raise  # The other processes may not have met it.
            self.say(
                f"There is no closing figure, and those of the epochs overrate the model. {error}",
                warning=True,
            )
        else:
            row["elapsed_seconds"] += row["closing"]["seconds"]
        return True

    def close(self) -> None:
        folder, self._folder = self._folder, None
        if folder is not None:
            folder.close()

    def result(self, *, in_sweep: bool = False, failure: str | None = None) -> Run:
        experiment = self._experiment
        return Run(
            out=self.out,
            state=None if in_sweep else self.state,
            history=self.history.rows,
            best=self.history.best(),
            failure=failure,
            architecture=None if in_sweep or experiment.spec else experiment.module,
        )

    def _row(self, figures: Row, validating: float) -> Row:
        history, clock, loader = self.history, self.history.clock, self._experiment.loader
        images = self.plan.steps_per_epoch * self.plan.width * loader.batch_size
        before = history.rows[-1]["elapsed_seconds"] if history.rows else 0
        row: Row = {
            "epoch": len(history.rows) + 1,
            "step": history.step,
            **self._training(history.sums),
            "val_accuracy": None,
            "val_robust_accuracy": None,
            **figures,
            **self.settings(history.step - 1),
            "images_per_second": images / clock["training"],
            "data_wait": clock["waiting"] / clock["training"],
            "validation_seconds": validating,
            "elapsed_seconds": before + clock["training"] + validating,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "format_version": FORMAT_VERSION,
        }
        if loader.skips:
            row["skipped_images"] = len(set().union(*self._world.gather(loader.skipped)))
        return row

    def _training(self, sums: Mapping[str, float]) -> Row:
        """The means of the steps' metrics, with no robust accuracy if the attack did nothing."""
        figures, record = means(sums), self._experiment.record
        if record and record.options["attack.name"] == "none":
            return {
                k: v for k, v in figures.items() if not k.endswith(("_unmoved", "_robust_accuracy"))
            }
        unmoved = figures.get("train_unmoved", 0) >= _UNMOVED
        if unmoved and self.settings(self.history.step - 1).get("eps", 1):
            figures["train_robust_accuracy"] = None
        return figures

    def _validated(self, stopping: Callable[[], bool]) -> Row | None:
        validator, state, row = self.plan.validator, self.state, {}
        assert validator is not None
        for kind, weights in weights_of(state).items():
            if (figures := validator(weights, stopping)) is None:
                return None
            row.update({PREFIXES[kind] + name: value for name, value in figures.items()})
        return {**row, **scored(row, validator.validation.criterion)}


def _like(before: State, after: State) -> State:
    """A hook's state, in the memory layout that a loaded one would have."""
    slots = tree.named(before)

    def laid_out(name: str, leaf: Any) -> Any:
        slot = slots.get(name, leaf)
        if leaf.shape != slot.shape or leaf.stride() == slot.stride():
            return leaf
        return leaf.new_empty_strided(slot.shape, slot.stride()).copy_(leaf)

    return tree.flatten(after)[1]([laid_out(*each) for each in tree.named(after).items()])
