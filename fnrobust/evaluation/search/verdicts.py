"""Confirming that a point is adversarial.

A search may use a quicker form of the model, and may stray by rounding. So each point that it
offers is brought strictly inside the threat model, and is then shown to the unmodified model in
true float32. The goal says whether that breaks the example.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...goals import Goal, predictions
from ...rows import per_row, where_rows
from ...threats import (
    L1,
    L2,
    Linf,
    ThreatModel,
    nearest_8_bit,
    project_if_outside,
    round_within,
    size_in_8_bits,
)
from ..engine.engine import Engine
from ..engine.votes import MOST_VOTES
from ..inputs.model import true_float32
from ..inputs.threats import ROUNDED_RADIUS, in_ball, in_box
from .finds import Find


class Verdict(NamedTuple):
    """What the model and the goal say of each image of a batch.

    Attributes:
        prediction: The likeliest class, or −1 if the logits are not numbers.
        loss: The goal's `reported_loss`, or NaN if the model is randomised.
    """

    broken: Tensor
    prediction: Tensor
    loss: Tensor


class Verdicts:
    """Decides under a goal. A randomised model is decided on by its majority vote.

    Attributes:
        eight_bit: Whether only 8-bit images count.
    """

    def __init__(self, engine: Engine, goal: Goal, *, eight_bit: bool = False) -> None:
        self._engine = engine
        self._goal = goal
        self.randomised = engine.model.randomised
        self.logits = engine.logits
        self.eight_bit = eight_bit
        # Votes on a second image would double the cost of confirming.
        self._tries_rounding = engine.examples.are_pictures and not (eight_bit or self.randomised)

    @torch.no_grad()
    def of_outputs(self, outputs: Tensor, y: Tensor) -> Verdict:
        """The verdict on outputs that `logits` gave."""
        logits = self._as_logits(outputs)
        if self.randomised:
            loss = outputs.new_full((len(outputs),), math.nan, dtype=torch.float64)
        else:
            loss = self._goal.reported_loss(logits, y).double()
        return Verdict(self._goal.broken(logits, y), predictions(outputs), loss)

    @torch.no_grad()
    def correct(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Whether the model is right on clean images, from the outputs that `logits` gave."""
        return self._goal.correct(self._as_logits(outputs), y)

    def broken(self, z: Tensor, y: Tensor) -> Tensor:
        """Whether these images reach the goal, wherever they lie."""
        return self._of_images(z, y, MOST_VOTES).broken

    def confirm(
        self,
        threat: ThreatModel,
        x: Tensor,
        y: Tensor,
        points: Tensor,
        runs: Tensor,
        rows: Tensor,
        votes: int = MOST_VOTES,
    ) -> tuple[list[Find], int]:
        """The points that are allowed and reach the goal, and how many are not allowed.

        Args:
            runs: The run that proposed each point.
            rows: The example of each.
            votes: The most that a randomised model casts on a point.
        """
        confine = confined_to_8_bits if self.eight_bit else confined
        z, sizes, allowed = confine(threat, x, points)
        verdict = self._of_images(z, y, votes)
        survives = self._survives_rounding(z, y)
        low, high = z.flatten(1).aminmax(dim=1)
        # One table, so that one copy brings it all to the host.
        columns = allowed, verdict.broken, verdict.prediction, sizes, low, high, verdict.loss
        table = torch.stack([column.double() for column in (*columns, survives)], 1).cpu()
        was_allowed, was_broken = table[:, 0].bool(), table[:, 1].bool()
        confirmed = (was_allowed & was_broken).nonzero().flatten()
        images = z[confirmed.to(z.device)].cpu()
        finds = []
        for place, image in zip(confirmed.tolist(), images, strict=True):
            prediction, size, lowest, highest, loss, survived = table[place, 2:].tolist()
            run, example = int(runs[place]), int(rows[place])
            find = Find(run, example, int(prediction), size, lowest, highest, loss, image.clone())
            finds.append(find if math.isnan(survived) else find._replace(survives=bool(survived)))
        return finds, int((~was_allowed).sum())

    def _survives_rounding(self, z: Tensor, y: Tensor) -> Tensor:
        """Whether each image reaches the goal once it is saved in 8 bits, or NaN if not tried."""
        unknown = z.new_full((len(z),), math.nan)
        if not self._tries_rounding:
            return unknown
        fits_a_file = ((z >= 0) & (z <= 1)).flatten(1).all(1)
        return torch.where(fits_a_file, self.broken(nearest_8_bit(z), y), unknown)

    @torch.no_grad()
    def _of_images(self, z: Tensor, y: Tensor, votes: int) -> Verdict:
        if not self.randomised:
            return self.of_outputs(self.logits(z), y)

        def is_broken(outputs: Tensor, rows: Tensor) -> Tensor:
            return self._goal.broken(self._as_logits(outputs), y[rows])

        with true_float32(z.device):
            broken, prediction = self._engine.voter.verdicts(z, is_broken, votes)
        return Verdict(broken, prediction, z.new_full((len(z),), math.nan))

    def _as_logits(self, outputs: Tensor) -> Tensor:
        kind = self._engine.model.outputs
        if kind.squashed_by is None:
            return outputs
        return kind.as_logits(outputs.double())  # In float32, two probabilities could tie.


def confined(threat: ThreatModel, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Points that are strictly allowed, their sizes, and which were allowed but for rounding.

    The others are replaced by the clean images.
    """
    allowed = in_ball(threat, z - x) & in_box(threat, z)
    z = threat.clamp_to_box(where_rows(allowed, z, x))
    too_far = threat.relative_size(z - x) > ROUNDED_RADIUS
    z = where_rows(too_far, threat.project(z, x), project_if_outside(threat, z, x))
    if isinstance(threat, (Linf, L2, L1)):
        z = _scaled_into_ball(threat, x, z)
        return z, threat.size(z.double() - x.double()), allowed
    # The size of another threat model may not shrink with the perturbation.
    z = where_rows(threat.relative_size(z - x) > 1, threat.project(z, x), z)
    return z, threat.size(z - x).double(), allowed


def confined_to_8_bits(threat: ThreatModel, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `confined`, with points that are 8-bit images, as `x` are."""
    allowed = in_ball(threat, z - x) & in_box(threat, z)
    z = round_within(threat, where_rows(allowed, z, x), x)
    sizes, within_radius = size_in_8_bits(threat, z, x)
    return z, sizes, allowed & within_radius


def _scaled_into_ball(threat: ThreatModel, x: Tensor, z: Tensor) -> Tensor:
    """Scale down perturbations that are past the radius in float64, rounding toward `x`."""
    delta = z.double() - x.double()
    share = threat.relative_size(delta)
    exact = x + delta / per_row(share.clamp(min=1), x) * (1 - 1e-12)
    rounded = exact.float()
    rounded_outward = (rounded.double() - x).abs() > (exact - x).abs()
    return where_rows(share <= 1, z, torch.where(rounded_outward, rounded.nextafter(x), rounded))
