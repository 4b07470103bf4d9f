"""One run in progress: all that it does between steps."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import torch

from .. import random, tree
from .._errors import InputError
from ..data import batch_augment, fingerprint, match_classes
from ..models import Model, count_outputs, functional
from ..parallel import World
from ..training import Batch, Method, State, make_trainer
from ..training._stages import Batches
from ._experiment import Experiment, Row, Run
from ._folder import Folder
from ._history import History, diagnose, scored, summary
from ._validate import validate

FORMAT_VERSION = 1
"""Of the rows of `metrics.jsonl`."""

STEPS = "steps"
"""Among the sums of an epoch's metrics, the number of steps that they cover."""

_VALIDATION_STREAM = -1


class Member:
    """A run, with its state between the stretches that a `Stack` trains it for.

    Args:
        say: Prints a line, and with `warning=True` a warning.
    """

    def __init__(
        self, experiment: Experiment, out: str, world: World, say: Callable[..., None]
    ) -> None:
        self.experiment, self.out, self.world, self._say = experiment, out, world, say
        self.folder: Folder | None = None
        self.history = History()
        self.model, self.method = functional(experiment.module), _augmented(experiment)
        self.steps_per_epoch = experiment.loader.steps_per_epoch
        self._schedules = _schedules(experiment, self.steps_per_epoch)
        self._scores: list[float | None] = []
        self.validation = experiment.validation
        if self.validation is not None:
            source = match_classes(self.validation.source, experiment.loader.source.classes)
            self.validation = replace(self.validation, source=source)
        self.parts = self.method(**self.settings(0))
        self._width = self.parts.perturbation.batches if self.parts.perturbation else 1
        _check(experiment, self.model, world)

    def open(self, resume: bool | str) -> None:
        """Claim the folder, and take up the saved state or else a new one."""
        experiment, world, loader = self.experiment, self.world, self.experiment.loader
        execution = replace(experiment.execution, cuda_graph=False)
        trainer = make_trainer(self.model, self.method, execution, world=world)
        self.state = trainer.init(random.key(experiment.seed, world.device), **self.settings(0))
        self.identity: dict[str, Any] = {
            "the training data": fingerprint(loader.source),
            "the second source": loader.second and fingerprint(loader.second),
            "the validation data": self.validation and fingerprint(self.validation.source),
            "the batch size": loader.batch_size,
            "the steps in an epoch": self.steps_per_epoch,
            "the seed": experiment.seed,
            "the model's file": experiment.spec and experiment.spec.sha256,
        }
        saved = None
        with world.together():
            if world.rank == 0:
                self.folder = Folder(self.out, resume, experiment)
                saved, self.folder.saved = self.folder.saved, None
        if saved := world.first(saved):
            self.state, self.history = saved.restored(self.state, self.identity), saved.history
            self._scores = [row["score"] for row in self.history.rows]
            if self.history.step > experiment.epochs * self.steps_per_epoch:
                raise InputError(
                    f"The run in {self.out} is already past {experiment.epochs} epochs."
                )
        else:
            # A user's module may have been initialised differently in each process.
            first = world.first(tree.map(lambda t: t.cpu(), self.state) if world.size > 1 else None)
            self.state = self.state if first is None else _copied(first, self.state)
        self.save()
        for line in experiment.introduction:
            self.say(line)
        if saved and self.finished:
            self.say(f"The run in {self.out} is already complete.")
        elif saved:
            self.say(f"Resuming {self.out} at step {self.history.step}.")

    @property
    def finished(self) -> bool:
        return len(self.history.rows) >= self.experiment.epochs

    def say(self, line: str, *, warning: bool = False) -> None:
        if self.folder is not None:
            self.folder.note(f"Warning: {line}" if warning else line)
            self._say(line, warning=warning)

    def settings(self, step: int) -> dict[str, float]:
        return {name: float(at(step, self._scores)) for name, at in self._schedules.items()}

    def batches(self, start: int, stop: int) -> Iterator[Batches]:
        loader, width = self.experiment.loader, self._width
        with closing(loader.batches(start * width, stop * width, self.world)) as batches:
            yield from batches if width == 1 else zip(batches, batches, strict=True)

    def save(self) -> None:
        with self.world.together():
            if self.folder is not None:
                self.folder.save(self.state, self.history, self.identity)

    def begin_epoch(self, stopping: Callable[[], bool]) -> bool:
        """Do what comes before an epoch's first step. False if that was interrupted."""
        history = self.history
        if (
            history.step == 0
            and self.validation
            and self.validation.initial
            and not history.initial
        ):
            if (figures := self._validated(stopping)) is None:
                return False
            history.initial = {"epoch": 0, "step": 0, **figures}
            self.say(f"Before training: {summary(history.initial)}")
            self.save()
        if hook := self.experiment.before_epoch:
            self.state = hook(self.state, len(history.rows))
        return True

    def end_epoch(self, stopping: Callable[[], bool]) -> bool:
        """Validate, log and save. False if the validation was interrupted."""
        history, epochs, began = self.history, self.experiment.epochs, time.perf_counter()
        epoch, every = len(history.rows) + 1, self.validation.every if self.validation else 0
        due = every and (epoch % every == 0 or epoch == epochs)
        if (figures := self._validated(stopping) if due else {"score": None}) is None:
            return False
        sums, clock = dict(history.sums), history.clock
        count = max(sums.pop(STEPS), 1)
        images = self.steps_per_epoch * self._width * self.experiment.loader.batch_size
        validating = time.perf_counter() - began
        before = history.rows[-1]["elapsed_seconds"] if history.rows else 0
        row: Row = {
            "epoch": epoch,
            "step": history.step,
            **{f"train_{name}": total / count for name, total in sums.items()},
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
        if self.experiment.loader.skips:
            row["skipped_images"] = len(
                set().union(*self.world.gather(self.experiment.loader.skipped))
            )
        if hook := self.experiment.after_epoch:
            row.update({k: float(v) for k, v in (hook(self.state, dict(row)) or {}).items()})
        warned = {kind for earlier in history.rows for kind in earlier.get("warnings", ())}
        validation = self.experiment.validation
        if warnings := diagnose([*history.rows, row], len(validation.source) if validation else 0):
            row["warnings"] = list(warnings)
        self.history = History(history.step, [*history.rows, row], history.initial)
        self._scores.append(row["score"])
        self.say(f"Epoch {epoch}/{epochs}: {summary(row)}")
        for kind in sorted(warnings.keys() - warned):
            self.say(warnings[kind], warning=True)
        self.save()
        return True

    def close(self) -> None:
        folder, self.folder = self.folder, None
        if folder is not None:
            folder.close()

    def result(self, *, with_state: bool = True, failure: str | None = None) -> Run:
        return Run(
            out=self.out,
            state=self.state if with_state else None,
            history=self.history.rows,
            best=self.history.best(),
            failure=failure,
        )

    def _validated(self, stopping: Callable[[], bool]) -> Row | None:
        assert self.validation is not None
        experiment, state = self.experiment, self.state
        key, row = random.fold(random.key(experiment.seed), _VALIDATION_STREAM), {}
        for prefix, weights in (("val", (state.params, state.buffers)), ("ema_val", state.ema)):
            if weights is not None:
                how = experiment.loader.preprocess, experiment.execution, key, self.world, stopping
                if (figures := validate(self.validation, self.model, weights, *how)) is None:
                    return None
                row.update({f"{prefix}_{name}": value for name, value in figures.items()})
        return {**row, **scored(row, self.validation.criterion)}


def _schedules(experiment: Experiment, steps_per_epoch: int) -> dict[str, Callable[..., float]]:
    """Each setting as a function of the step and the scores."""

    def uniform(setting: Any) -> Callable[..., float]:
        if not callable(setting):
            return lambda step, scores: setting
        if "scores" in inspect.signature(setting).parameters:
            return lambda step, scores: setting(step, scores=scores)
        return lambda step, scores: setting(step)

    settings, augment = dict(experiment.settings), experiment.loader.augment
    if augment.mix_off_epoch is not None:
        settings["mix_probability"] = lambda s: augment.mix_probability_at(s // steps_per_epoch)
    return {name: uniform(setting) for name, setting in settings.items()}


def _augmented(experiment: Experiment) -> Callable[..., Method]:
    """The experiment's method, with the loader's augmentation in front."""
    loader, given = experiment.loader, experiment.method
    standard = batch_augment(loader.augment, len(loader.source.classes), mean=loader.mean)

    def method(mix_probability: Any = None, **settings: Any) -> Method:
        built = given if isinstance(given, Method) else given(**settings)
        return built._replace(augment=partial(augment, built.augment, mix_probability))

    def augment(own: Any, mix_probability: Any, batch: Batch, key: Any) -> Batch:
        batch = standard(batch, key, mix_probability)
        return batch if own is None else own(batch, random.fold(key, -2))

    return method


def _check(experiment: Experiment, model: Model, world: World) -> None:
    """Refuse what would otherwise fail at the first step, after the folder has been made."""
    loader, parts = experiment.loader, experiment.execution.accumulate
    loader.batches(0, 0, world).close()
    if loader.batch_size % (world.size * parts):
        raise InputError(
            f"A batch of {loader.batch_size} cannot be accumulated in {parts} equal parts"
            + (f" on each of {world.size} processes." if world.size > 1 else ".")
        )
    shape = (loader.preprocess.channels, *loader.size_at(experiment.epochs))
    outputs, classes = count_outputs(experiment.module, shape), len(loader.source.classes)
    if outputs != classes:
        raise InputError(f"The model gives {outputs} logits, but the data has {classes} classes.")
    share = loader.batch_size // (world.size * parts) * loader.augment.splits
    _try_training(model, shape, min(share, 2 * loader.augment.splits))


def _try_training(model: Model, shape: tuple[int, ...], count: int) -> None:
    like = next(iter(model.params.values()), torch.empty(0))
    if like.dtype in (torch.float16, torch.bfloat16):
        raise InputError(
            f"The model's weights are {like.dtype}. Make them float32, and set the precision."
        )
    x, key = like.new_zeros((count, *shape)), random.key(0, like.device)
    try:
        with torch.no_grad(), random.forked(key, like.device):
            logits = model.apply(model.params, model.buffers, x, train=True, key=key)[0]
    except ValueError as error:
        raise InputError(f"The model cannot train on {count} image at a time: {error}") from error
    if not isinstance(logits, torch.Tensor):
        raise InputError(
            f"In training mode the model must give logits alone, but gave {type(logits).__name__}."
        )


def _copied(values: State, into: State) -> State:
    return tree.map(lambda value, slot: slot.copy_(value), values, into)
