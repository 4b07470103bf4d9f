"""Measuring weights on held-out data. This changes no state."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from .. import attacks, random, tree
from ..attacks.annealing import Annealing
from ..attacks.rows import pick
from ..attacks.score import predictions
from ..attacks.soften import can_soften
from ..data import Preprocess, eval_batches
from ..errors import RunError, unknown
from ..models import Model
from ..parallel import World
from ..speed.quick import for_attacks
from ..torch_internals.tracing import is_plain_eager
from ..training import Batch, Execution
from ..training.precision import autocast, widen
from ..tree.memory import is_out_of_memory
from ..tree.types import Key, Weights
from ._memory import room_on, saved_bytes
from .experiment import ROBUST_CRITERIA, Logits, Row, Validation
from .history import UNATTACKED

log = logging.getLogger("fnrobust")

_SIZES = 8
"""Survivors are attacked in batches of so many sizes, since cuDNN tunes itself anew for each."""


@dataclass
class _Found:
    """What one process has measured.

    Attributes:
        stuck: The robust examples for which the attack asked for a gradient, and got none.
        moved: Whether the attack tried or returned any point but the clean image.
        responses: The lowest and the highest first logit, which are equal for a constant model.
    """

    sums: Counter[str] = field(default_factory=Counter)
    votes: Counter[int] = field(default_factory=Counter)
    stuck: int = 0
    moved: bool = False
    responses: list[float] = field(default_factory=list)
    trace: list[attacks.TracePoint] | None = None


class Validator:
    """Measures one model's weights, on as many images at a time as there is memory for."""

    def __init__(
        self,
        validation: Validation,
        model: Model,
        preprocess: Preprocess,
        execution: Execution,
        key: Key,
        world: World,
    ) -> None:
        self.validation, self._model, self._preprocess = validation, model, preprocess
        self._execution, self._key, self._world = execution, key, world
        self._at_a_time: int | None = None
        self._attack = validation.attack

    def rehearse(self, weights: tuple[Weights, Weights]) -> None:
        """Measure one batch, so that whatever would fail after an epoch fails now."""
        with self._world.together(), closing(self._measured(weights)) as parts:
            next(parts, None)

    def __call__(self, weights: tuple[Weights, Weights], stop: Callable[[], bool]) -> Row | None:
        """Means over the examples of all processes, or None if any of them was asked to stop."""
        own: list[_Found] = []
        with self._world.together(), closing(self._measured(weights)) as parts:
            while not stop() and (part := next(parts, None)):
                own.append(part)
        shares = self._world.gather((own, stop()))
        if any(stopped for _, stopped in shares):
            return None
        return self._row([part for share, _ in shares for part in share])

    def _measured(self, weights: tuple[Weights, Weights]) -> Generator[_Found, None, None]:
        validation, execution, world = self.validation, self._execution, self._world
        weights = tree.map(lambda t: t.to(world.device), weights)
        exact = predictor(self._model, weights, validation.flip, None)
        # Float16 would need a loss scale, without which the attack's gradient underflows.
        lower = "bfloat16" in (execution.precision, execution.attack_precision)
        quick = predictor(self._model, weights, validation.flip, torch.bfloat16 if lower else None)
        tunes = validation.attack and execution.tuned and not lower and world.device.type == "cpu"
        batches = eval_batches(validation.source, self._preprocess, validation.batch_size, world)
        attack, first = validation.attack, True
        with closing(batches), random.forked(self._key, world.device):
            for x, y, index, *_ in batches:
                rest = Batch(x / 255 if x.dtype == torch.uint8 else x, y, index)
                if first and tunes:
                    quick = for_attacks(quick, rest.x, fused=not isinstance(attack, Annealing))
                if first and isinstance(attack, Annealing):
                    self._attack = replace(attack, softened=can_soften(quick, rest.x))
                while len(rest.x):
                    found, count = self._some(rest, exact, quick, first)
                    rest, first = tree.map(lambda t, n=count: t[n:], rest), False
                    yield found

    def _some(self, batch: Batch, exact: Logits, quick: Logits, first: bool) -> tuple[_Found, int]:
        """Measure as many of the first examples as fit in memory, and say how many that was."""
        if self._at_a_time is None:
            self._at_a_time = self._fitting(exact, batch.x)
        while True:
            count = min(self._at_a_time, len(batch.x))
            try:
                part = tree.map(lambda t, n=count: t[:n], batch)
                return self._part(part, exact, quick, first), count
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if count == 1:
                    raise RunError(
                        f"Out of memory in validation, with one image: {error}"
                    ) from None
            self._at_a_time = count // 2
            log.warning(
                "Validation ran out of memory, and goes on with %d images at a time.", count // 2
            )

    def _fitting(self, model: Logits, x: Tensor) -> int:
        share = self.validation.batch_size / (self._world.size * self._execution.accumulate)
        need = 2 * saved_bytes(model, x[:1]) + 16 * x[0].nbytes
        return max(min(math.ceil(share), int(room_on(x.device, self._world.size) / need)), 1)

    def _part(self, batch: Batch, exact: Logits, quick: Logits, first: bool) -> _Found:
        validation, found, (x, y, index, *_) = self.validation, _Found(), batch
        watch = _Watch(quick, x)
        with torch.no_grad():
            logits = exact(x)
        if validation.attack is not None and index is not None:
            keys = random.fold(self._key.to(x.device), index)
            targets = _likeliest_wrong(logits, y, validation.targets)
            traced = validation.trace if first else None
            z, found.trace = self._first_attack(watch, batch, keys, targets, traced)
            for turn, target in enumerate(targets[1:], 1):
                with torch.no_grad():
                    stands = (predictions(logits) == y) & (predictions(exact(z)) == y)
                again = self._attack_again(quick, batch, random.fold(keys, turn), target, stands)
                z = pick(stands, again, z)
            batch = batch._replace(x_adv=z.detach())
        with torch.no_grad():
            predicted = predictions(logits)
            likeliest = logits.topk(min(5, logits.shape[1])).indices
            values = {
                "loss": attacks.cross_entropy(logits, y),
                "accuracy": predicted == y,
                "top5_accuracy": (likeliest == y[:, None]).any(1) & (predicted >= 0),
            }
            if batch.x_adv is not None:
                robust = values["accuracy"] & (predictions(exact(batch.x_adv)) == y)
                values["robust_accuracy"] = robust
                found.stuck = int((robust & watch.stuck).sum())
                found.moved = bool(watch.moved | (batch.x_adv != x).any())
        if validation.metrics is not None:
            values.update({k: v.detach() for k, v in validation.metrics(exact, batch).items()})
        if validation.criterion not in (*values, *ROBUST_CRITERIA):
            raise unknown("figure to select by", validation.criterion, values)
        totals = torch.stack([value.to(x.device).double().sum() for value in values.values()])
        found.sums.update(dict(zip(values, totals.tolist(), strict=True)))
        found.votes.update(predicted.tolist())
        found.responses = torch.stack(logits[:, 0].aminmax()).tolist()
        return found

    def _first_attack(
        self,
        model: Logits,
        batch: Batch,
        keys: Key,
        targets: Sequence[Tensor],
        traced: attacks.ThreatModel | None,
    ) -> tuple[Tensor, list[attacks.TracePoint] | None]:
        """Attack every example, at its first target if there are targets."""
        assert self._attack is not None
        score = attacks.ModelScore(model, batch.y)
        loss = attacks.cross_entropy
        if targets:
            score = attacks.ModelScore(model, batch.y, loss=attacks.margin, target=targets[0])
            loss = partial(attacks.margin, target=targets[0])
        if traced is None:
            return self._attack(score, batch.x, keys), None
        return attacks.trace(self._attack, traced, model, batch.x, batch.y, keys, loss=loss)

    def _attack_again(
        self, model: Logits, batch: Batch, keys: Key, target: Tensor, stands: Tensor
    ) -> Tensor:
        """The batch's images, with those that still stand attacked at another target."""
        assert self._attack is not None
        unit = math.ceil(len(stands) / _SIZES)
        count = unit * math.ceil(int(stands.sum()) / unit)
        if not count:
            return batch.x
        rows = stands.int().argsort(descending=True, stable=True)[:count]
        score = attacks.ModelScore(model, batch.y[rows], loss=attacks.margin, target=target[rows])
        z = self._attack(score, batch.x[rows], keys[rows]).detach()
        return batch.x.index_copy(0, rows, z)

    def _row(self, parts: list[_Found]) -> Row:
        source, votes = self.validation.source, sum((part.votes for part in parts), Counter[int]())
        sums = {name: sum(part.sums[name] for part in parts) for name in parts[0].sums}
        row: Row = {name: total / len(source) for name, total in sums.items()}
        if len(set(source.labels.tolist())) > 1:
            row["commonest_share"] = max(votes.values()) / len(source)
        if parts[0].trace is not None:
            row["trace"] = [point._asdict() for point in parts[0].trace]
        varies = len({response for part in parts for response in part.responses}) > 1
        if sums.get("robust_accuracy") and varies and _has_room(self.validation):
            stuck = sum(part.stuck for part in parts) / sums["robust_accuracy"]
            if share := stuck if any(part.moved for part in parts) else 1.0:
                row["unattacked_share"] = share
            if share > UNATTACKED:
                row["robust_accuracy"] = None
        return row


