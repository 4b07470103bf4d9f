"""The typed results of one evaluation. They are its JSON report, and every other form shows them.

Whoever fills them gives counts. Accuracies and their 95% intervals follow from those.
"""

import json
import platform
from importlib import metadata
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveInt,
    computed_field,
    model_validator,
)

from .. import __version__
from .confusions import Confusion
from .judgements import Check, Gate
from .proofs import ProofMethod, Verdict
from .record import Record
from .statistics import wilson_interval

FORMAT_VERSION = 1

UNTARGETED = "untargeted"
"""The usual goal, under which any wrong class counts as broken."""

IN_MEMORY = "the tensors"
"""The name of inputs that reached the model as they were given."""

CORRUPTED = "corrupted"
"""The split of an evaluation that had only corrupted images, and pools them."""

ADDED = "; added as "
"""In the budget of a stage that the suite did not have, this comes before the reason."""

THEN = ", then "
"""In a title, this comes before the names of such stages."""


def _as_json_value(value: Any) -> JsonValue:
    """Tensors and arrays become lists. NaN and infinity, which JSON lacks, become None."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda name: None)


FiniteOrNone = Annotated[float | None, BeforeValidator(_as_json_value)]
Figures = Annotated[dict[str, JsonValue], BeforeValidator(_as_json_value)]


def _check_count(correct: int | None, n: int) -> None:
    if correct is not None and correct not in range(n + 1):
        raise ValueError(f"{correct} of {n} examples cannot be correct")


def _installed_versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("torch", "timm", "pillow")}
    return {"fnrobust": __version__, "python": platform.python_version(), **packages}


class Model(Record):
    """A model, where its weights came from, and the normalisation in front of it."""

    name: str
    weights: str
    normalization: str


class Data(Record):
    """The images. `list_hash` is the SHA-256 of the names in `--files`."""

    name: str
    split: str
    list_hash: str | None = Field(default=None, validation_alias="list", serialization_alias="list")


class Preprocessing(Record):
    """How the images were prepared, in words. The fields of a `data.Preprocess` may follow."""

    model_config = ConfigDict(extra="allow")

    description: str


class Hashes(Record):
    """SHA-256 of the module's state, which a function lacks, and of the images with labels."""

    weights: str | None
    data: str


class Examples(Record):
    """Lists with an entry for each example.

    Attributes:
        predictions: The class given to the adversarial image, or else to the clean one. It is −1
            where the logits were not numbers.
        correct: Whether the model is right on the clean image.
        robust: Whether it is, and no attack reached its goal.
        images: A 32-bit hash of the pixels, by which a comparison pairs examples.
        adversarial: Whether an attack found an image for the example.
        targets: The class at which it was aimed.
        rows: Its number before the images of the target's class were left out.
        verdicts: What `certify` found.
        proved_by: For a proved example, one of `PROVERS`.
    """

    labels: list[JsonValue]
    clean_predictions: list[JsonValue]
    predictions: list[JsonValue]
    correct: list[bool]
    robust: list[bool] | None = None
    images: list[int] | None = None
    adversarial: list[bool] | None = None
    targets: list[int] | None = None
    rows: list[int] | None = None
    verdicts: list[Verdict] | None = None
    proved_by: list[str | None] | None = None

    @property
    def proved(self) -> list[bool]:
        return [verdict == "proved" for verdict in self.verdicts or ()]


class Threat(Record):
    """A threat model.

    Attributes:
        eps: The radius, or None if it differs between examples or pixels.
        eps_as_given: The radius as the user wrote it, such as "8/255".
        factory: The FILE.py:FACTORY that made it.
    """

    norm: str
    eps: float | None
    eps_as_given: str
    factory: str | None = None

    @property
    def identity(self) -> tuple[str, str | None, float | str]:
        """This is equal for equal threat models, however their radii were written."""
        return self.norm, self.factory, self.eps_as_given if self.eps is None else self.eps


