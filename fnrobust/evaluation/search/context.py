"""What all the stages of one evaluation share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...goals import Goal
from ...speed.memory import Batching
from ..engine.journal import Journal
from ..inputs.examples import Examples
from ..inputs.outputs import Outputs
from .finds import Store
from .runner import Runner
from .verdicts import Verdicts


class Clean(NamedTuple):
    """What the goal says of the clean images, with a row for each, on the CPU.

    Attributes:
        unbroken: Whether there is anything left to attack (N).
        mistaken: Whether the model is wrong on an unbroken image (N), as under a targeted goal.
        margin: The goal's margin (N).
        targets: The goal's nearest targets, in order (N×T). T may be 0.
        target_margins: The margin toward each of those (N×T).
    """

    unbroken: Tensor
    mistaken: Tensor
    margin: Tensor
    targets: Tensor
    target_margins: Tensor

    @classmethod
    def of(cls, goal: Goal, logits: Tensor, y: Tensor, most_targets: int) -> Clean:
        targets = goal.targets(logits, y)[:, :most_targets]
        target_margins = torch.zeros(targets.shape, device=logits.device)
        for rank in range(targets.shape[1]):
            target_margins[:, rank] = goal.margin_toward(logits, y, targets[:, rank])
        unbroken = ~goal.broken(logits, y)
        mistaken = unbroken & ~goal.correct(logits, y)
        return cls(unbroken, mistaken, goal.margin(logits, y), targets, target_margins)

    @property
    def correct(self) -> Tensor:
        """Whether the model is right on each image (N)."""
        return self.unbroken & ~self.mistaken

    @property
    def target_count(self) -> int:
        return self.targets.shape[1]

    def margins(self, targets: int) -> Tensor:
        """The margins toward this many targets, or for none the goal's own as one column."""
        return self.target_margins[:, :targets] if targets else self.margin[:, None]


@dataclass(kw_only=True)
class Context:
    """The model, the examples and the settings with which stages run.

    Attributes:
        verdicts: Confirms that an image is broken, on the model as it was given.
        exact: Runs the model as given, in true float32.
        quick: Runs the form that is searched first. A claim that is not confirmed sends its run to
            `exact`, to be made again.
        classes: How many outputs the model has.
        keep: How many adversarial images of a stage to hold, lowest example numbers first.
        suspect: The model is known to mask its gradients, or to be random.
        outputs: What the outputs of `verdicts` are. The runners and `clean` have them as logits.
        refusal: What to say to a function of the user's that asks for a gradient, if there is none.
        budget: Scales the passes of the suites that choose how to spend them.
        queried: Passes are queries, which may be dear and may fail, so work is recorded more often.
    """

    examples: Examples
    goal: Goal
    verdicts: Verdicts
    exact: Runner
    quick: Runner
    classes: int
    batching: Batching
    seed: int
    journal: Journal
    store: Store
    keep: int | None
    clean: Clean = field(repr=False)
    suspect: bool
    outputs: Outputs
    refusal: str | None
    budget: float
    queried: bool
