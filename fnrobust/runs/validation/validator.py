"""The validation after an epoch: the figures of a state's weights on held-out data."""

import math
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from ... import attacks, random, tree
from ...data import eval_batches
from ...errors import InputError, unknown
from ...goals import predictions
from ...parallel import World
from ...rows import as_floats
from ...searches import can_soften
from ...speed.memory import Batching, fitting_batch_size
from ...speed.quick import for_attacks
from ...training import Batch, State
from .._setup import Setup
from ..experiment import ROBUST_CRITERIA, Logits, Row, Validation
from ..history import PREFIXES, scored
from ..signals import StopRequest, StopRequested
from ..training_warnings import UNATTACKED
from .attack import ValidationAttack
from .smoothed import estimate, smoothing_of
from .weights import Tensors, logits_of, on_device, weights_of

_VALIDATION_STREAM = -1


@dataclass
class _Measured:
    """The result of one batch.

    Attributes:
        sums: Each figure, summed over the examples.
        predicted: How many examples were given each class.
        first_logits: The lowest and the highest first logit, which a constant model has equal.
        unattacked: The robust examples for which the attack asked for a gradient, and got none.
        moved: Whether the attack tried or returned any point but the clean images.
    """

    sums: dict[str, float]
    predicted: Counter[int]
    first_logits: list[float]
    unattacked: int = 0
    moved: bool = False
    trace: list[attacks.TracePoint] | None = None


