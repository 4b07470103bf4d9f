"""The sections [validation] and [metrics]: what is measured on held-out data."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from torch import Tensor

from ... import attacks, bounds, data, runs
from ...errors import InputError, check_range
from ...tree.types import Weights
from .base import Factory, Part, entries, section
from .conditions import Condition, is_not_set
from .objective import LABELLED
from .objective_base import Objective
from .threat import Threat
from .values import Auto, Table

Figure = Literal[
    "auto", "robust_accuracy", "accuracy", "accuracy+robust_accuracy", "top5_accuracy", "loss",
    "proved_accuracy",
]  # fmt: skip

VALIDATED = Condition(
    ("validation.every", *LABELLED.keys),
    lambda every, *objective: every != 0 and LABELLED.test(*objective),
    f"validation.every is set, and {LABELLED.wording}",
)


@section
class Validation(Part):
    """Measurement on held-out data. With `every = 0`, or with no labels, the rest is refused."""

    selector = "attack"

    every: int = 1
    """Epochs between validations. 0 turns them off."""
    attack: str
    """The attack of each epoch. The named ones start at random."""
    initial: bool = False
    """Validate before training too."""
    batch_size: int | Auto = "auto"
    """The most examples at a time, over all devices. By default as many as a step of training
    has, or 256 small images if that does not accumulate. Fewer are taken if memory is short."""
    select: Figure | str = "auto"
    """What picks the best, which may be a figure of `metrics.name`. By default robust accuracy,
    or clean accuracy when training has no attack. Where the epochs are proved, as under ibp, it is
    proved_accuracy."""
    flip: bool = False
    """Average the logits over each image and its mirror."""

    @classmethod
    def conditions(cls, option: str) -> list[Condition]:
        own = super().conditions(option)
        return own if option == "every" else [VALIDATED, *own]

    def settled(self, *, batch_size: int, trains_with_attack: bool) -> Self:
        return self.with_auto_as(batch_size=batch_size, select="accuracy")

    def build(
        self,
        source: data.Source,
        threat: Threat,
        objective: Objective,
        metrics: Any,
        graph: bounds.Graph | None,
    ) -> runs.Validation:
        """`metrics` is the user's function that measures more. With a `graph`, intervals prove."""
        eps = self.radius(threat)
        return runs.Validation(
            source,
            batch_size=int(self.batch_size),
            every=self.every,
            initial=self.initial,
            select=self.select,
            flip=self.flip,
            metrics=metrics,
            prove=None if graph is None else partial(_proved, graph, threat.maker(eps)(eps)),
            **self.keywords(threat, objective),
        )

    def keywords(self, threat: Threat, objective: Objective) -> dict[str, Any]:
        """The keywords of `runs.Validation` that say how robustness is measured."""
        return {}

    def radius(self, threat: Threat) -> float:
        return float(threat.eps)


def _proved(
    graph: bounds.Graph, threat: attacks.ThreatModel, weights: Weights, x: Tensor, y: Tensor
) -> Tensor:
    least = bounds.proved_margins(replace(graph, weights=weights), x, y, threat, method="ibp")
    return (least > 0).all(1)


@section
class CleanValidation(Validation):
    """Only clean images are measured."""

    attack: str = "none"


@section
class _WithRadius(Validation):
    eps: float | None = None
    """By default the final radius of training."""
    closing_images: int | None = None
    """The held-out images on which the run ends by attacking its candidates with the fast suite,
    or under smoothing by proving them. By default as many as add about a tenth to the run. 0 turns
    that off."""

    def radius(self, threat: Threat) -> float:
        return float(threat.eps if self.eps is None else self.eps)


@section
class SmoothedValidation(_WithRadius):
    """No attack. It measures the smoothed classifier, and how much of it can be proved."""

    attack: str = "smoothing"
    sigma: float | None = None
    """The deviation of the noise. By default the objective's."""

    def settled(self, *, batch_size: int, trains_with_attack: bool) -> Self:
        return self.with_auto_as(batch_size=batch_size, select="proved_accuracy")

    def keywords(self, threat: Threat, objective: Objective) -> dict[str, Any]:
        sigma = objective.noise if self.sigma is None else self.sigma
        if sigma is None:
            raise InputError(
                "A validation by smoothing needs validation.sigma, or the objective gaussian."
            )
        eps = self.radius(threat)
        threats = [member.make(eps * member.scale) for member in threat.members(eps)]
        return {"sigma": sigma, "threats": threats, "closing_images": self.closing_images}


