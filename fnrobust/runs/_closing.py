"""The attack with which a run ends. It chooses the best weights, and gives the run's figure.

1. A few held-out images show what the fast suite costs on this model.
2. Up to half of the budget goes to the candidates, on the same images.
3. The rest goes to the one that did best, on a few more images at a time.

Costs are counted in passes through the model, and not timed, so that a run always repeats.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import evaluation, tree
from ..attacks import ThreatModel
from ..data import LazyImages
from ..data.held_out import stratified_rows
from ..data.limit import is_grouped
from ..errors import InputError
from ..report.statistics import wilson_interval
from ._candidates import Candidate
from ._closing_budget import Budget, cost_per_image, passes_of
from ._plan import Plan
from ._validate import predictor
from .experiment import Row, Validation
from .history import score_of

_PILOT_IMAGES = 16
_FEWEST_TO_CHOOSE_BY = 32
_FEWEST_TO_REPORT = 100
_MOST_IMAGES = 5000


class Stopped(Exception):
    """The run was asked to stop."""


def ends_with_attack(validation: Validation | None) -> bool:
    if validation is None or not validation.every:
        return False
    return bool(validation.closing_threats) and validation.closing_images != 0


def closing_figure(plan: Plan, candidates: list[Candidate], stopping: Callable[[], bool]) -> Row:
    """Attack the candidates, of which the first is the favourite, and describe the winner.

    Raises:
        Stopped: If `stopping` became true on any process.
        InputError: If the model cannot be evaluated, or not in reasonable time.
    """
    assert plan.validator is not None
    validation, began = plan.validator.validation, time.perf_counter()
    trials = [_Trial(plan, candidate, stopping) for candidate in candidates]
    if validation.closing_images:
        winner, compared = _contest(trials, validation.closing_images, validation.criterion)
        figures = winner.figures(validation.closing_images)
    else:
        figures, compared = _within(Budget(plan), trials, validation.criterion)
    robust_correct = round(figures["robust_accuracy"] * figures["n"])
    return {
        **figures,
        "interval": list(wilson_interval(robust_correct, figures["n"])),
        "suite": trials[0].suite,
        "candidates": compared,
        "seconds": time.perf_counter() - began,
    }


def _within(budget: Budget, trials: list["_Trial"], criterion: str) -> tuple[Row, list[Row]]:
    """The winner's figures and those of the contest, on as many images as the budget allows."""

    def spent() -> float:
        return sum(trial.passes for trial in trials)

    favourite = trials[0]
    budget.check_affords(_PILOT_IMAGES, favourite.candidate.figure("robust_accuracy"))
    favourite.figures(_PILOT_IMAGES)
    cost = len(trials) * favourite.cost
    count = budget.images(cost, spent(), _FEWEST_TO_REPORT, share=0.5)
    if count < min(_FEWEST_TO_CHOOSE_BY, favourite.available):
        winner, compared = _contest([favourite], _PILOT_IMAGES, criterion)
    else:
        winner, compared = _contest(trials, count, criterion)
    count, most = compared[0]["n"], min(winner.available, _MOST_IMAGES)
    while count < most:
        more = budget.images(winner.cost, spent(), _FEWEST_TO_REPORT - count, share=1.0)
        if more < min(_PILOT_IMAGES, most - count):
            break
        count = min(count + more, most)
        winner.figures(count)
    return winner.figures(count), compared


def _contest(trials: list["_Trial"], count: int, criterion: str) -> tuple["_Trial", list[Row]]:
    """The first trial of those that do best on `count` images, and the figures behind that."""
    winner, highest, compared = trials[0], -1.0, []
    for trial in trials:
        in_its_epoch = trial.candidate.figure(criterion)
        if in_its_epoch is not None and in_its_epoch <= highest:
            continue  # It did no better than that even under the short attack.
        compared.append(trial.figures(count))
        score = score_of(compared[-1], criterion)
        if score is not None and score > highest:
            winner, highest = trial, score
    return winner, compared


class _Trial:
    """The attack on one candidate, which grows to more images and repeats none.

    Attributes:
        available: The number of held-out images.
        passes: What it has spent.
        cost: The passes that one more image would take.
    """

    def __init__(self, plan: Plan, candidate: Candidate, stopping: Callable[[], bool]) -> None:
        assert plan.validator is not None
        self._plan, self.candidate, self._stopping = plan, candidate, stopping
        self._validation = plan.validator.validation
        self.suite = _suite_for(self._validation.closing_threats)
        self.available = len(self._validation.source)
        self.passes = self.cost = 0.0
        self._order = _fair_order(self._validation.source.labels)
        self._correct: list[bool] = []
        self._robust: list[bool] = []

    def figures(self, count: int) -> Row:
        """The accuracies on the first `count` held-out images."""
        rows = self._order[:count]
        if len(rows) > len(self._robust):
            self._attack(rows[len(self._robust) :])
        return {
            "epoch": self.candidate.row["epoch"],
            "weights": self.candidate.weights,
            "n": len(rows),
            "accuracy": sum(self._correct[:count]) / len(rows),
            "robust_accuracy": sum(self._robust[:count]) / len(rows),
        }

    def _attack(self, rows: np.ndarray) -> None:
        """Under a union, an image stands only if it does under every threat model."""
        results = [self._evaluated(rows, threat) for threat in self._validation.closing_threats]
        self._correct += results[0].correct.tolist()
        self._robust += torch.stack([result.robust for result in results]).all(0).tolist()
        costs = sum(map(passes_of, results)), sum(map(cost_per_image, results))
        passes, self.cost = self._plan.world.first(costs)
        self.passes += passes

    def _evaluated(self, rows: np.ndarray, threat: ThreatModel) -> evaluation.Result:
        experiment, world = self._plan.experiment, self._plan.world
        if any(world.gather(self._stopping())):
            raise Stopped
        source = self._validation.source.select(rows)
        tensors = tree.map(lambda t: t.to(world.device), self.candidate.tensors)
        logits = predictor(self._plan.model, tensors, self._validation.flip, None)
        dtype = tree.leaves(tensors[0])[0].dtype

        def model(x: Tensor) -> Tensor:
            return logits(x.to(dtype)).float()

        def check(progress: evaluation.Progress) -> None:
            if world.size == 1 and self._stopping():  # Several processes stop between attacks.
                raise Stopped

        return evaluation.evaluate(
            model,
            LazyImages(source, experiment.loader.preprocess),  # type: ignore[arg-type]
            torch.from_numpy(source.labels).long(),
            threat,
            self.suite,
            seed=experiment.seed,
            compile=None if experiment.execution.compile else False,
            keep_images=0,
            world=world,
            progress=check,
        )


def _fair_order(labels: np.ndarray) -> np.ndarray:
    """An order of the images in which any first part is a fair sample."""
    return stratified_rows(labels, len(labels)) if is_grouped(labels) else np.arange(len(labels))


def _suite_for(threats: Sequence[ThreatModel]) -> str:
    """`fast`, unless a threat model of the user's own lacks what FAB or Square needs."""
    try:
        for threat in threats:
            evaluation.check_suite("fast", threat)
    except InputError:
        return "short"
    return "fast"