class Audit(Record):
    """Extremes over the images as they finally stand. A union has no `largest_norm`."""

    largest_norm: float | None
    nan_count: int
    min_pixel: float
    max_pixel: float


class RobustCount(Record):
    """How many of `n` examples are correct and withstood an attack."""

    n: PositiveInt
    robust_correct: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def robust_accuracy(self) -> float:
        return self.robust_correct / self.n

    @computed_field  # type: ignore[prop-decorator]
    @property
    def robust_interval(self) -> list[float]:
        return list(wilson_interval(self.robust_correct, self.n))

    @model_validator(mode="after")
    def _check_robust_count(self) -> Self:
        _check_count(self.robust_correct, self.n)
        return self


class Stage(RobustCount):
    """The count after one attack of a suite. Its `budget` is in words, such as "100 steps"."""

    name: str
    budget: str
    seconds: float
    forward_passes: int
    backward_passes: int


class CurvePoint(RobustCount):
    """The count at one radius."""

    eps: float


class Spending(Record):
    """The count after so many forward passes."""

    passes: int
    robust_correct: int


class ClassCounts(Record):
    """The counts among the images of one class."""

    name: str
    n: PositiveInt
    clean_correct: int
    robust_correct: int | None = None
    proved: int | None = None


class Attacked(RobustCount):
    """What a suite found.

    Attributes:
        suite: Its name. "custom" stands for a list of attacks, and "clean" for no attack.
        title: What to call the figure, such as "AutoAttack (standard)".
        autoattack: Whether this is a published version of AutoAttack, with nothing changed.
    """

    suite: str
    title: str
    autoattack: bool
    threat: Threat
    stages: list[Stage]
    spending: list[Spending]
    audit: Audit

    @property
    def threat_name(self) -> str:
        """Such as "linf 8/255"."""
        return f"{self.threat.norm} {self.threat.eps_as_given}"


class UnionMember(Attacked):
    """What the suite found under one threat model of a union."""

    predictions: list[JsonValue]


class Severity(Record):
    """The count under one corruption at one severity."""

    severity: int
    n: PositiveInt
    correct: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy(self) -> float:
        return self.correct / self.n


class Corruption(Record):
    """One corruption, with its mean `accuracy`. The published mean leaves out an `extra` one."""

    name: str
    extra: bool
    severities: list[Severity]
    accuracy: float


class Corruptions(Record):
    """The accuracies on a folder of corrupted images."""

    name: str
    preprocessing: str
    mean_accuracy: float
    extra_mean_accuracy: float | None
    rows: list[Corruption]