@section
class _Attacked(_WithRadius):
    usual_steps: ClassVar[int] = 10
    usual_targets: ClassVar[int] = 0

    targets: int | Auto = "auto"
    """How many of the likeliest wrong classes it aims at, in turn. With 0 it maximises the
    cross-entropy. By default 2 for anneal, and 0 for the others."""
    trace: bool = False
    """Log the attack's loss and accuracy at each iteration."""

    acts_when = {"trace": [is_not_set("threat.others")]}

    def settled(self, *, batch_size: int, trains_with_attack: bool) -> Self:
        return self.with_auto_as(
            batch_size=batch_size,
            select="robust_accuracy" if trains_with_attack else "accuracy",
            steps=self.usual_steps,
            targets=self.usual_targets,
        )

    def attack_under(self, threat: attacks.ThreatModel, eps: float, scale: float) -> attacks.Attack:
        """The attack under one threat model, whose radius is `scale` times the first's `eps`."""
        raise NotImplementedError

    def keywords(self, threat: Threat, objective: Objective) -> dict[str, Any]:
        eps = self.radius(threat)
        threats, each = [], []
        for member in threat.members(eps):
            threats.append(member.make(eps * member.scale))
            each.append(self.attack_under(threats[-1], eps, member.scale))
        return {
            "attack": attacks.worst_of(each),
            "threats": threats,
            "targets": self.targets,
            "trace": threats[0] if self.trace else None,
            "closing_images": self.closing_images,
        }


@section
class _WithSteps(_Attacked):
    steps: int | Auto = "auto"
    """Of the attack, at each target. By default 5 for anneal, and 10 for the others."""

    def keywords(self, threat: Threat, objective: Objective) -> dict[str, Any]:
        check_range("validation.steps", self.steps, at_least=1)
        return super().keywords(threat, objective)


@section
class _WithStepSize(_Attacked):
    step_size: float | None = None
    """By default eps for FGSM. For PGD it is eps/4, or 1.5·eps/steps if that is more."""


@section
class AnnealValidation(_WithSteps):
    """Gradient steps with noise that fades. It suits itself to the threat model."""

    usual_steps = 5
    usual_targets = 2

    attack: str = "anneal"

    def attack_under(self, threat: attacks.ThreatModel, eps: float, scale: float) -> attacks.Attack:
        return attacks.anneal(threat, steps=int(self.steps))


@section
class FgsmValidation(_WithStepSize):
    """One gradient step."""

    attack: str = "fgsm"
    options: Annotated[Table, entries("validation.options", clip_start=bool)] = field(
        default_factory=dict
    )
    """fgsm takes `clip_start`."""

    def attack_under(self, threat: attacks.ThreatModel, eps: float, scale: float) -> attacks.Attack:
        step_size = None if self.step_size is None else self.step_size * scale
        return attacks.fgsm(threat, step_size=step_size, noise=1.0, **self.options)


@section
class PgdValidation(_WithStepSize, _WithSteps):
    """Projected gradient steps of a fixed size."""

    attack: str = "pgd"

    def attack_under(self, threat: attacks.ThreatModel, eps: float, scale: float) -> attacks.Attack:
        steps, step_size = int(self.steps), self.step_size
        if step_size is None:
            step_size = eps * max(1 / 4, 1.5 / steps)
        return attacks.pgd(threat, steps=steps, step_size=step_size * scale, start="uniform")


@section
class ApgdValidation(_WithSteps):
    """PGD that sets its own step size."""

    attack: str = "apgd"

    def attack_under(self, threat: attacks.ThreatModel, eps: float, scale: float) -> attacks.Attack:
        return attacks.apgd(threat, steps=int(self.steps), random_start=True)


@section
class SquareValidation(_WithSteps):
    """Random search with no gradients."""

    attack: str = "square"

    def attack_under(self, threat: attacks.ThreatModel, eps: float, scale: float) -> attacks.Attack:
        return attacks.square(threat, queries=int(self.steps))


@section
class OwnValidation(Factory, _Attacked):
    """`FACTORY(threat)` returns the attack."""

    returns = (Callable, "an attack")

    def attack_under(self, threat: attacks.ThreatModel, eps: float, scale: float) -> attacks.Attack:
        return self.call(threat)


VALIDATIONS = (
    CleanValidation,
    AnnealValidation,
    FgsmValidation,
    PgdValidation,
    ApgdValidation,
    SquareValidation,
    SmoothedValidation,
    OwnValidation,
)


@section
class Metrics(Part):
    """Figures of your own, measured in each validation."""

    name: str
    """The function that measures them."""

    acts_when = {"name": [VALIDATED]}

    def build(self) -> Any:
        raise NotImplementedError


@section
class NoMetrics(Metrics):
    """Only the library's figures."""

    name: str = "none"

    def build(self) -> None:
        return None


@section
class OwnMetrics(Factory, Metrics):
    """`FACTORY()` returns `measure(model, batch)`, which gives a dictionary with a value for each
    example under each figure's name."""

    returns = (Callable, "a function of a model and a batch")

    def build(self) -> Any:
        return self.call()


METRICS = (NoMetrics, OwnMetrics)
