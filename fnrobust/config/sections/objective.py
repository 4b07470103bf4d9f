"""The section [objective]: the loss of training."""

from collections.abc import Callable
from dataclasses import field
from typing import Annotated, Any, Literal, Self

from ... import attacks, training
from ...errors import InputError, check_range
from ...plugins import call_factory, is_factory
from ...training.objectives.factory import built_once
from .base import Factory, Settings, Timing, chooses, entries, section
from .conditions import ATTACKED, Condition, one_of
from .ibp import Ibp
from .objective_base import AttackOptions, MakeObjective, Objective, ObjectiveContext
from .threat import Threat
from .values import Auto, Table


@section
class _Named(Objective):
    """The library's objectives. With no attack, the default one trains on the clean images."""

    acts_when = {"name": [ATTACKED]}


@section
class _WithCriterion(_Named):
    loss: Literal["ce", "bce", "jsd"] = "ce"
    """Cross-entropy, its binary form, or Jensen–Shannon over augmentation splits."""
    smoothing: float = 0.5
    """Label smoothing. It leaves the model's probabilities far from calibrated."""
    bce_threshold: float | None = None
    """Turn soft labels into 1 above this and 0 below."""
    jsd_weight: float = 12.0
    """The weight of the divergence."""

    acts_when = {
        "bce_threshold": [one_of("objective.loss", "bce")],
        "jsd_weight": [one_of("objective.loss", "jsd")],
    }

    def keywords(self, context: ObjectiveContext) -> dict[str, Any]:
        """The keywords that say how the model's outputs are scored."""
        if self.loss == "ce":
            criterion = training.cross_entropy()
        elif self.loss == "bce":
            criterion = training.binary_cross_entropy(threshold=self.bce_threshold)
        elif context.splits < 2:
            raise InputError(
                "The JSD loss compares views of an image: set augment.splits to 2 or more."
            )
        else:
            criterion = training.jensen_shannon(splits=context.splits, weight=self.jsd_weight)
        return {"criterion": criterion, "smoothing": self.smoothing}


@section
class _WithDivergence(_Named):
    attack_options = ("training_mode",)

    beta: float = 6.0
    """The weight of the KL term."""

    def stackable(self) -> tuple[str, ...]:
        return ("beta",)

    def settings(self, timing: Timing) -> Settings:
        return {"beta": self.beta}


@section
class Adversarial(_WithCriterion):
    """The loss on the attacked images (Madry et al. 2018)."""

    attack_options = AttackOptions._fields

    name: str = "adversarial"
    clean_pass: bool = False
    """Also pass the clean batch, for its accuracy and the running statistics."""

    acts_when = {"clean_pass": [ATTACKED]}

    def build(self, context: ObjectiveContext) -> MakeObjective:
        keywords = self.keywords(context)
        if not context.attacked:
            standard = training.standard(**keywords)
            return lambda attack, settings: standard
        keywords.update(
            clean_pass=self.clean_pass,
            attack_loss=attacks.LOSSES[context.attack.loss],
            soft_labels=context.attack.soft_labels,
            targeted=context.attack.targeted,
            smoothed_attack=context.attack.smoothed,
            attack_in_training_mode=context.attack.training_mode,
        )
        return lambda attack, settings: training.adversarial(attack, **keywords)


@section
class Gaussian(Adversarial):
    """The loss under the noise of randomised smoothing (Cohen et al. 2019). By default it has no
    attack, the norm l2 and the validation smoothing."""

    implies = {"attack.name": "none", "threat.norm": "l2", "validation.attack": "smoothing"}

    name: str = "gaussian"
    sigma: float | Auto = "auto"
    """The deviation of the noise. Under l2, it and the radius are by default the same, or 0.25."""

    @classmethod
    def conditions(cls, option: str) -> list[Condition]:
        return [] if option == "name" else super().conditions(option)  # It needs no attack.

    @property
    def noise(self) -> float:
        return float(self.sigma)

    def stackable(self) -> tuple[str, ...]:
        return ("sigma",)

    def settled_with(self, threat: Threat) -> tuple[Self, Threat]:
        if threat.norm == "l2":
            threat = threat.with_auto_as(eps=0.25 if self.sigma == "auto" else self.sigma)
        elif self.sigma == "auto":
            raise InputError(f"Under {threat.norm} there is no usual noise. Set objective.sigma.")
        settled = self.with_auto_as(sigma=threat.eps)
        check_range("objective.sigma", settled.sigma, above=0)
        return settled, threat

    def settings(self, timing: Timing) -> Settings:
        return {"sigma": self.sigma}

    def build(self, context: ObjectiveContext) -> MakeObjective:
        make = super().build(context)
        return lambda attack, settings: training.gaussian(
            make(attack, settings), sigma=settings["sigma"]
        )


