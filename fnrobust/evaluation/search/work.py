"""The runs of one stage, what they start from, and what has come of them.

A run is the attack on one example, with one target and one restart.
"""

import zlib
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ... import random
from ...attacks.rounding import through_rounding
from ...searches import Attack, Search
from ...threats import ThreatModel
from ..inputs.threats import for_examples
from .context import Context
from .finds import Find, Finds
from .plans import Plan
from .runner import Task


class Tally(IntEnum):
    """What a stage counts. Journals store the counts in this order."""

    SECONDS = 0
    FORWARD = 1
    BACKWARD = 2
    REFUSED = 3  # Results that the threat model does not allow.
    NOT_FINITE = 4  # Sightings of a gradient that is not finite.
    MOVED = 5  # Results that differ from their clean image.


def empty_tally() -> Tensor:
    return torch.zeros(len(Tally), dtype=torch.float64)


class Inputs(NamedTuple):
    """The image, label, target and key of some runs."""

    x: Tensor
    y: Tensor
    target: Tensor | None
    key: Tensor


@dataclass
class Work:
    """The runs of a stage, in order, and what has come of them.

    Attributes:
        name: Of its records in the journal.
        example: Each run's example.
        attempt: Each run's target rank (from 0) times the plan's restarts, plus its restart.
        fallen: Whether each example has fallen to this stage.
        measured: If wanted, the margin at each run's best point; NaN where it did not finish. In a
            search for minimum radii, it is the radius that the run found. For FAB, it is that
            radius in units of the threat model's, or infinite.
        cursor: The runs before this are finished.
    """

    context: Context
    name: str
    plan: Plan
    threat: ThreatModel
    example: Tensor
    attempt: Tensor
    finds: Finds
    fallen: Tensor
    measured: Tensor | None = None
    cursor: int = 0
    tally: Tensor = field(default_factory=empty_tally)
    _attacks: dict[bool, Task | Attack] = field(default_factory=dict)

    def inputs(self, runs: Tensor) -> Inputs:
        """What these runs start from, on the device. A key depends on no other run."""
        context, device = self.context, self.context.batching.world.device
        example, attempt = self.example[runs], self.attempt[runs]
        stream = random.fold(random.key(context.seed), zlib.crc32(self.plan.stream.encode()))
        target = None
        if self.plan.targets:
            target = context.clean.targets[example, attempt // self.plan.restarts].to(device)
        x = context.examples.images(example, device)
        names = _checksums(x) if self.plan.keyed_by_image else example
        return Inputs(
            x=x,
            y=context.examples.y[example].to(device),
            target=target,
            key=random.fold(random.fold(stream, names), attempt).to(device),
        )

    def threat_of(self, runs: Tensor) -> ThreatModel:
        """The threat model of these runs. It is `threat` itself if all examples have the same."""
        return for_examples(self.threat, self.example[runs], self.context.examples.shape)

    def needs_random_start(self, runs: Tensor) -> Tensor:
        """Whether each is a later run of FAB, whose search differs from that of its first run."""
        if self.plan.kind.family != "boundary":
            return torch.zeros(len(runs), dtype=torch.bool)
        return self.attempt[runs] % self.plan.restarts > 0

    def attack_of(self, runs: Tensor) -> Task | Attack:
        """The task or the user's function for runs that start alike. It is built once if it can."""
        threat = self.threat_of(runs)
        restart = bool(self.needs_random_start(runs[:1]).any())
        if threat is not self.threat:
            return self._build(threat, restart)
        if restart not in self._attacks:
            self._attacks[restart] = self._build(threat, restart)
        return self._attacks[restart]

    def _build(self, threat: ThreatModel, restart: bool) -> Task | Attack:
        context, plan, goal = self.context, self.plan, self.context.goal
        like = torch.zeros(1, *context.examples.shape[1:], device=context.batching.world.device)
        y = context.examples.y[:1].to(like.device)
        boundaries = goal.margins(like.new_zeros(1, context.classes), y).shape[1]
        attack = plan.attack(threat, like, boundaries, restart, goal)
        if not isinstance(attack, Search):
            return attack
        if context.verdicts.eight_bit and not plan.minimal:
            attack = through_rounding(attack, threat)
        shared = threat is self.threat
        return Task(attack, plan.loss_for(goal), goal=goal, eot=plan.eot, shared=shared)

    def prefers(self, finds: dict[int, Find], find: Find) -> bool:
        """Whether a find counts: the earliest does, or for minimum radii the nearest."""
        held = finds.get(find.example)
        if held is None:
            return True
        if self.plan.minimal:
            return (find.norm, find.run) < (held.norm, held.run)
        return find.run < held.run


def _checksums(x: Tensor) -> Tensor:
    checksums = [zlib.crc32(image.numpy().tobytes()) for image in x.cpu()]
    return torch.tensor(checksums, dtype=torch.int64)