class Results(Attacked):
    """All that an evaluation found. docs/formats.md describes each field.

    Attributes:
        robust_correct: None where proofs were sought with no attack, which gives no upper bound.
        proved, broken, undecided: From `certify`, the correct images by their verdicts.
        goal: What counted as broken, in a few words. Reports with equal goals can be compared.
        bits: 8 if only 8-bit images counted.
        target_reached: The images that end as their target, whatever the model first called them.
        adversarial_images: How many the attacks found.
        survive_rounding: How many of those still reach the goal once they are rounded to 8 bits.
        top5_accuracy: None, like an empty `per_class`, if the labels are not classes.
        clean_loss: The mean cross-entropy on the clean images.
        adversarial_loss: That on the adversarial images, or the clean ones where there are none.
        warning_codes: A stable word for each of the `warnings`.
        minimum_radii: None stands for an image that nothing fooled.
        queries: The most that could be sent for each image.
        queries_sent: All the images that this call sent to a model that was only queried.
        threats: The members of a union. The other fields are then those of the union.
        measurements: The figures of any further measurement, under its name.
    """

    format_version: int = FORMAT_VERSION
    clean_correct: int
    robust_correct: int | None  # type: ignore[assignment]
    proved: int | None = None
    broken: int | None = None
    undecided: int | None = None
    proof: ProofMethod | None = None
    top5_accuracy: float | None
    clean_loss: FiniteOrNone = None
    adversarial_loss: FiniteOrNone = None
    goal: str = UNTARGETED
    bits: int | None = None
    target_reached: int | None = None
    adversarial_images: int | None = None
    survive_rounding: int | None = None
    warnings: list[str]
    warning_codes: list[str]
    per_class: list[ClassCounts]
    confusions: list[Confusion] | None = None

    curve: list[CurvePoint] = Field(default_factory=list)
    minimum_radii: list[FiniteOrNone] | None = None
    median_radius: FiniteOrNone = None
    threats: list[UnionMember] | None = None
    corruptions: Corruptions | None = None
    measurements: dict[str, Figures] = Field(default_factory=dict)
    checklist: list[Check] | None = None
    gate: Gate | None = None

    model: Model
    transfer_from: Model | None = None
    surrogate: Model | None = None
    queries: int | None = None
    queries_sent: int | None = None
    data: Data
    preprocessing: Preprocessing
    budget: float = 1.0
    seed: int
    precision: str
    flip: bool
    individual: bool
    seconds: float
    hashes: Hashes
    versions: dict[str, str] = Field(default_factory=_installed_versions)
    examples: Examples

    @computed_field  # type: ignore[prop-decorator]
    @property
    def clean_accuracy(self) -> float:
        return self.clean_correct / self.n

    @computed_field  # type: ignore[prop-decorator]
    @property
    def clean_interval(self) -> list[float]:
        return list(wilson_interval(self.clean_correct, self.n))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def robust_accuracy(self) -> float | None:  # type: ignore[override]
        return self._share(self.robust_correct)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def robust_interval(self) -> list[float] | None:  # type: ignore[override]
        return self._interval(self.robust_correct)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def proved_accuracy(self) -> float | None:
        return self._share(self.proved)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def proved_interval(self) -> list[float] | None:
        return self._interval(self.proved)

    def _share(self, count: int | None) -> float | None:
        return None if count is None else count / self.n

    def _interval(self, count: int | None) -> list[float] | None:
        return None if count is None else list(wilson_interval(count, self.n))

    @property
    def is_attacked(self) -> bool:
        return self.suite != "clean"

    @property
    def has_clean_images(self) -> bool:
        return self.data.split != CORRUPTED

    @property
    def by_threat(self) -> list[Attacked]:
        """The figures under each threat model alone."""
        if not self.is_attacked:
            return []
        return [self] if self.threats is None else list(self.threats)

    @property
    def threat_name(self) -> str:
        if self.threats is None:
            return super().threat_name
        return "the union of " + ", ".join(member.threat_name for member in self.threats)

    def _is_left_out(self, name: str) -> bool:
        if name == "median_radius":  # It is null if a search ran and found none.
            return self.minimum_radii is None
        if name in ("proved_accuracy", "proved_interval"):
            return self.proved is None
        return super()._is_left_out(name)

    @model_validator(mode="after")
    def _check_examples(self) -> Self:
        if self.minimum_radii is not None and len(self.minimum_radii) != self.n:
            raise ValueError("its minimum radii are not as many as its examples")
        if any(len(entries) != self.n for entries in self.examples.values()):
            raise ValueError("its examples are not as many as it says")
        if len(self.warning_codes) != len(self.warnings):
            raise ValueError("its warnings are not as many as their codes")
        _check_count(self.clean_correct, self.n)
        return self

    @model_validator(mode="after")
    def _check_verdicts(self) -> Self:
        if self.proof is None:
            if self.robust_correct is None or self.examples.robust is None:
                raise ValueError("it has neither robust counts nor proofs")
            return self
        verdicts = self.examples.verdicts or []
        counts = [verdicts.count(verdict) for verdict in ("proved", "broken", "undecided")]
        if (
            counts != [self.proved, self.broken, self.undecided]
            or sum(counts) != self.clean_correct
        ):
            raise ValueError("its counts are not those of its verdicts")
        return self
