"""The engine, which runs any measurement: in batches, on all processes, and with resuming."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ... import random
from ...errors import InputError
from ...goals import Reads
from ...parallel import World
from ...probe import Probe
from ...speed.compile import cannot_compile
from ...speed.memory import Batching, fitting_batch_size
from ...threats import linf
from ..inputs.examples import Examples, LabelledImages
from ..inputs.model import InspectedModel, device_of, inspect_model, true_float32, wrap_model
from ..inputs.other_model import with_surrogate
from ..inputs.outputs import Logits
from ..result import Progress
from .batching import GROUP, concatenated, in_groups
from .identity import (
    PROBED_IMAGES,
    content_digest,
    has_changed,
    model_probe,
    probe_record,
    settings_digest,
)
from .journal import Earlier, Journal, Record
from .options import Options
from .state import Journals
from .votes import Voter

T = TypeVar("T", covariant=True)
R = TypeVar("R")

INSPECTED_IMAGES = 32
"""The images on which the model is first tried."""

_COPIES = 16  # Of an image, in the state of a search while its batches are repacked.


class Measurement(ABC, Generic[T]):
    """Something to find out about a model. To add one, write a subclass with `run`.

    Work that goes through `Engine.map` is batched, shared among processes, shown as progress and
    resumed. It is done again if the measurement's code or attributes change.
    """

    @property
    def name(self) -> str:
        """What the report and the state file call it. By default the class's name in lower case."""
        return type(self).__name__.lower()

    @property
    def reads(self) -> Reads:
        """What it takes the model's outputs for, as `Goal.reads` says."""
        return "classes"

    def check(self, examples: Examples, options: Options) -> None:
        """Raise `InputError` if it cannot work. All measurements are checked before any runs."""

    @abstractmethod
    def run(self, engine: "Engine") -> T:
        """The result. Every process calls this, and must make the same calls of the engine."""


def measure(
    model: Logits,
    examples: Examples,
    measurements: Sequence[Measurement[Any]],
    options: Options | None = None,
) -> list[Any]:
    """Run measurements in turn, and return the result of each.

    The model, the examples and the global generator are left as they were.

    Args:
        model: A module or a function, from images to logits. A module is run in float32 and in
            inference mode, on its own device or on that of the options' world.
    """
    options = options or Options()
    world = options.world or World(device=device_of(model, examples.device))
    if options.compile:
        lack = cannot_compile(world.device)
        if lack is not None:
            raise InputError(f"{lack} Or turn compiling off.")
    with (
        torch.inference_mode(False),
        torch.autocast(world.device.type, enabled=False),
        random.forked(random.fold(random.key(options.seed), world.rank), world.device),
        closing(Journals(options, world)) as journals,
    ):
        for measurement in measurements:
            _check_kind_and_name(measurement)
            measurement.check(examples, options)
        batching = Batching(options.batch_size or INSPECTED_IMAGES, world)
        raw = any(measurement.reads == "values" for measurement in measurements)
        inspected = _inspect(model, examples, options, batching, raw=raw)
        voter = Voter(inspected, batching)
        engine = Engine(inspected, examples, options, world, batching, voter, journals)
        results = [engine.run(measurement) for measurement in measurements]
        journals.finish()
    return results


def _check_kind_and_name(measurement: object) -> None:
    if not isinstance(measurement, Measurement):
        raise InputError(f"A measurement must be an evaluation.Measurement, not {measurement!r}.")
    if not re.fullmatch(r"\w[\w \-]*", measurement.name):
        raise InputError(
            "A measurement's name is part of a file's name, so it may have only letters, digits, "
            f"spaces, - and _. But it is {measurement.name!r}."
        )


def _inspect(
    model: Logits, examples: Examples, options: Options, batching: Batching, *, raw: bool
) -> InspectedModel:
    """Check the model, and choose the batch size if the options leave that open."""
    world = batching.world
    x = examples.first(INSPECTED_IMAGES, world.device)
    wrapped = batching.locally(lambda: wrap_model(model, x[: batching.size]))
    if options.batch_size is None:
        with true_float32(world.device):
            size = batching.locally(
                lambda: fitting_batch_size(
                    wrapped.function,
                    x[: batching.size],
                    copies=GROUP * _COPIES,
                    processes=world.size,
                )
            )
        ran_out_of_memory = batching.size < INSPECTED_IMAGES
        batching.size = min(world.gather(min(size, batching.size) if ran_out_of_memory else size))
    inspected = batching.locally(
        lambda: inspect_model(wrapped, x, batching.size, flip=options.flip, raw=raw)
    )
    # All processes must take the same path, whatever their own draws showed.
    seen = world.first((inspected.randomised, inspected.dynamic, inspected.outputs))
    randomised, dynamic, outputs = seen
    inspected = replace(inspected, randomised=randomised, dynamic=dynamic, outputs=outputs)
    surrogate = options.surrogate
    if surrogate is None:
        return inspected
    return batching.locally(lambda: with_surrogate(inspected, surrogate, x[: batching.size]))


