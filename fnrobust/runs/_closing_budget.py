"""What a run may spend on its closing attack, in passes of an image forwards and backwards."""

import math

from ..errors import InputError
from ..evaluation import Result
from ..models import count_model
from ._plan import Plan

_SHARE = 0.08  # Of the run's passes. An attack's are a little slower, so this comes to a tenth.
_SECONDS = 8  # What even the shortest run spends.
_MOST_SECONDS = 60  # What it spends if that buys too few images.

_RATES = {"cpu": 1e11, "cuda": 5e12}
"""A rough guess at a model's multiply-accumulates in a second, each with its backward pass."""

_PROBE_PASSES, _PROBED = 400, 32
"""The fast suite spends so much on each of so many survivors, however many images there are."""

_LEAST_COST = 100

_STANDARD_COST, _AT_A_TIME = 4000, 128
"""The fast suite may turn into the standard one, which spends so much on a survivor. So it gets
only as many images at a time as the budget could then bear, or this many."""


class Budget:
    """A share of the passes that training takes, and never less than some seconds' worth."""

    def __init__(self, plan: Plan) -> None:
        experiment = plan.experiment
        options = experiment.record.options if experiment.record else {}
        attack_steps = options.get("attack.steps", 0 if options.get("attack.name") == "none" else 1)
        batches = experiment.epochs * plan.steps_per_epoch * plan.width
        self._training = batches * experiment.loader.batch_size * (attack_steps + 1.5)
        # On a small model, most of the time goes to the attack's own arithmetic and to Python.
        work = count_model(experiment.module, plan.shape).macs + 5000 * math.prod(plan.shape) + 1e7
        each_second = _RATES[plan.world.device.type] / work
        self._usual = max(_SHARE * self._training, _SECONDS * each_second)
        self._most = max(self._usual, _MOST_SECONDS * each_second)

    def images(self, cost: float, spent: float, wanted: int, *, share: float) -> int:
        """How many images to attack next, at `cost` each, with a share of what is left.

        If that gives fewer than are `wanted`, a short run spends more to reach them.
        """
        usual = share * (self._usual - spent) / cost
        most = (self._most - spent) / cost
        at_a_time = max(int(self._usual / _STANDARD_COST), _AT_A_TIME)
        return min(max(int(usual), min(wanted, int(most)), 0), at_a_time)

    def check_affords(self, images: int, robust_accuracy: float | None) -> None:
        """Refuse to spend longer on a few images than on all of training. Survivors cost most."""
        survivors = images * (1.0 if robust_accuracy is None else robust_accuracy)
        if survivors * (_PROBE_PASSES + _LEAST_COST) > max(self._training, self._most):
            raise InputError(
                f"Attacking even {images} images would take longer than training did. Measure the "
                "run with `fnrobust evaluate`."
            )


def passes_of(result: Result) -> float:
    return sum(stage.forward_passes + stage.backward_passes for stage in result.stages) / 2


def cost_per_image(result: Result) -> float:
    """The passes that each further image would add to an evaluation like this one."""
    probes = _PROBE_PASSES * min(result.robust_correct, _PROBED)
    return max((passes_of(result) - probes) / result.n, _LEAST_COST)
