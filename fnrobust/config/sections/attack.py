"""The section [attack]: the attack of training."""

from collections.abc import Callable
from dataclasses import field
from typing import Annotated, ClassVar, Literal, Self

from torch import Tensor

from ... import attacks
from ...errors import InputError, check_range
from .base import Factory, Part, Settings, entries, section
from .conditions import Condition, is_set, one_of
from .objective import objective_that
from .values import Auto, Table

MakeAttack = Callable[[attacks.ThreatModel, Settings], attacks.Attack]
"""From the threat model and the settings of a step to its attack."""

_OBJECTIVE_RUNS_IT = objective_that(lambda part: not part.takes_own_step)


def _objective_reads(option: str) -> Condition:
    return objective_that(lambda part: option in part.attack_options)


@section
class Attack(Part):
    """The attack of training."""

    alternates: ClassVar[bool] = True
    """It can alternate between the threat models of a union."""

    name: str
    """Which attack."""

    @property
    def iterations(self) -> int:
        """About how many passes it makes through the model."""
        return 1

    @property
    def starts_at_image(self) -> bool:
        return False

    @property
    def projects(self) -> bool:
        """Whether its result lies within the threat model."""
        return True

    def settled(self, *, random_start: bool) -> Self:
        """With its usual steps and start. The objective may ask for a `random_start`."""
        return self

    def settings(self, eps: float) -> Settings:
        return {}

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        """`sample` is the threat model at its full radius, on which a factory is tried."""
        raise NotImplementedError


@section
class NoAttack(Attack):
    """The model trains on clean images."""

    name: str = "none"

    @property
    def iterations(self) -> int:
        return 0

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        return lambda threat, settings: _unchanged


def _unchanged(score: attacks.Score, x: Tensor, key: Tensor) -> Tensor:
    return x


@section
class _Scored(Attack):
    """The options that say what an attack maximises. The objective carries them out."""

    loss: Literal[*attacks.LOSSES] = "ce"  # type: ignore[valid-type]
    """What the attack maximises."""
    targeted: bool = False
    """Aim at a random wrong class."""
    soft_labels: bool = True
    """Attack mixed labels as they are, and not their largest class."""
    smoothed: bool = True
    """Attack hard labels with `objective.smoothing` too."""
    training_mode: bool = False
    """Attack with batch statistics and dropout. Running statistics are left alone."""

    acts_when = {
        "loss": [_objective_reads("loss")],
        "targeted": [_objective_reads("targeted")],
        "soft_labels": [_objective_reads("soft_labels")],
        "smoothed": [
            _objective_reads("smoothed"),
            is_set("objective.smoothing"),
            one_of("attack.loss", "ce"),
            one_of("attack.targeted", False),
        ],
        "training_mode": [_objective_reads("training_mode")],
    }


@section
class _WithSteps(_Scored):
    usual_steps: ClassVar[int]

    steps: int | Auto = "auto"
    """By default 10 for PGD, 2 for APGD and 20 queries for Square."""

    @property
    def iterations(self) -> int:
        return int(self.steps)

    def settled(self, *, random_start: bool) -> Self:
        check_range("attack.steps", self.steps, at_least=1)
        return super().settled(random_start=random_start).with_auto_as(steps=self.usual_steps)


@section
class _WithStart(_Scored):
    starts: ClassVar[tuple[str, ...]] = ("uniform", "none")
    """The starts that it has. The first is the usual one."""

    start: Literal["auto", "uniform", "gaussian", "none"] = "auto"
    """Where it begins. uniform is a random allowed point: uniform in the ball under linf, and on
    its surface under l2 and l1. That is the default, but APGD begins at the image unless under
    TRADES or an objective of your own. gaussian, x + 0.001·N(0, 1), is for PGD."""

    acts_when = {"start": [_OBJECTIVE_RUNS_IT]}

    @property
    def starts_at_image(self) -> bool:
        return self.start == "none"

    def settled(self, *, random_start: bool) -> Self:
        if self.start not in ("auto", *self.starts):
            raise InputError(f"The {self.start} start is PGD's, and {self.name} does not have it.")
        usual = "uniform" if random_start else self.starts[0]
        return super().settled(random_start=random_start).with_auto_as(start=usual)


