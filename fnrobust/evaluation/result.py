"""What an evaluation found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..goals import Goal
from ..report.caveats import Caveat
from ..report.judgements import Check
from ..report.proofs import ProofMethod
from ..threats import ThreatModel
from .inputs.threats import largest_radius


class StageResult(NamedTuple):
    """One attack's part in an evaluation.

    Attributes:
        name: Such as "apgd-t".
        budget: In words, such as "100 steps, 9 targets".
        robust_correct: Examples still correct after it and those before it, or in individual
            mode after it alone.
        forward_passes: Images that its search sent through the model.
        backward_passes: Input gradients that its search took.
    """

    name: str
    budget: str
    robust_correct: int
    seconds: float
    forward_passes: int
    backward_passes: int


class Audit(NamedTuple):
    """Extremes over the images as they finally stand, attacked or not.

    Attributes:
        nan_count: Attacked images for which the logits were NaN or infinite.
    """

    largest_norm: float
    nan_count: int
    min_pixel: float
    max_pixel: float


class Progress(NamedTuple):
    """Where an evaluation stands.

    Attributes:
        stage: The attack's name, or that of other work, such as "clean".
        done: The finished share of that stage, from 0 to 1.
        robust_correct: Examples that have not fallen so far, of `n`.
    """

    eps: float
    stage: str
    done: float
    robust_correct: int
    n: int

    @property
    def is_attack(self) -> bool:
        """Whether `robust_correct` says anything. For other work it is `n`, and `eps` is 0."""
        return self.eps > 0 or self.robust_correct < self.n


class Proofs(NamedTuple):
    """What was proved.

    Attributes:
        proved_by: For each proved example, by its number, what proved it: "intervals", "crown",
            "slopes", "branching" or "smoothing".
    """

    method: ProofMethod
    proved_by: Mapping[int, str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What a suite of attacks found. Tensors are on the CPU, with a row for each example.

    Attributes:
        suite: The suite's name, or "custom", or "proof" for the attacks and branching of a `Proof`.
        title: What to call the figure, such as "AutoAttack (standard)".
        autoattack: Whether this is a published version of AutoAttack, with nothing changed.
        goal: What counted as broken.
        classes: How many logits the model gives.
        clean_top5: The likeliest classes of each clean image, best first (N×min(5, classes)).
        correct: Whether the model is right on each clean image.
        attacked: Whether each clean image is unbroken. Those are the correct ones, and under a
            targeted goal also those that are wrong in another way.
        clean_losses: The cross-entropy of each clean image. It is NaN if the goal has none, or if
            the model is randomised.
        losses: That of the adversarial image, or else of the clean one.
        predictions: The class given to the adversarial image, or else to the clean one. It is
            −1 where the logits were NaN or infinite.
        broken_by: The place in `stages` of the first attack that broke an example, or −1.
        stages: The attacks in order. At a radius past the first of a curve, the first entry is
            "smaller radii", for what was found there.
        adversarial: Float32 images (C×H×W) by example number, for those that an attack broke.
            Past 256 MB they are read from a temporary file. Only rank 0 holds them.
        warnings: Texts, each with a stable `code`.
        precision: That of the search. Each adversarial image is confirmed in float32. That an
            example stands means only that the search found nothing.
        weights_hash: SHA-256 of a module's state; None for a plain function.
        data_hash: SHA-256 of the images and labels.
        curve: From a `Curve`, the result at every radius in rising order, this one included.
        members: From a `Union`, the result under each threat model, by its name.
        budget: The factor that scaled the strong suite and the search for minimum radii.
        minimum_radii: From `MinimumRadii`, the size of the smallest perturbation that was
            confirmed to fool the model, in float64. It is 0 for an image that needs none,
            and ∞ if none was found.
        nearest: From `MinimumRadii`, the images that have those sizes, held like `adversarial`.
        checks: From a `Checklist`, each check with its figures.
        proofs: From a `Proof`, what it proved.
        bits: 8 if only 8-bit images counted.
        survives_rounding: For each image of `adversarial`, or after a search for minimum radii
            alone of `nearest`, whether it still reaches the goal once it is rounded to 8 bits.
            That is None with `bits`, for a randomised model, and for inputs that are no pictures.
    """

    suite: str
    title: str
    autoattack: bool
    threat: ThreatModel
    goal: Goal
    classes: int
    labels: Tensor = field(repr=False)
    clean_top5: Tensor = field(repr=False)
    correct: Tensor = field(repr=False)
    attacked: Tensor = field(repr=False)
    clean_losses: Tensor = field(repr=False)
    losses: Tensor = field(repr=False)
    predictions: Tensor = field(repr=False)
    broken_by: Tensor = field(repr=False)
    stages: tuple[StageResult, ...]
    adversarial: Mapping[int, Tensor] = field(repr=False)
    warnings: tuple[Caveat, ...]
    audit: Audit
    seed: int
    precision: str
    flip: bool
    individual: bool
    weights_hash: str | None
    data_hash: str
    curve: tuple["Result", ...] = field(default=(), repr=False)
    members: Mapping[str, "Result"] = field(default_factory=dict, repr=False)
    budget: float = 1.0
    minimum_radii: Tensor | None = field(default=None, repr=False)
    nearest: Mapping[int, Tensor] = field(default_factory=dict, repr=False)
    checks: tuple[Check, ...] = field(default=(), repr=False)
    proofs: Proofs | None = field(default=None, repr=False)
    bits: int | None = None
    survives_rounding: Mapping[int, bool | None] = field(default_factory=dict, repr=False)

    @property
    def n(self) -> int:
        return len(self.labels)

    @property
    def radius(self) -> float:
        """The threat model's radius, or the largest if examples or pixels have their own."""
        return largest_radius(self.threat)

    @property
    def clean_predictions(self) -> Tensor:
        return self.clean_top5[:, 0]

    @property
    def robust(self) -> Tensor:
        """Whether each example is correct and withstood every attack."""
        return self.correct & (self.broken_by < 0)

    @property
    def broken(self) -> Tensor:
        """Whether the goal was reached on each example, by an attack or without one."""
        return ~self.attacked | (self.broken_by >= 0)

    @property
    def clean_correct(self) -> int:
        return int(self.correct.sum())

    @property
    def robust_correct(self) -> int:
        return int(self.robust.sum())

    @property
    def clean_accuracy(self) -> float:
        return self.clean_correct / self.n

    @property
    def robust_accuracy(self) -> float:
        return self.robust_correct / self.n

    @property
    def clean_loss(self) -> float:
        """The mean of `clean_losses`."""
        return float(self.clean_losses.mean())

    @property
    def adversarial_loss(self) -> float:
        """The mean of `losses`. An attack stops at its first success, so this is no maximum."""
        return float(self.losses.mean())

    @property
    def has_class_labels(self) -> bool:
        """Whether the labels are class numbers. A goal may take others."""
        labels = self.labels
        if labels.ndim != 1 or labels.is_floating_point():
            return False
        return int(labels.min()) >= 0 and int(labels.max()) < self.classes

    def top_k_accuracy(self, k: int) -> float | None:
        """On the clean images, for k up to 5. It is None if the labels are not class numbers."""
        if not self.has_class_labels:
            return None
        return int(in_top_k(self.clean_top5, self.labels, k).sum()) / self.n

    @property
    def median_radius(self) -> float | None:
        """Of `minimum_radii`, over all examples. The accuracy falls to a half at this radius."""
        if self.minimum_radii is None:
            return None
        ordered = self.minimum_radii.sort().values
        return float(ordered[(self.n - 1) // 2] + ordered[self.n // 2]) / 2

    @property
    def spending(self) -> tuple[tuple[int, int], ...]:
        """The forward passes so far and the examples that stand, at first and after each stage."""
        passes = 0
        points = [(0, self.clean_correct)]
        for place, stage in enumerate(self.stages):
            passes += stage.forward_passes
            fallen = int((self.correct & (self.broken_by >= 0) & (self.broken_by <= place)).sum())
            points.append((passes, self.clean_correct - fallen))
        return tuple(points)

    @property
    def seconds(self) -> float:
        """The time that the attacks took, summed over resumptions."""
        return sum(stage.seconds for stage in self.stages)


def in_top_k(ranked: Tensor, labels: Tensor, k: int) -> Tensor:
    """Whether each label is among the first k of its row of ranked classes."""
    return (ranked[:, :k] == labels[:, None]).any(1)