class _Watch:
    """The model as an attack sees it, which notes whether the attack can do anything."""

    def __init__(self, model: Logits, x: Tensor) -> None:
        self._model, self._x, self._asked = model, x, False
        self.moved = x.new_zeros((), dtype=torch.bool)
        self.stuck = x.new_zeros(len(x), dtype=torch.bool)

    def __call__(self, z: Tensor) -> Tensor:
        if z.shape != self._x.shape or not is_plain_eager():
            self.moved = torch.ones_like(self.moved) if is_plain_eager() else self.moved
            return self._model(z)
        self.moved = self.moved | (z != self._x).any()
        if z.requires_grad and not self._asked:
            self._asked, self.stuck = True, ~self.stuck
            z.register_hook(self._note)
        return self._model(z)

    def _note(self, grad: Tensor | None) -> None:
        if grad is not None:
            self.stuck = self.stuck & ~(grad.abs() > 0).flatten(1).any(1)


def _likeliest_wrong(logits: Tensor, y: Tensor, count: int) -> Sequence[Tensor]:
    """Each example's likeliest wrong class, then its second, up to `count` of them."""
    wrong = logits.scatter(1, y[:, None], -math.inf)
    return wrong.topk(min(count, logits.shape[1] - 1)).indices.unbind(1)


def _has_room(validation: Validation) -> bool:
    """False for an attack that is known to have a radius of 0, and so rightly does nothing."""
    threats = validation.closing_threats
    return not threats or any(torch.as_tensor(threat.eps).any() for threat in threats)


def predictor(
    model: Model, weights: tuple[Weights, Weights], flip: bool, dtype: torch.dtype | None
) -> Logits:
    def logits(x: Tensor) -> Tensor:
        with autocast(dtype, x):
            return widen(model.apply(*weights, x)[0])

    return (lambda x: (logits(x) + logits(x.flip(-1))) / 2) if flip else logits
