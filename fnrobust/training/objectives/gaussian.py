"""Training under the Gaussian noise of randomised smoothing."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ... import random
from ...errors import check_range
from ...models import Model
from ...tree import Scalar
from ...tree.types import Batch, Key, Weights
from .protocols import Forward, Objective


def gaussian(objective: Objective, *, sigma: Scalar) -> Objective:
    """Another objective, whose model sees every image with noise from N(0, σ²), not clipped.

    Around `standard()` this is the training of Cohen et al. (2019). Around `adversarial(attack)`
    it is SmoothAdv with one draw (Salman et al. 2019): an example keeps its noise for the whole
    step, so the attack climbs the loss that is then descended.
    """
    check_range("sigma", sigma, above=0)

    def prepare(forward: Forward, batch: Batch, key: Key) -> Batch:
        noise_key, inner_key = random.split(key)
        noise = (sigma * random.normal(noise_key, batch.x.shape[1:])).to(batch.x.dtype)
        prepared = objective.prepare(_Noisy(forward, noise), batch, inner_key)
        return prepared._replace(memory={**(prepared.memory or {}), "gaussian_noise": noise})

    def loss(forward: Forward, batch: Batch, key: Key) -> tuple[Any, ...]:
        return objective.loss(_Noisy(forward, batch.memory["gaussian_noise"]), batch, key)

    return objective._replace(prepare=prepare, loss=loss)


@dataclass
class _Noisy:
    """A `Forward` that adds the same noise in each pass. Its teacher sees none."""

    forward: Forward
    noise: Tensor

    def __call__(self, x: Tensor, **mode: bool) -> Tensor:
        return self.forward(x + self.noise, **mode)

    def features(self, x: Tensor, layer: str | None = None, **mode: bool) -> tuple[Tensor, Tensor]:
        return self.forward.features(x + self.noise, layer, **mode)

    def with_statistics(self, x: Tensor) -> tuple[Tensor, Weights]:
        return self.forward.with_statistics(x + self.noise)

    @property
    def teacher(self) -> Forward:
        return self.forward.teacher

    @property
    def model(self) -> Model:
        return self.forward.model
