"""What the objectives of the section [objective] share, and what they need from other sections."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from torch import nn

from ... import attacks, bounds, training
from ...parallel import World
from .base import Part, Settings, Timing, section
from .threat import Threat

MakeObjective = Callable[[Any, Settings], training.Objective]
"""From the attack and the settings of a step to its objective."""


class AttackOptions(NamedTuple):
    """The options that users type under [attack], but that the objective carries out."""

    loss: str = "ce"
    targeted: bool = False
    soft_labels: bool = True
    smoothed: bool = False
    training_mode: bool = False


class ObjectiveContext(NamedTuple):
    """What an objective needs from outside its section.

    Attributes:
        attacked: Whether training has an attack.
        splits: The views of each image in a batch.
        threat: From the settings of a step to its threat model.
        graph: The model's, if the objective uses bounds.
    """

    attacked: bool
    attack: AttackOptions
    splits: int
    world: World
    threat: Callable[[Settings], attacks.ThreatModel]
    graph: bounds.Graph | None


@section
class Objective(Part):
    """The loss."""

    attack_options: ClassVar[tuple[str, ...]] = ()
    """The fields of `AttackOptions` that it reads."""
    needs_random_start: ClassVar[bool] = False
    """Its attack has no gradient at the clean image."""
    prefers_random_start: ClassVar[bool] = False
    """Its attack starts at random, unless `attack.start` says otherwise."""
    needs_labels: ClassVar[bool] = True
    needs_hard_labels: ClassVar[bool] = False
    takes_own_step: ClassVar[bool] = False
    """It takes a step of FGSM itself, from a start of its own."""
    has_attack_passes: ClassVar[bool] = True
    """Its attack makes passes through the model that are apart from the one that trains."""
    uses_bounds: ClassVar[bool] = False
    """It bounds the model within the threat model, even with no attack. Epochs are then validated
    by what intervals prove."""
    implies: ClassVar[Mapping[str, Any]] = {}
    """The defaults that choosing it brings for other options. They override an earlier recipe."""

    name: str
    """What is done with the attacked images."""

    @property
    def reads_labels(self) -> bool:
        return self.needs_labels

    @property
    def noise(self) -> float | None:
        """The deviation of the noise under which the model is meant to vote, if there is any."""
        return None

    def settled_with(self, threat: Threat) -> tuple[Self, Threat]:
        """Itself and the threat model, where the usual values of one follow from the other."""
        return self, threat

    def rate_divisor(self, *, trained: bool, lora: bool) -> int:
        """By how much the usual learning rate is divided."""
        return 10 if trained else 1

    def initialize(self, module: nn.Module, seed: int) -> None:
        """Change the weights of a model that has just been built, with no trained ones."""

    def settings(self, timing: Timing) -> Settings:
        return {}

    def attack_settings(self, settings: Settings) -> Settings:
        """The settings of a step, as its attack is to take them."""
        return settings

    def build(self, context: ObjectiveContext) -> MakeObjective:
        raise NotImplementedError
