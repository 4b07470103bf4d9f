"""The model as smoothing needs it: a fixed function from each noisy image to a class."""

from collections.abc import Callable

import torch
from torch import Tensor

from ... import random
from ...errors import InputError
from ...goals import predictions
from ...models.checked import explaining_failure
from ...speed.check import is_close
from ...speed.quick import for_attacks
from ..engine.engine import Engine

Classify = Callable[[Tensor], Tensor]
"""From images to their classes, with −1 where the logits name none."""

_TRIAL_IMAGES = 8
_ROUNDING = 1e-3  # Of the logits' size. It is about a hundred times what float32 gives.


def classifier_for_votes(engine: Engine, sigma: float) -> Classify:
    """Check the model under noise. A CPU then runs its quick form, except for close calls."""
    if engine.model.randomised:
        raise InputError(
            "The model is randomised, so nothing is proved of it. Smoothing adds its own noise: "
            "give it the model without its randomness."
        )
    count = min(_TRIAL_IMAGES, engine.batching.size)
    x = engine.examples.first(count, engine.world.device)
    x = x[torch.arange(count, device=x.device) % len(x)]
    noisy = x + sigma * random.normal(random.key(0, x.device), x.shape)
    _check_independent_votes(engine, noisy)
    has_quick_form = x.is_cpu and engine.model.is_plain and engine.model.no_gradient is None
    if not has_quick_form:
        return lambda z: predictions(engine.logits(z))
    quick = for_attacks(engine.model, noisy)

    @torch.no_grad()
    def classify(z: Tensor) -> Tensor:
        logits = quick(z.clone()).float()
        first, second = logits.topk(2).values.T
        is_clear = first - second > _ROUNDING * logits.abs().amax(1)
        if not is_clear.all():
            logits[~is_clear] = engine.logits(z[~is_clear])
        return predictions(logits)

    return classify


def _check_independent_votes(engine: Engine, noisy: Tensor) -> None:
    """Refuse a model that cannot vote on these images, or whose votes depend on each other."""
    with_others = torch.cat([noisy[:1], 2 * noisy[1:]])
    try:
        with explaining_failure(noisy, train=False):
            logits, among_others = engine.logits(noisy.clone()), engine.logits(with_others)
    except InputError as error:
        raise InputError(f"The noise of smoothing is not clipped to [0, 1]. {error}") from error
    if (predictions(logits) < 0).all():
        raise InputError(
            "The model's logits are not finite under noise, which is not clipped to [0, 1]. Look "
            "for NaN in its weights, or for a root or a logarithm of the image."
        )
    if not is_close(among_others[0], logits[0], _ROUNDING):
        raise InputError(
            "The model's logits for an image depend on the others in its batch, so its votes "
            "would not be independent. Use a batch size of 1."
        )
