"""What a run may spend on its closing attack, in passes of an image forwards and backwards."""

import math

from ...errors import InputError
from ...evaluation import Result
from ...models import count_model
from .._setup import Setup

_SHARE = 0.08  # Of the run's passes. An attack's are a little slower, so this comes to a tenth.
_SECONDS = 8  # What even the shortest run spends.
_MOST_SECONDS = 60  # What it spends if that buys too few images.

_MACS_PER_SECOND = {"cpu": 1e11, "cuda": 5e12}
"""A rough guess at a model's multiply-accumulates in a second, each with its backward pass."""

# The fast suite tries its costlier attacks on a sample of the robust images, whatever their number.
_SAMPLE_SIZE = 32
_PASSES_PER_SAMPLED_IMAGE = 400

_LEAST_PASSES_PER_IMAGE = 100

# The fast suite may turn into the standard one. So it gets only as many images at a time as the
# budget could then bear, or `_IMAGES_AT_A_TIME` if that is more.
_STANDARD_PASSES_PER_IMAGE = 4000
_IMAGES_AT_A_TIME = 128


class Budget:
    """A share of the passes that training takes, and never less than some seconds' worth."""

    def __init__(self, setup: Setup) -> None:
        self._training = _training_passes(setup)
        macs = count_model(setup.experiment.module, setup.shape).macs
        # On a small model, most of the time goes to the attack's own arithmetic and to Python.
        overhead = 5000 * math.prod(setup.shape) + 1e7
        passes_per_second = _MACS_PER_SECOND[setup.world.device.type] / (macs + overhead)
        self._usual = max(_SHARE * self._training, _SECONDS * passes_per_second)
        self._most = max(self._usual, _MOST_SECONDS * passes_per_second)

    def images(self, cost: float, spent: float, *, wanted: int, share: float = 1.0) -> int:
        """How many images to attack next, at `cost` each, with a share of what is left.

        If that gives fewer than are `wanted`, a short run spends more to reach them.
        """
        usually = int(share * (self._usual - spent) / cost)
        at_most = int((self._most - spent) / cost)
        count = max(usually, min(wanted, at_most), 0)
        at_a_time = max(int(self._usual / _STANDARD_PASSES_PER_IMAGE), _IMAGES_AT_A_TIME)
        return min(count, at_a_time)

    def check_affords(self, images: int, robust_accuracy: float | None) -> None:
        """Refuse to spend longer on a few images than on all of training."""
        robust = images if robust_accuracy is None else images * robust_accuracy
        passes = robust * (_PASSES_PER_SAMPLED_IMAGE + _LEAST_PASSES_PER_IMAGE)
        if passes > max(self._training, self._most):
            raise InputError(
                f"Attacking even {images} images would take longer than training did. Measure the "
                "run with `fnrobust evaluate`."
            )


def passes_of(result: Result) -> float:
    return sum(stage.forward_passes + stage.backward_passes for stage in result.stages) / 2


def cost_per_image(result: Result) -> float:
    """The passes that each further image would add to an evaluation like this one."""
    on_the_sample = _PASSES_PER_SAMPLED_IMAGE * min(result.robust_correct, _SAMPLE_SIZE)
    return max((passes_of(result) - on_the_sample) / result.n, _LEAST_PASSES_PER_IMAGE)


def _training_passes(setup: Setup) -> float:
    """Each image takes a pass for each step of the attack, and one and a half for the update."""
    record = setup.experiment.record
    options = record.options if record else {}
    attack_steps = 0 if options.get("attack.name") == "none" else options.get("attack.steps", 1)
    images = setup.total_steps * setup.batches_per_step * setup.experiment.loader.batch_size
    return images * (attack_steps + 1.5)
