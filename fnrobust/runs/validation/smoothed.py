"""Validating the smoothed classifier: an estimate after each epoch, and proofs at the close."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ... import random
from ...errors import InputError
from ...evaluation.measurements.smoothing import Smoothing, l2_radius
from ...goals import predictions
from ...tree.types import Key
from ..experiment import Logits, Validation

_EPOCH_VOTES = 16

_CLOSING_LOSSES = 1000
"""The closing vote ends when an image on the brink would have lost so many. That bounds its cost,
and leaves a point or two of the images to `certify`."""


def smoothing_of(validation: Validation, shape: Sequence[int]) -> Smoothing:
    """What is to be proved of images of this shape, with the votes of the closing figure."""
    assert validation.sigma is not None
    (threat,) = validation.threats
    whole = Smoothing(radius=l2_radius(threat, math.prod(shape)), sigma=validation.sigma)
    if whole.out_of_reach:
        raise InputError(f"The validation could prove nothing. {whole.out_of_reach}")
    votes = round(_CLOSING_LOSSES / (1 - whole.needed_share))
    return replace(whole, most_votes=min(votes, whole.most_votes))


def estimate(
    model: Logits, x: Tensor, y: Tensor, keys: Key, smoothing: Smoothing
) -> tuple[Tensor, Tensor]:
    """From a few votes, logits for the smoothed classifier, and which images seem provable.

    The logits are those of the shares of votes. The mean probabilities count as one more vote,
    which breaks ties and keeps the loss finite.
    """
    noises = (random.normal(key, x.shape[1:]) for key in random.split(keys, _EPOCH_VOTES))
    outputs = torch.stack([model(x + smoothing.sigma * noise) for noise in noises])
    classes = torch.arange(outputs.shape[-1], device=x.device)
    votes = (predictions(outputs)[..., None] == classes).sum(0)
    log_probabilities = outputs.log_softmax(-1).logsumexp(0) - math.log(_EPOCH_VOTES)
    logits = torch.logaddexp(votes.log().to(outputs.dtype), log_probabilities)
    wins = votes.gather(1, y[:, None])[:, 0]
    return logits, wins > smoothing.needed_share * _EPOCH_VOTES
