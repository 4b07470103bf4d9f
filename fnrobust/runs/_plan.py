"""An experiment in the form that the loop runs: checked, and with nothing that changes."""

import inspect
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from .. import random, tree
from ..data import batch_augment, match_classes
from ..errors import InputError
from ..models import Model, admit
from ..parallel import World
from ..training import Batch, Execution, Method, Sizes, State, Trainer, make_trainer
from ..training.frozen import frozen_names
from ..training.objectives.remembering import memory_bytes, replays_of
from ..training.stages import Batches
from ..tree.memory import is_out_of_memory
from ._memory import room_on
from ._validate import Validator
from .experiment import Experiment

_VALIDATION_STREAM = -1
_MIXING = "mix_probability"


class Plan:
    """Whatever cannot work is refused here, before a folder is made or any long work is done.

    Attributes:
        shape: Of an image in the last epoch, C×H×W.
        parts: The method at the first step's settings.
        width: The batches that a step takes.
        replays: The steps that take the same batches.
        remembered: The bytes that the objective keeps for the examples.
    """

    def __init__(self, experiment: Experiment, world: World) -> None:
        experiment = replace(experiment)  # Its record notices settings that were changed in place.
        loader = experiment.loader
        self.experiment, self.world = experiment, world
        self.steps_per_epoch = loader.steps_per_epoch
        self.shape = (loader.preprocess.channels, *loader.size_at(experiment.epochs))
        self.classes = len(loader.source.classes)
        self.sizes = Sizes(loader.examples, self.classes, self.shape, loader.batch_size)
        self.model = self._admitted()
        self._schedules = _schedules(experiment, lambda step: step // self.steps_per_epoch)
        self._augment = batch_augment(loader.augment, self.classes, mean=loader.mean)
        self.parts = self.own_method(**self.settings(0))
        if not isinstance(self.parts, Method):
            raise InputError(f"The method must be a Method, not {type(self.parts).__name__}.")
        self.width = self.parts.perturbation.batches if self.parts.perturbation else 1
        self.replays = replays_of(self.parts.objective)
        self.steps_per_epoch *= self.replays
        self.remembered = memory_bytes(self.parts.objective, self.sizes)
        if self.remembered:
            _check_room(self.remembered, world)
        self.validator = None
        if (validation := experiment.validation) is not None:
            source = match_classes(validation.source, loader.source.classes)
            key = random.fold(random.key(experiment.seed), _VALIDATION_STREAM)
            how = self.model, loader.preprocess, experiment.execution, key, world
            self.validator = Validator(replace(validation, source=source), *how)

    def settings(self, step: int, scores: Sequence[float | None] = ()) -> dict[str, float]:
        """The settings of a step, after epochs with these validation scores."""
        return {name: float(at(step, list(scores))) for name, at in self._schedules.items()}

    def own_method(self, **settings: Any) -> Method:
        """The experiment's method, with no part of the loader's."""
        method = self.experiment.method
        own = {name: value for name, value in settings.items() if name != _MIXING}
        return method if isinstance(method, Method) else method(**own)

    def trainer(self, execution: Execution, *, donate: bool, stacked: bool = False) -> Trainer:
        """The step, with the loader's augmentation in front of the method's."""
        standard, own_method = self._augment, self.own_method

        def augment(own: Any, mix_probability: Any, batch: Batch, key: Any) -> Batch:
            batch = standard(batch, key, mix_probability)
            return batch if own is None else own(batch, random.fold(key, -2))

        def method(**settings: Any) -> Method:
            built = own_method(**settings)
            return built._replace(augment=partial(augment, built.augment, settings.get(_MIXING)))

        how = {"world": self.world, "sizes": self.sizes, "donate": donate, "stacked": stacked}
        return make_trainer(self.model, method, execution, **how)  # type: ignore[arg-type]

    def initial_state(self) -> State:
        """The same on every process, though a user's module may differ between them."""
        world, execution = self.world, replace(self.experiment.execution, cuda_graph=False)
        key = random.key(self.experiment.seed, world.device)
        state = self.trainer(execution, donate=False).init(key, **self.settings(0))
        if world.size == 1:
            return state
        first = world.first(tree.map(lambda t: t.cpu(), tree.leaves(state)))
        for slot, value in zip(tree.leaves(state), first, strict=True):
            slot.copy_(value)
        return state

    def sharing_frozen(self, state: State) -> State:
        """The state with the module's own frozen tensors, if it was built from a spec."""
        own = {}
        for name in frozen_names(self.model) if self.experiment.spec else ():
            a, b = state.buffers[name], self.model.buffers[name]
            if (a.device, a.stride()) == (b.device, b.stride()) and torch.equal(a, b):
                own[id(a)] = b
        return tree.map(lambda t: own.get(id(t), t), state) if own else state

    def batches(self, start: int, stop: int) -> Generator[Batches, None, None]:
        loader, width, replays = self.experiment.loader, self.width, self.replays
        (first, done), last = divmod(start, replays), -(-stop // replays)
        batches = loader.batches(first * width, last * width, self.world, positions=True)
        with closing(batches):
            taken: Iterable[Batches] = batches if width == 1 else zip(batches, batches, strict=True)
            replayed = (each for each in taken for _ in range(replays))
            yield from islice(replayed, done, None if stop % replays == 0 else done + stop - start)

    def _admitted(self) -> Model:
        module, loader, world = self.experiment.module, self.experiment.loader, self.world
        parts, views = self.experiment.execution.accumulate, loader.augment.splits
        loader.batches(0, 0, world).close()
        if loader.batch_size % (world.size * parts):
            raise InputError(
                f"A batch of {loader.batch_size} cannot be accumulated in {parts} equal parts"
                + (f" on each of {world.size} processes." if world.size > 1 else ".")
            )
        like = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
        if like.dtype in (torch.float16, torch.bfloat16):
            raise InputError(
                f"The model's weights are {like.dtype}. Make them float32, and set the precision."
            )
        count = min(loader.batch_size // (world.size * parts), 2) * views
        x = random.uniform(random.key(0), (count, *self.shape)).to(like)
        try:
            admitted = admit(module, x, train=True)
        except InputError as error:
            if error.__cause__ and is_out_of_memory(error.__cause__):
                raise error.__cause__ from None
            raise
        if admitted.classes != self.classes:
            raise InputError(
                f"The model gives {admitted.classes} logits, but the data has {self.classes} "
                "classes."
            )
        return admitted.model


def _check_room(remembered: int, world: World) -> None:
    """Saving a state makes two more copies of it in the host's memory."""
    room = min(room_on(torch.device("cpu"), world.size) / 3, room_on(world.device, world.size))
    if remembered > room:
        raise InputError(
            f"The objective would keep {remembered / 1e9:.1f} GB for the examples, but there is "
            f"room to hold and save {room / 1e9:.1f} GB. Use fewer or smaller images, or an "
            "objective that keeps nothing for each example."
        )


def _schedules(
    experiment: Experiment, epoch_of: Callable[[int], int]
) -> dict[str, Callable[..., float]]:
    """Each setting as a function of the step and the scores."""

    def uniform(setting: Any) -> Callable[..., float]:
        if not callable(setting):
            return lambda step, scores: setting
        if "scores" in inspect.signature(setting).parameters:
            return lambda step, scores: setting(step, scores=scores)
        return lambda step, scores: setting(step)

    settings, loader = dict(experiment.settings), experiment.loader
    if loader.augment.mix_off_epoch is not None:
        settings[_MIXING] = lambda s: loader.augment.mix_probability_at(epoch_of(s))
    return {name: uniform(setting) for name, setting in settings.items()}
