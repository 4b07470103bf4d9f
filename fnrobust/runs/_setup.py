"""From an experiment to what the loop needs: the model as a function, the step and the batches."""

import inspect
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from .. import random, tree
from ..data import Augment, batch_augment, match_classes
from ..errors import InputError
from ..models import Model, check_model
from ..parallel import World
from ..speed.memory import available_bytes, is_out_of_memory
from ..training import Batch, Execution, Method, Objective, Sizes, State, Trainer, make_trainer
from ..training.frozen import frozen_names
from ..training.objectives.memory import memory_bytes, replays_of
from ..tree.types import Batches, Key
from .experiment import Experiment

_MIXING = "mix_probability"
"""The one setting that belongs to the loader's augmentation, and not to the method."""

_OWN_AUGMENT_STREAM = -2


class Setup:
    """An experiment, made ready for this process. Nothing in it changes during the run.

    Whatever cannot work is refused here, before a folder is made or any long work is done.

    Attributes:
        shape: Of an image in the last epoch, C×H×W.
        method: The experiment's method, at the first step's settings.
        validation: The experiment's, with its classes numbered as in training.
        memory_bytes: What the objective keeps for the examples.
    """

    def __init__(self, experiment: Experiment, world: World) -> None:
        # Building it anew lets its record notice settings that were changed in place.
        self.experiment = replace(experiment)
        self.world = world
        loader = experiment.loader
        self.shape = (loader.preprocess.channels, *loader.size_at(experiment.epochs))
        self.classes = len(loader.source.classes)
        self.sizes = Sizes(loader.examples, self.classes, self.shape, loader.batch_size)
        self.model = self._checked_model()
        self._augment = batch_augment(loader.augment, self.classes, mean=loader.mean)
        self._settings = {name: _schedule(each) for name, each in experiment.settings.items()}

        first_settings = {name: float(at(0, [])) for name, at in self._settings.items()}
        self.method = self.method_at(**first_settings)
        if not isinstance(self.method, Method):
            raise InputError(f"The method must be a Method, not {type(self.method).__name__}.")
        perturbation = self.method.perturbation
        self.batches_per_step = perturbation.batches if perturbation else 1
        self._replays = replays_of(self.method.objective)
        self.steps_per_epoch = loader.steps_per_epoch * self._replays
        self.total_steps = experiment.epochs * self.steps_per_epoch
        self.memory_bytes = memory_bytes(self.method.objective, self.sizes)
        if self.memory_bytes:
            _check_memory_fits(self.memory_bytes, world)

        self.validation = experiment.validation
        if self.validation is not None:
            source = match_classes(self.validation.source, loader.source.classes)
            self.validation = replace(self.validation, source=source)

    def settings(self, step: int, scores: Sequence[float | None] = ()) -> dict[str, float]:
        """The settings of a step, after epochs with these validation scores."""
        values = {name: float(at(step, list(scores))) for name, at in self._settings.items()}
        augment = self.experiment.loader.augment
        if augment.mix_off_epoch is not None:
            values[_MIXING] = float(augment.mix_probability_at(step // self.steps_per_epoch))
        return values

    def method_at(self, **settings: Any) -> Method:
        """The experiment's method at some settings, with no part of the loader's."""
        method = self.experiment.method
        if isinstance(method, Method):
            return method
        return method(**{name: value for name, value in settings.items() if name != _MIXING})

    def trainer(self, execution: Execution, *, donate: bool, stacked: bool = False) -> Trainer:
        """The step, with the loader's augmentation in front of the method's."""
        loaders_augment, method_at = self._augment, self.method_at

        def with_augmentation(**settings: Any) -> Method:
            method = method_at(**settings)

            def augment(batch: Batch, key: Key) -> Batch:
                batch = loaders_augment(batch, key, settings.get(_MIXING))
                if method.augment is None:
                    return batch
                return method.augment(batch, random.fold(key, _OWN_AUGMENT_STREAM))

            return method._replace(augment=augment)

        return make_trainer(
            self.model,
            with_augmentation,
            execution,
            world=self.world,
            sizes=self.sizes,
            donate=donate,
            stacked=stacked,
        )

    def initial_state(self) -> State:
        """The same on every process, though a user's module may differ between them."""
        execution = replace(self.experiment.execution, cuda_graph=False)
        key = random.key(self.experiment.seed, self.world.device)
        state = self.trainer(execution, donate=False).init(key, **self.settings(0))
        if self.world.size > 1:
            own = tree.leaves(state)
            of_rank_0 = self.world.first([tensor.cpu() for tensor in own])
            for tensor, value in zip(own, of_rank_0, strict=True):
                tensor.copy_(value)
        return state

    def sharing_frozen(self, state: State) -> State:
        """The state with the module's own frozen tensors in place of copies, to save memory.

        Only a module that was built from a spec is shared with: the user might change any other.
        """
        if self.experiment.spec is None:
            return state
        originals = {}
        for name in frozen_names(self.model):
            copy, original = state.buffers[name], self.model.buffers[name]
            same_layout = copy.device == original.device and copy.stride() == original.stride()
            if same_layout and torch.equal(copy, original):
                originals[id(copy)] = original
        return tree.map(lambda tensor: originals.get(id(tensor), tensor), state)

    def batches(self, steps: range) -> Generator[Batches, None, None]:
        """What each of these steps takes: a batch or a pair, which several steps may replay."""
        first, replays_done = divmod(steps.start, self._replays)
        end = math.ceil(steps.stop / self._replays)
        count = self.batches_per_step
        loaded = self.experiment.loader.batches(
            first * count, end * count, self.world, positions=True
        )
        with closing(loaded):
            taken: Iterable[Batches] = loaded if count == 1 else zip(loaded, loaded, strict=True)
            replayed = (each for each in taken for _ in range(self._replays))
            yield from islice(replayed, replays_done, replays_done + len(steps))

    def check_memory_lines_up(self) -> None:
        """Refuse an objective that keeps values for each pixel, if augmentation moves pixels."""
        objective: Objective = self.method.objective
        moving = _moving_augmentations(self.experiment.loader.augment)
        if not moving or not objective.memory or objective.unaligned:
            return
        for name, initial in objective.memory(self.sizes).items():
            if torch.as_tensor(initial).shape[-2:] == self.shape[-2:]:
                raise InputError(
                    f"The objective keeps {name!r} for each pixel of each example, but "
                    f"augment.{moving[0]} moves the pixels anew at each visit, so the two would "
                    "not line up. Turn that augmentation off. If the method does not need them to "
                    "line up, as FGSM-PGI does not, pass unaligned=True to its Objective."
                )

    def _checked_model(self) -> Model:
        module, loader, world = self.experiment.module, self.experiment.loader, self.world
        loader.batches(0, 0, world).close()  # This refuses a batch that the processes cannot share.
        parts = self.experiment.execution.accumulate
        part_size, remainder = divmod(loader.batch_size, world.size * parts)
        if remainder:
            where = f" on each of {world.size} processes" if world.size > 1 else ""
            raise InputError(
                f"A batch of {loader.batch_size} cannot be accumulated in {parts} equal parts"
                f"{where}."
            )
        weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
        if weight.dtype in (torch.float16, torch.bfloat16):
            raise InputError(
                f"The model's weights are {weight.dtype}. Make them float32, and set the precision."
            )
        count = min(part_size, 2) * loader.augment.splits
        x = random.uniform(random.key(0), (count, *self.shape)).to(weight)
        try:
            checked = check_model(module, x, train=True)
        except InputError as error:
            if error.__cause__ and is_out_of_memory(error.__cause__):
                raise error.__cause__ from None
            raise
        if checked.classes != self.classes:
            raise InputError(
                f"The model gives {checked.classes} logits, but the data has {self.classes} "
                "classes."
            )
        return checked.model


def _schedule(setting: Any) -> Callable[[int, list[float | None]], float]:
    """Any kind of setting, as a function of the step and the scores."""
    if not callable(setting):
        return lambda step, scores: setting
    if "scores" in inspect.signature(setting).parameters:
        return lambda step, scores: setting(step, scores=scores)
    return lambda step, scores: setting(step)


def _check_memory_fits(size: int, world: World) -> None:
    # Saving a state makes two more copies of it in the host's memory.
    on_host = available_bytes(torch.device("cpu"), world.size) / 3
    room = min(on_host, available_bytes(world.device, world.size))
    if size > room:
        raise InputError(
            f"The objective would keep {size / 1e9:.1f} GB for the examples, but there is "
            f"room to hold and save {room / 1e9:.1f} GB. Use fewer or smaller images, or an "
            "objective that keeps nothing for each example."
        )


def _moving_augmentations(augment: Augment) -> list[str]:
    geometric = ("pad", "resized_crop", "flip", "vertical_flip", "rotation")
    names = [name for name in geometric if getattr(augment, name)]
    if augment.policy != "none":
        names.append("policy")
    if augment.mixes:
        names.append("mixup" if augment.mixup else "cutmix")
    return names
