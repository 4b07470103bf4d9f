"""Measuring weights on held-out data. This changes no state."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from .. import attacks, random
from .._errors import unknown
from .._types import Key, Weights
from ..data import Preprocess, eval_batches
from ..models import Model
from ..parallel import World
from ..quick import for_attacks
from ..training import Batch, Execution
from ..training._precision import autocast, widen
from ._experiment import Logits, Row, Validation


def validate(
    validation: Validation,
    model: Model,
    weights: tuple[Weights, Weights],
    preprocess: Preprocess,
    execution: Execution,
    key: Key,
    world: World,
    stopping: Callable[[], bool],
) -> Row | None:
    """Means over the examples of all processes, or None if any of them was asked to stop."""
    exact = _predictor(model, weights, validation.flip, None)
    # Float16 would need a loss scale, without which the attack's gradient underflows.
    lower = "bfloat16" in (execution.precision, execution.attack_precision)
    quick = _predictor(model, weights, validation.flip, torch.bfloat16 if lower else None)
    untuned = execution.tuned and not lower and world.device.type == "cpu"
    sums: dict[str, Tensor] = {}
    predictions, trace = [], None
    batches = eval_batches(validation.source, preprocess, validation.batch_size, world)
    with world.together(), closing(batches), random.forked(key, world.device):
        for x, y, index, _ in batches:
            if stopping():
                break
            batch = Batch(x / 255, y, index)
            if validation.attack is not None and index is not None:
                if untuned:
                    quick, untuned = for_attacks(quick, batch.x), False
                keys = random.fold(key.to(world.device), index)
                if validation.trace is not None and trace is None:
                    z, trace = attacks.trace(
                        validation.attack, validation.trace, quick, batch.x, y, keys
                    )
                else:
                    z = validation.attack(_score(quick, y), batch.x, keys)
                batch = batch._replace(x_adv=z)
            values, predicted = _measure(validation, exact, batch)
            predictions.append(predicted)
            sums = {name: sums.get(name, 0) + v.double().sum() for name, v in values.items()}
    own = {name: total.item() for name, total in sums.items()}
    votes = Counter(torch.cat(predictions).tolist() if predictions else [])
    shares = world.gather((own, votes, stopping()))
    if any(stopped for _, _, stopped in shares):
        return None
    count = len(validation.source)
    row: Row = {name: sum(s.get(name, 0) for s, _, _ in shares) / count for name in shares[0][0]}
    if validation.criterion not in row:
        raise unknown("figure to select by", validation.criterion, row)
    if len(set(validation.source.labels.tolist())) > 1:
        row["commonest_share"] = max(sum((v for _, v, _ in shares), Counter()).values()) / count
    if trace is not None:
        row["trace"] = [point._asdict() for point in trace]
    return row


def _predictor(
    model: Model, weights: tuple[Weights, Weights], flip: bool, dtype: torch.dtype | None
) -> Logits:
    def logits(x: Tensor) -> Tensor:
        with autocast(dtype, x):
            return widen(model.apply(*weights, x)[0])

    return (lambda x: (logits(x) + logits(x.flip(-1))) / 2) if flip else logits


def _score(model: Logits, y: Tensor) -> attacks.Score:
    return lambda z: attacks.cross_entropy(model(z), y)


def _measure(
    validation: Validation, model: Logits, batch: Batch
) -> tuple[dict[str, Tensor], Tensor]:
    with torch.no_grad():
        logits = model(batch.x)
        predicted = logits.argmax(1)
        likeliest = logits.topk(min(5, logits.shape[1])).indices
        values = {
            "loss": attacks.cross_entropy(logits, batch.y),
            "accuracy": predicted == batch.y,
            "top5_accuracy": (likeliest == batch.y[:, None]).any(1),
        }
        if batch.x_adv is not None:
            withstood = model(batch.x_adv).argmax(1) == batch.y
            values["robust_accuracy"] = values["accuracy"] & withstood
    if validation.metrics is not None:
        values.update({k: v.detach() for k, v in validation.metrics(model, batch).items()})
    return values, predicted