class Validator:
    """Measures a run's weights, on as many images at a time as there is memory for."""

    def __init__(self, setup: Setup, validation: Validation) -> None:
        self.validation = validation
        self._setup = setup
        self._world = setup.world
        self._alone = World(device=setup.world.device)
        self._key = random.fold(random.key(setup.experiment.seed), _VALIDATION_STREAM)
        self._batching: Batching | None = None

    def is_due(self, epoch: int) -> bool:
        every = self.validation.every
        return every > 0 and (epoch % every == 0 or epoch == self._setup.experiment.epochs)

    def try_one_batch(self, state: State) -> None:
        tensors = on_device(self._setup, weights_of(state)["live"])
        if self.validation.validate is not None:
            self._own_figures(tensors, most_batches=1)
            return
        with self._world.together(), closing(self._measure_batches(tensors)) as batches:
            next(batches, None)

    def validate(self, state: State, request: StopRequest) -> Row:
        """The figures of the live and the averaged weights, and the score of the better.

        Raises:
            StopRequested: If any process was asked to stop.
        """
        row = {}
        for kind, tensors in weights_of(state).items():
            tensors = on_device(self._setup, tensors)
            if self.validation.validate is None:
                figures = self._figures(tensors, request)
            else:
                figures = self._own_figures(tensors)
            row.update({PREFIXES[kind] + name: value for name, value in figures.items()})
        if self.validation.sigma is not None:
            row["val_sigma"] = self.validation.sigma
        return {**row, **scored(row, self.validation.criterion)}

    def _own_figures(self, tensors: Tensors, most_batches: int | None = None) -> Row:
        """Those of the user's `validate`."""
        validate = self.validation.validate
        assert validate is not None
        model = logits_of(self._setup, tensors, flip=self.validation.flip)
        with self._world.together(), self._batches(self._alone) as batches:
            returned = validate(model, islice(batches, most_batches))
            try:
                figures = {name: float(value) for name, value in returned.items()}
            except (AttributeError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"`validate` must return a dictionary with one number for each name: {error}"
                ) from error
            self._check_criterion(figures)
        return self._world.first(figures)

    def _check_criterion(self, measured: Collection[str]) -> None:
        criterion = self.validation.criterion
        needed = criterion.split("+") if criterion in ROBUST_CRITERIA else [criterion]
        if not all(name in measured for name in needed):
            raise unknown("figure to select by", criterion, measured)

    def _figures(self, tensors: Tensors, request: StopRequest) -> Row:
        """Means over the examples of all processes."""
        own = []
        with self._world.together(), closing(self._measure_batches(tensors)) as batches:
            for measured in batches:
                own.append(measured)
                if request.made:
                    break
        if any(self._world.gather(request.made)):
            raise StopRequested
        return _means(self.validation, [each for part in self._world.gather(own) for each in part])

    @contextmanager
    def _batches(self, world: World) -> Iterator[Iterator[Batch]]:
        """This process's share of the images, as floats, with torch's generators seeded."""
        source, preprocess = self.validation.source, self._setup.experiment.loader.preprocess
        loaded = eval_batches(source, preprocess, self.validation.batch_size, world)
        with closing(loaded), random.forked(self._key, world.device):
            yield (Batch(as_floats(batch.x), batch.y, batch.index) for batch in loaded)

    def _measure_batches(self, tensors: Tensors) -> Generator[_Measured, None, None]:
        model = logits_of(self._setup, tensors, flip=self.validation.flip)
        attack, is_first = None, True
        with self._batches(self._world) as batches:
            for rest in batches:
                if is_first:
                    attack = self._attack_on(model, tensors, rest.x)
                while len(rest.x):
                    measured, rest = self._measure_some(rest, model, tensors, attack, is_first)
                    is_first = False
                    yield measured

    def _attack_on(self, model: Logits, tensors: Tensors, x: Tensor) -> ValidationAttack | None:
        attack, execution = self.validation.attack, self._setup.experiment.execution
        if attack is None:
            return None
        softens = attacks.softens(attack)
        # Float16 would need a loss scale, without which the attack's gradient underflows.
        if "bfloat16" in (execution.precision, execution.attack_precision):
            flip = self.validation.flip
            search_model = logits_of(self._setup, tensors, flip=flip, dtype=torch.bfloat16)
        elif execution.tuned and x.device.type == "cpu":
            search_model = for_attacks(
                model, x, fused=not softens, int8=execution.attack_precision == "int8"
            )
        else:
            search_model = model
        soften = softens and can_soften(search_model, x)
        return ValidationAttack(attack, model, search_model, soften, self.validation.targets)

    def _measure_some(
        self,
        batch: Batch,
        model: Logits,
        tensors: Tensors,
        attack: ValidationAttack | None,
        is_first: bool,
    ) -> tuple[_Measured, Batch]:
        """Measure as many of the first examples as fit in memory, and return the others too."""
        if self._batching is None:
            # Each process halves its own batch, since they may not have as many batches.
            self._batching = Batching(self._fitting(model, batch.x), self._alone, "Validation")
        batching = self._batching

        def measure() -> _Measured:
            part = tree.map(lambda tensor: tensor[: batching.size], batch)
            return self._measure(part, model, tensors, attack, is_first)

        measured = batching.locally(measure)
        return measured, tree.map(lambda tensor: tensor[batching.size :], batch)

    def _fitting(self, model: Logits, x: Tensor) -> int:
        """How many images to take at a time: a part as in training, if there is room for that."""
        parts = self._world.size * self._setup.experiment.execution.accumulate
        part_size = math.ceil(self.validation.batch_size / parts)
        return min(part_size, len(x), fitting_batch_size(model, x, processes=self._world.size))

    def _measure(
        self,
        batch: Batch,
        model: Logits,
        tensors: Tensors,
        attack: ValidationAttack | None,
        is_first: bool,
    ) -> _Measured:
        x, y = batch.x, batch.y
        assert batch.index is not None
        keys = random.fold(self._key.to(x.device), batch.index)
        with torch.no_grad():
            if self.validation.sigma is None:
                logits, provable = model(x), None
            else:
                smoothing = smoothing_of(self.validation, x.shape[1:])
                logits, provable = estimate(model, x, y, keys, smoothing)
        predicted = predictions(logits)
        likeliest = logits.topk(min(5, logits.shape[1])).indices
        values = {
            "loss": attacks.cross_entropy(logits, y),
            "accuracy": predicted == y,
            "top5_accuracy": (likeliest == y[:, None]).any(1) & (predicted >= 0),
        }
        measured = _Measured(
            sums={},
            predicted=Counter(predicted.tolist()),
            first_logits=torch.stack(logits[:, 0].aminmax()).tolist(),
        )
        if provable is not None:
            values["proved_accuracy"] = provable
        if attack is not None:
            attacked = attack(x, y, logits, keys, self.validation.trace if is_first else None)
            batch = batch._replace(x_adv=attacked.x_adv)
            with torch.no_grad():
                robust = values["accuracy"] & (predictions(model(attacked.x_adv)) == y)
            values["robust_accuracy"] = robust
            measured.unattacked = int((robust & attacked.no_gradient).sum())
            measured.moved = attacked.moved
            measured.trace = attacked.trace
        if self.validation.prove is not None:
            params, buffers = tensors
            values["proved_accuracy"] = self.validation.prove({**params, **buffers}, x, y)
        if self.validation.metrics is not None:
            values.update(self.validation.metrics(model, batch))
        self._check_criterion(values)
        totals = [value.detach().to(x.device).double().sum() for value in values.values()]
        measured.sums = dict(zip(values, torch.stack(totals).tolist(), strict=True))
        return measured


def _means(validation: Validation, batches: list[_Measured]) -> Row:
    count = len(validation.source)
    sums = {name: sum(each.sums.get(name, 0) for each in batches) for name in batches[0].sums}
    row: Row = {name: total / count for name, total in sums.items()}
    if len(set(validation.source.labels.tolist())) > 1:
        predicted = sum((each.predicted for each in batches), Counter[int]())
        row["commonest_share"] = max(predicted.values()) / count
    if batches[0].trace is not None:
        row["trace"] = [point._asdict() for point in batches[0].trace]
    unattacked = _unattacked_share(validation, batches, sums.get("robust_accuracy", 0))
    if unattacked > 0:
        row["unattacked_share"] = unattacked
    if unattacked > UNATTACKED:
        row["robust_accuracy"] = None
    return row


def _unattacked_share(validation: Validation, batches: list[_Measured], robust: float) -> float:
    """The share of the robust images that the attack did nothing to, though it should have."""
    model_is_constant = len({logit for each in batches for logit in each.first_logits}) == 1
    radii = [torch.as_tensor(threat.eps) for threat in validation.closing_threats]
    radius_is_zero = bool(radii) and not any(radius.any() for radius in radii)
    if robust == 0 or model_is_constant or radius_is_zero:
        return 0.0
    if not any(each.moved for each in batches):
        return 1.0
    return sum(each.unattacked for each in batches) / robust