@section
class _WithStepSize(_Scored):
    step_size: float | None = None
    """By default 1.5·eps/steps for PGD and eps for FGSM, from the final radius."""
    step_ratio: float | None = None
    """The step as a multiple of eps, in place of `step_size`."""

    @property
    def usual_step_ratio(self) -> float:
        return 1.0

    def stackable(self) -> tuple[str, ...]:
        return ("step_size", "step_ratio")

    def settings(self, eps: float) -> Settings:
        if self.step_size is not None:
            return {"step_size": self.step_size}
        ratio = self.usual_step_ratio if self.step_ratio is None else self.step_ratio
        return {"step_size": eps * ratio}


@section
class Fgsm(_WithStart, _WithStepSize):
    """One gradient step."""

    name: str = "fgsm"
    noise: float = 1.0
    """The size of FGSM's start, in radii."""
    project: bool = True
    """Whether FGSM keeps to the ball and the box."""
    options: Annotated[Table, entries("attack.options", clip_start=bool)] = field(
        default_factory=dict
    )
    """fgsm takes `clip_start`."""

    acts_when = {
        "noise": [_OBJECTIVE_RUNS_IT, is_set("attack.start")],
        "project": [_OBJECTIVE_RUNS_IT],
        "options": [_OBJECTIVE_RUNS_IT],
    }

    @property
    def starts_at_image(self) -> bool:
        return self.start == "none" or self.noise == 0

    @property
    def projects(self) -> bool:
        return self.project

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        noise = 0.0 if self.start == "none" else self.noise
        keywords = {"noise": noise, "project": self.project, **self.options}
        return lambda threat, settings: attacks.fgsm(
            threat, step_size=settings["step_size"], **keywords
        )


@section
class NFgsm(_Scored):
    """One step from strong noise, not projected (de Jorge et al. 2022)."""

    name: str = "n-fgsm"
    options: Annotated[Table, entries("attack.options", spread=float, step=float)] = field(
        default_factory=dict
    )
    """n-fgsm takes `spread` and `step`."""

    @property
    def projects(self) -> bool:
        return False

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        keywords = self.options
        return lambda threat, settings: attacks.n_fgsm(threat, **keywords)


@section
class Pgd(_WithStart, _WithStepSize, _WithSteps):
    """Projected gradient steps of a fixed size."""

    usual_steps = 10
    starts = ("uniform", "gaussian", "none")

    name: str = "pgd"

    @property
    def usual_step_ratio(self) -> float:
        return 1.5 / self.iterations

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        steps, start = self.iterations, self.start
        return lambda threat, settings: attacks.pgd(
            threat, steps=steps, step_size=settings["step_size"], start=start
        )


@section
class Apgd(_WithStart, _WithSteps):
    """PGD that sets its own step size (Croce and Hein 2020)."""

    usual_steps = 2
    starts = ("none", "uniform")

    name: str = "apgd"

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        steps, random_start = self.iterations, self.start != "none"
        return lambda threat, settings: attacks.apgd(threat, steps=steps, random_start=random_start)


@section
class Square(_WithSteps):
    """Random search with no gradients (Andriushchenko et al. 2020)."""

    usual_steps = 20
    alternates = False

    name: str = "square"

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        queries = self.iterations
        return lambda threat, settings: attacks.square(threat, queries=queries)


@section
class OwnAttack(Factory, _Scored):
    """`FACTORY(threat)` returns the attack."""

    returns = (Callable, "an attack")

    def build(self, sample: attacks.ThreatModel) -> MakeAttack:
        make = self.load(sample)
        return lambda threat, settings: make(threat)


ATTACKS = (NoAttack, Fgsm, NFgsm, Pgd, Apgd, Square, OwnAttack)
