"""The first stage of a step: its random keys, and its images as augmented floats."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import random
from ...tree.types import Batch, Batches, Key
from .._state import Method
from ..objectives.memory import replays_of
from .context import KEY_STRIDE, Context

_INDEX_STRIDE = 2**32
"""Added to the indices of the second batch of a pair, so that it has random streams of its own."""


class Loaded(NamedTuple):
    """The batches of a step, which are one or two, and the keys of its later stages.

    Attributes:
        attack_keys: For each batch, a key for each example.
        model_key: For the passes of the loss. Each example folds its index into it.
        noise_key: For the weight perturbation. It is the same on every process.
    """

    batches: list[Batch]
    attack_keys: list[Key]
    model_key: Key
    noise_key: Key


def load(
    context: Context, key: Key, step: Tensor, settings: dict[str, Tensor], given: Batches
) -> Loaded:
    method = context.method(**settings)
    augment_key, attack_key, model_key, noise_key = random.split(random.fold(key, step), 4).unbind()
    replays = replays_of(method.objective)
    if replays > 1:  # The steps that replay a batch augment it alike.
        augment_key = random.fold(random.fold(key, step // replays), 0)

    batches, attack_keys = [], []
    for number, batch in enumerate(_as_list(given, method)):
        batch = _standardised(batch, context.world.rank)
        augmented = batch
        if method.augment is not None:
            augmented = method.augment(batch, augment_key + number * KEY_STRIDE)
        # An augmentation may build a new batch from x and y alone.
        index = batch.index if augmented.index is None else augmented.index
        position = batch.position if augmented.position is None else augmented.position
        assert index is not None
        index = index + number * _INDEX_STRIDE
        batches.append(Batch(context.laid_out(augmented.x), augmented.y, index, position=position))
        attack_keys.append(random.fold(attack_key, index))
    return Loaded(batches, attack_keys, model_key, noise_key)


def _as_list(given: Batches, method: Method) -> list[Batch]:
    wanted = 1 if method.perturbation is None else method.perturbation.batches
    batches = [given] if isinstance(given, Batch) else list(given)
    if len(batches) != wanted or not all(isinstance(batch, Batch) for batch in batches):
        raise TypeError(f"This step takes {'a Batch' if wanted == 1 else 'a pair of Batches'}.")
    return batches


def _standardised(batch: Batch, rank: int) -> Batch:
    """The batch with float images, an index, and class numbers that are not a column."""
    x, y, index = batch.x, batch.y, batch.index
    if x.dtype == torch.uint8:
        x = x / 255
    if y.ndim == 2 and y.shape[1] == 1 and not y.is_floating_point():
        y = y[:, 0]
    if index is None:
        index = torch.arange(len(x), device=x.device) + rank * len(x)
    return Batch(x, y, index, position=batch.position)