@dataclass
class Engine:
    """What a measurement works with.

    Attributes:
        model: Call it on images for its outputs, with a gradient. It also has `classes` and
            `randomised`.
        examples: The images and labels.
        options: How to run.
        world: This process's place among the others, and its `device`.
    """

    model: InspectedModel
    examples: Examples
    options: Options
    world: World
    batching: Batching
    voter: Voter
    _journals: Journals
    _measurement: Measurement[Any] | None = None
    _stage_prefix: str = ""
    _journal: Journal | None = field(default=None, init=False)
    _record_names: set[str] = field(default_factory=set, init=False)

    def run(self, measurement: Measurement[R], *, stage_prefix: str = "") -> R:
        """Run a measurement, with a journal of its own.

        One measurement may run others. Its `check` should then call theirs.

        Args:
            stage_prefix: What progress shows before the names of its stages.
        """
        prefix = self._stage_prefix + stage_prefix
        engine = replace(self, _measurement=measurement, _stage_prefix=prefix)
        key = random.fold(random.key(self.options.seed), self.world.rank)
        with random.forked(key, self.world.device):
            return measurement.run(engine)

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """The model's outputs in true float32. A randomised one gives its shares of votes."""
        with true_float32(x.device):
            if self.model.randomised:
                return self.voter.shares(x)
            return torch.cat([self.model(part).float() for part in self.batching.split(x)])

    def map(
        self,
        name: str,
        function: Callable[[Tensor, Tensor, Tensor], Mapping[str, Tensor]],
        *,
        examples: LabelledImages | None = None,
        stage: str | None = None,
        one_by_one: bool = False,
    ) -> dict[str, Tensor]:
        """Compute tensors with a row for each example. Finished batches are recorded.

        Args:
            name: Tells this call from the measurement's other calls.
            function: `function(x, y, key)` gets a batch on the device, with a random key for each
                example, and returns a dictionary of tensors.
            examples: By default the engine's.
            stage: What progress calls this, by default `name`.
            one_by_one: For slow work. Each batch is one image, and is recorded at once.

        Returns:
            Those tensors for all the examples, on the CPU of every process.
        """
        data, device = examples or self.examples, self.world.device
        n = len(data.y)
        stream = random.fold(random.key(self.options.seed), zlib.crc32(name.encode()))
        journal = self._journal or self._open_default_journal()
        if name in self._record_names:  # It would be given the other call's records.
            raise InputError(f"The name {name!r} is taken. Give each call of engine.map its own.")
        self._record_names.add(name)
        with self.world.together():
            records = list(journal.records(name))
        records = self.world.first(records)

        def compute(rows: Tensor, x: Tensor) -> Record:
            keys = random.fold(stream, rows)
            with random.forked(keys, device):
                return _as_record(function(x, data.y[rows].to(device), keys.to(device)), len(x))

        def finished(record: Record, done: int) -> None:
            with self.world.together():
                journal.add(name, record)
            records.append(record)
            self.report(Progress(0.0, stage or name, done / n, n, n))

        start = sum(len(next(iter(record.values()))) for record in records)
        batching, batches = (Batching(1, self.world), 1) if one_by_one else (self.batching, GROUP)
        with true_float32(device), torch.enable_grad():
            in_groups(compute, data, batching, start=start, finished=finished, batches=batches)
        return concatenated(records)

    def report(self, now: Progress) -> None:
        """Show progress."""
        if self.options.progress is not None:
            self.options.progress(now._replace(stage=self._stage_prefix + now.stage))

    def open_journal(self, identity: Mapping[str, Any], earlier: Earlier | None = None) -> Journal:
        """For a measurement that keeps its own records. It must then call `check_model`.

        Args:
            identity: What must not change before resuming, beside the weights, the seed and the
                options' code.
            earlier: For some of its names, the values that earlier releases stored for the same.
        """
        assert self._measurement is not None
        common: dict[str, Any] = {
            "model": [self.model.weights_hash, self.model.flip],
            "code": list(self.options.code),
            "seed": self.options.seed,
        }
        surrogate = self.options.surrogate
        if surrogate is not None:
            common["surrogate"] = [content_digest(surrogate.model), *surrogate.code]
        self._journal = self._journals.open(self._measurement.name, {**common, **identity}, earlier)
        return self._journal

    def check_model(self, probe: Probe, name: str = "behaviour") -> None:
        """Resume only if a probe of the model gives what it did, which the journal has by name."""
        journal, device = self._journal, self.world.device
        assert journal is not None
        self._record_names.add(name)
        with self.world.together():
            stored = journal.first(name)
            if stored is not None and has_changed(stored, probe, device):
                journal.reject_model()
            journal.accept_model()
            if journal.active and journal.first(name) is None:
                journal.add(name, probe_record(probe, device))

    def _open_default_journal(self) -> Journal:
        identity = {"data": self.examples.hash, "measurement": settings_digest(self._measurement)}
        journal = self.open_journal(identity)
        x = self.examples.first(PROBED_IMAGES, self.world.device)
        nearby = linf(0.01, box=(self.examples.low, self.examples.high + 0.01))
        self.check_model(model_probe(self.model, nearby, x))
        return journal


def _as_record(returned: object, count: int) -> Record:
    """What the function of `Engine.map` returned, on the CPU, or else a refusal."""
    wanted = f"a dictionary of tensors with a row for each of its {count} images"
    if not isinstance(returned, Mapping) or not returned:
        raise InputError(f"The function of engine.map must return {wanted}.")
    for name, values in returned.items():
        if not isinstance(values, Tensor) or values.shape[:1] != (count,):
            raise InputError(f"The function of engine.map must return {wanted}. See {name!r}.")
    return {name: values.detach().cpu() for name, values in returned.items()}
