"""The closing attack: the evaluation with which a run ends.

It chooses the best weights, and gives the run's figure.

1. A few held-out images show what the fast suite costs on this model.
2. Up to half of the budget goes to comparing the candidates, on the same images.
3. The rest goes to the one that did best, on a few more images at a time.

A smoothed classifier is proved in place of being attacked, in the same steps.

Costs are counted in passes through the model, and not timed, so that a run always repeats.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import evaluation, tree
from ...attacks import ThreatModel
from ...data import LazyImages
from ...data.held_out import stratified_rows
from ...data.limit import is_grouped
from ...errors import InputError
from ...report.statistics import wilson_interval
from .._setup import Setup
from ..experiment import Row, Validation
from ..history import score_of
from ..signals import StopRequest, StopRequested
from .budget import Budget, cost_per_image, passes_of
from .candidates import Candidate
from .smoothed import smoothing_of
from .weights import logits_of, on_device

_PILOT_IMAGES = 16
_FEWEST_TO_COMPARE_ON = 32
_FEWEST_TO_REPORT = 100
_MOST_IMAGES = 5000


def has_closing_attack(validation: Validation | None) -> bool:
    if validation is None or not validation.every:
        return False
    return bool(validation.closing_threats) and validation.closing_images != 0


@dataclass
class _Verdicts:
    """What is known of a candidate, on the images that it has been attacked on so far.

    Attributes:
        cost: The passes that one more image would take.
    """

    candidate: Candidate
    correct: list[bool] = field(default_factory=list)
    robust: list[bool] = field(default_factory=list)
    cost: float = 0.0


class _Found(NamedTuple):
    """What one evaluation found of each image, with its passes and the `cost` of one more image."""

    correct: Tensor
    robust: Tensor
    passes: float
    cost: float


class ClosingAttack:
    """Attacks candidates on the first held-out images, and no candidate twice on one image."""

    def __init__(self, setup: Setup, validation: Validation, request: StopRequest) -> None:
        self._setup = setup
        self._validation = validation
        self._request = request
        is_smoothed = validation.sigma is not None
        self._suite = "smoothing" if is_smoothed else _suite_for(validation.closing_threats)
        self._order = _sampling_order(validation.source.labels)
        self._passes = 0.0

    def run(self, candidates: list[Candidate]) -> Row:
        """The figures of the best of the candidates, which come with the most promising first.

        Raises:
            StopRequested: If any process was asked to stop.
            InputError: If the model cannot be evaluated, or not in reasonable time.
        """
        began = time.perf_counter()
        verdicts = [_Verdicts(candidate) for candidate in candidates]
        count = self._validation.closing_images
        if count:
            best, comparison = self._compare(verdicts, count)
        else:
            budget = Budget(self._setup)
            best, comparison = self._compare_within(budget, verdicts)
            count = self._extend_within(budget, best, comparison[0]["n"])
        figures = self._figures(best, count)
        return {
            **figures,
            "interval": list(wilson_interval(sum(best.robust[:count]), figures["n"])),
            "suite": self._suite,
            "candidates": comparison,
            "seconds": time.perf_counter() - began,
        }

    def _compare(self, verdicts: list[_Verdicts], count: int) -> tuple[_Verdicts, list[Row]]:
        """The first of those that do best on `count` images, and the figures behind that."""
        criterion = self._validation.criterion
        best, best_score = verdicts[0], -1.0
        comparison: list[Row] = []
        for each in verdicts:
            in_its_epoch = each.candidate.validation_score(criterion)
            if comparison and in_its_epoch is not None and in_its_epoch <= best_score:
                continue  # It did no better than that even under the short attack.
            figures = self._figures(each, count)
            comparison.append(figures)
            score = score_of(figures, criterion)
            if score is not None and score > best_score:
                best, best_score = each, score
        return best, comparison

    def _compare_within(
        self, budget: Budget, verdicts: list[_Verdicts]
    ) -> tuple[_Verdicts, list[Row]]:
        """`_compare` with half of the budget. If that buys too few images, the first one wins."""
        first = verdicts[0]
        budget.check_affords(_PILOT_IMAGES, first.candidate.validation_score("robust_accuracy"))
        self._figures(first, _PILOT_IMAGES)
        cost = len(verdicts) * first.cost
        count = budget.images(cost, self._passes, wanted=_FEWEST_TO_REPORT, share=0.5)
        if count < min(_FEWEST_TO_COMPARE_ON, len(self._order)):
            return self._compare([first], _PILOT_IMAGES)
        return self._compare(verdicts, count)

    def _extend_within(self, budget: Budget, best: _Verdicts, count: int) -> int:
        """Attack the best on more than `count` images while the budget lasts. Say on how many."""
        most = min(len(self._order), _MOST_IMAGES)
        while count < most:
            more = budget.images(best.cost, self._passes, wanted=_FEWEST_TO_REPORT - count)
            if more < min(_PILOT_IMAGES, most - count):
                break
            count = min(count + more, most)
            self._figures(best, count)
        return count

    def _figures(self, verdicts: _Verdicts, count: int) -> Row:
        """A candidate's accuracies on the first `count` images, which are attacked as needed."""
        rows = self._order[:count]
        if len(rows) > len(verdicts.robust):
            self._attack(verdicts, rows[len(verdicts.robust) :])
        figure = "robust_accuracy" if self._validation.sigma is None else "proved_accuracy"
        return {
            "epoch": verdicts.candidate.row["epoch"],
            "weights": verdicts.candidate.weights,
            "n": len(rows),
            "accuracy": sum(verdicts.correct[:count]) / len(rows),
            figure: sum(verdicts.robust[:count]) / len(rows),
        }

    def _attack(self, verdicts: _Verdicts, rows: np.ndarray) -> None:
        """Under a union, an image is robust only if it is under every threat model."""
        threats = self._validation.closing_threats
        results = [self._evaluate(verdicts.candidate, rows, threat) for threat in threats]
        verdicts.correct += results[0].correct.tolist()
        verdicts.robust += torch.stack([result.robust for result in results]).all(0).tolist()
        # All processes must make the same choices, so they go by the counts of the first.
        world = self._setup.world
        self._passes += world.first(sum(result.passes for result in results))
        verdicts.cost = world.first(sum(result.cost for result in results))

    def _evaluate(self, candidate: Candidate, rows: np.ndarray, threat: ThreatModel) -> _Found:
        experiment, world = self._setup.experiment, self._setup.world
        if any(world.gather(self._request.made)):
            raise StopRequested
        source = self._validation.source.select(rows)
        tensors = on_device(self._setup, candidate.tensors)
        logits = logits_of(self._setup, tensors, flip=self._validation.flip)
        dtype = tree.leaves(tensors[0])[0].dtype

        def model(x: Tensor) -> Tensor:
            return logits(x.to(dtype)).float()

        def stop_if_requested(progress: evaluation.Progress) -> None:
            if world.size == 1 and self._request.made:  # Several processes stop between attacks.
                raise StopRequested

        x: Any = LazyImages(source, experiment.loader.preprocess)
        y = torch.from_numpy(source.labels).long()
        options: dict[str, Any] = {
            "seed": experiment.seed,
            "compile": None if experiment.execution.compile else False,
            "keep_images": 0,
            "world": world,
            "progress": stop_if_requested,
        }
        if self._validation.sigma is None:
            result = evaluation.evaluate(model, x, y, threat, self._suite, **options)
            return _Found(result.correct, result.robust, passes_of(result), cost_per_image(result))
        examples = evaluation.Examples(x, y)
        smoothing = smoothing_of(self._validation, examples.shape[1:])
        (found,) = evaluation.measure(model, examples, [smoothing], evaluation.Options(**options))
        passes = float(found.votes.sum()) / 2
        return _Found(found.predictions == y, found.proved, passes, passes / len(y))


def _sampling_order(labels: np.ndarray) -> np.ndarray:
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