@section
class Trades(_WithDivergence, _WithCriterion):
    """The clean loss, plus the divergence of the attacked predictions (Zhang et al. 2019)."""

    needs_random_start = True

    name: str = "trades"

    def build(self, context: ObjectiveContext) -> MakeObjective:
        keywords = self.keywords(context)
        keywords.update(attack_in_training_mode=context.attack.training_mode)
        return lambda attack, settings: training.trades(attack, beta=settings["beta"], **keywords)


@section
class Mart(_WithDivergence):
    """Gives more weight to misclassified examples (Wang et al. 2020)."""

    needs_hard_labels = True

    name: str = "mart"

    def build(self, context: ObjectiveContext) -> MakeObjective:
        training_mode = context.attack.training_mode
        return lambda attack, settings: training.mart(
            attack, beta=settings["beta"], attack_in_training_mode=training_mode
        )


@section
class FgsmPgi(_WithCriterion):
    """With the attack fgsm: a step from each example's earlier perturbation (Jia et al. 2022)."""

    attack_options = ("training_mode",)
    takes_own_step = True

    name: str = "fgsm-pgi"
    options: Annotated[
        Table, entries("objective.options", weight=float, decay=float, reset_every=int)
    ] = field(default_factory=dict)
    """fgsm-pgi takes `weight`, `decay` and `reset_every`."""

    def build(self, context: ObjectiveContext) -> MakeObjective:
        keywords = self.keywords(context) | self.options
        keywords.update(attack_in_training_mode=context.attack.training_mode, world=context.world)
        return lambda attack, settings: training.fgsm_pgi(
            attack.threat, step_size=settings["step_size"], **keywords
        )


@section
class Nuat(_WithCriterion):
    """With the attack fgsm: a penalty on the nuclear norm (Sriramanan et al. 2021)."""

    attack_options = ("training_mode",)
    takes_own_step = True

    name: str = "nuat"
    options: Annotated[Table, entries("objective.options", weight=float)] = field(
        default_factory=dict
    )
    """nuat takes `weight`."""

    def settings(self, timing: Timing) -> Settings:
        return {"progress": lambda step: step / timing.steps}

    def build(self, context: ObjectiveContext) -> MakeObjective:
        keywords = self.keywords(context) | self.options
        keywords.update(attack_in_training_mode=context.attack.training_mode, world=context.world)
        return lambda attack, settings: training.nuat(
            attack.threat,
            step_size=settings["step_size"],
            progress=settings["progress"],
            **keywords,
        )


@section
class Free(_WithCriterion):
    """With the attack fgsm: one backward pass serves the attack too (Shafahi et al. 2019)."""

    takes_own_step = True
    has_attack_passes = False

    name: str = "free"
    options: Annotated[Table, entries("objective.options", replays=int)] = field(
        default_factory=dict
    )
    """free takes `replays`."""

    def build(self, context: ObjectiveContext) -> MakeObjective:
        keywords = self.keywords(context) | self.options
        return lambda attack, settings: training.free(
            attack.threat, step_size=settings["step_size"], **keywords
        )


@section
class Fare(_Named):
    """Keeps a trained encoder's features under attack, with no labels (Schlarmann et al. 2024)."""

    needs_random_start = True
    needs_labels = False

    name: str = "fare"

    def rate_divisor(self, *, trained: bool, lora: bool) -> int:
        return super().rate_divisor(trained=trained, lora=lora) if lora else 300

    def build(self, context: ObjectiveContext) -> MakeObjective:
        return lambda attack, settings: training.fare(attack)


@section
class OwnObjective(Factory, Objective):
    """`FACTORY(attack)` returns the objective."""

    prefers_random_start = True

    labels: bool = True
    """With false, the data needs no labels, the classifier is frozen, and nothing is validated."""

    @property
    def reads_labels(self) -> bool:
        return self.labels

    def build(self, context: ObjectiveContext) -> MakeObjective:
        # The factory may load a teacher, so it runs once, and not within each step.
        make = built_once(lambda attack: call_factory(self.name, attack, options=self.options))
        return lambda attack, settings: make(attack)


OBJECTIVES = (Adversarial, Gaussian, Trades, Mart, FgsmPgi, Nuat, Free, Fare, Ibp, OwnObjective)


def objective_that(test: Callable[[type[Objective]], bool]) -> Condition:
    """The chosen objective is one whose class passes the test."""
    return chooses("objective.name", OBJECTIVES, test)


def _reads_labels(name: str, own_reads_labels: bool) -> bool:
    if is_factory(name):
        return own_reads_labels
    return any(part.match(name) and part.needs_labels for part in OBJECTIVES)


LABELLED = Condition(
    ("objective.name", "objective.labels"), _reads_labels, "the objective reads labels"
)
