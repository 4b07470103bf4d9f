"""The section [threat]: what the attacker may do, and how the radius rises during training."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

from ... import attacks, optim
from ...errors import InputError, check_range
from ...plugins import is_factory
from ...threats import Alternating, split_threats
from ...tree import Scalar
from .base import Factory, Part, Settings, Timing, section
from .conditions import ATTACKED, one_of
from .values import Auto

log = logging.getLogger("fnrobust")

MakeThreat = Callable[[Scalar], attacks.ThreatModel]
"""From a radius, which may be a tensor, to a threat model."""

_RISING = one_of("threat.schedule", "linear", "sine")


class Member(NamedTuple):
    """One of a run's threat models. Its radius is `scale` times that of the first."""

    make: MakeThreat
    scale: float


@section
class Threat(Part):
    """What the attacker may do, in training and in validation."""

    selector = "norm"

    norm: str
    """The norm that bounds a perturbation."""
    eps: float | Auto = "auto"
    """The radius, for pixels in [0, 1]. Under linf the default is 0.1 for grey images, 8/255 for
    colour ones up to 64 pixels and 4/255 for larger; under l2 1, 0.5 and 2; under l1 10, 12, 75.
    Under l0 it counts pixels (10, 10, 100), and under patch it is the side (5, 5, 32)."""
    others: tuple[str, ...] = ()
    """More named threat models, each as NORM:RADIUS. The steps of training alternate between all
    of them, and validation measures their union. A schedule or a step size is for the first, and
    the others follow in proportion to their radii."""
    schedule: Literal["constant", "linear", "sine"] = "constant"
    """How the training radius rises from 0."""
    ramp: float = 0.1
    """The fraction of the run after which the radius is full."""
    delay: float = 0.0
    """The fraction of the run for which the radius stays 0."""

    acts_when = {"schedule": [ATTACKED], "ramp": [_RISING], "delay": [_RISING]}

    def stackable(self) -> tuple[str, ...]:
        return () if self.others else ("eps",)  # In a union, eps also sets the proportions.

    def settled(self, channels: int, size: Sequence[int]) -> Self:
        """With the usual radius for such images, if none was given."""
        raise NotImplementedError

    def maker(self, eps: float) -> MakeThreat:
        """How to make the first threat model, once it has been checked at the radius `eps`."""
        raise NotImplementedError

    def members(self, eps: float) -> list[Member]:
        """All the threat models. The first is checked at the radius `eps`."""
        members = [Member(self.maker(eps), 1.0)]
        if not self.others:
            return members
        for norm, radius in split_threats(self.others):
            if is_factory(norm):
                raise InputError(f"A threat model of your own, such as {norm}, must come first.")
            other = attacks.threat_model(norm, radius)
            check_range("Each radius of a union", min(float(self.eps), float(other.eps)), above=0)
            scale = float(other.eps) / float(self.eps)
            members.append(Member(attacks.THREAT_MODELS[other.norm].build, scale))
        return members

    @property
    def counts_pixels(self) -> bool:
        """Whether the radius of any of the threat models is a number of pixels."""
        norms = [self.norm, *(text.partition(":")[0].strip().lower() for text in self.others)]
        return any(kind.whole for name, kind in attacks.THREAT_MODELS.items() if name in norms)

    def settings(self, timing: Timing) -> Settings:
        check_range("threat.ramp, a fraction of the run,", self.ramp, at_least=0, at_most=1)
        check_range("threat.delay", self.delay, at_least=0, at_most=self.ramp)
        ramp_epochs = round(self.ramp * timing.epochs)
        if self.schedule != "constant" and ramp_epochs == 0:
            log.warning(
                "threat.ramp rounds to 0 of %d epochs, so the radius starts full.", timing.epochs
            )
        radius = optim.radius_schedule(
            float(self.eps),
            self.schedule,
            steps_per_epoch=timing.steps_per_epoch,
            ramp_epochs=ramp_epochs,
            zero_epochs=round(self.delay * timing.epochs),
        )
        if not self.others:
            return {"eps": radius}
        count = 1 + len(self.others)
        return {"eps": radius, "turn": lambda step: float(step % count)}

    def build(self) -> Callable[[Settings], attacks.ThreatModel]:
        """From the settings of a step to its threat model."""
        members = self.members(float(self.eps))
        if len(members) > 1:
            pairs = tuple((member.make, member.scale) for member in members)
            return lambda settings: Alternating(settings["eps"], pairs, settings["turn"])
        make = members[0].make
        return lambda settings: make(settings["eps"])


@section
class NamedThreat(Threat):
    """One of the library's threat models."""

    norm: str = "linf"

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(attacks.THREAT_MODELS)

    def settled(self, channels: int, size: Sequence[int]) -> Self:
        return self.with_auto_as(eps=attacks.THREAT_MODELS[self.norm].usual_radius(channels, size))

    def maker(self, eps: float) -> MakeThreat:
        attacks.threat_model(self.norm, eps)  # This refuses a radius such as 8 for 8/255.
        return attacks.THREAT_MODELS[self.norm].build


@section
class OwnThreat(Factory, Threat):
    """`FACTORY(eps)` returns the threat model."""

    returns = (attacks.ThreatModel, "an attacks.ThreatModel")

    def settled(self, channels: int, size: Sequence[int]) -> Self:
        if self.eps == "auto":
            raise InputError(f"{self.norm} has no usual radius. Give one with --eps.")
        return self

    def maker(self, eps: float) -> MakeThreat:
        return self.load(eps)


THREATS = (NamedThreat, OwnThreat)
