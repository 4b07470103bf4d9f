"""What a caller asks an evaluation to measure, and on which images, as typed values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...data.options import Read, checked_read
from ...errors import InputError, check_range
from ...evaluation import Measurement, Stage
from ...evaluation.measurements.proof import LONGEST_TIMEOUT
from ...goals import MISCLASSIFICATION, Goal, MultiLabel, Regression
from ...opening import Location, Subject
from ...plugins import call_factory, is_factory
from ...threats import ThreatModel, parse_number

Norm = str | ThreatModel | Callable[[Any], ThreatModel]
Radius = str | float | Tensor
Suite = str | Stage | Callable[..., Any] | Sequence[Any]
OwnMeasurements = str | Measurement[Any] | Sequence[str | Measurement[Any]]

_EXCLUDES = {
    "threats": ("norm", "eps", "radii", "minimum"),
    "transfer-from": ("minimum", "budget", "precision", "surrogate", "queries"),
    "queries": ("budget", "precision", "checklist"),
}


@dataclass(frozen=True)
class DataChoice:
    """The keywords of `fnrobust.evaluate` that choose the images. None leaves one to the run."""

    data: Any
    limit: int | None = None
    files: Location | None = None
    read: Read = None
    split: str | None = None
    preprocess: bool = True
    crop_fraction: float | None = None

    def __post_init__(self) -> None:
        check_range("--limit", self.limit, at_least=1)

    @property
    def read_entries(self) -> dict[str, Any]:
        """`read`, with `split` as one of its entries."""
        entries = checked_read(self.read)
        if self.split is None:
            return entries
        if "test_split" in entries:
            raise InputError("Give either --split or --read test_split.")
        return {**entries, "test_split": self.split}


@dataclass(frozen=True, kw_only=True)
class ProofChoice:
    """The keywords of `fnrobust.certify` that say how to prove. None leaves one open."""

    method: str | None = None
    timeout: float | None = None
    suite: Suite | None = None
    sigma: float | None = None
    votes: int | None = None

    def __post_init__(self) -> None:
        check_range("--timeout", self.timeout, above=0, at_most=LONGEST_TIMEOUT)
        check_range("--sigma", self.sigma, above=0)
        check_range("--votes", self.votes, at_least=1)

    @property
    def flags(self) -> list[str]:
        """Those that were given, beside the method."""
        return [
            name for name, value in vars(self).items() if name != "method" and value is not None
        ]


@dataclass(frozen=True, kw_only=True)
class MeasurementChoice:
    """The keywords of `fnrobust.evaluate` that say what to measure. None leaves one to the run."""

    suite: Suite = "standard"
    norm: Norm | None = None
    eps: Radius | None = None
    threats: str | Sequence[Any] | None = None
    goal: str | Goal | None = None
    target: str | int | None = None
    seed: int = 0
    bits: int | None = None
    radii: str | Sequence[str | float] | None = None
    minimum: bool = False
    budget: float = 1.0
    individual: bool = False
    checklist: bool = False
    transfer_from: Subject | None = None
    surrogate: Subject | None = None
    queries: int | None = None
    corruptions: Location | None = None
    measure: OwnMeasurements | None = None
    proof: ProofChoice | None = None

    def check(self, attack_flags: Sequence[str] = ()) -> None:
        """Refuse options that would have no effect, or that exclude each other.

        Args:
            attack_flags: The other flags that were given, and that only an attack reads.
        """
        check_range("--queries", self.queries, at_least=1, at_most=10**6)
        given = [*self.attack_flags, *attack_flags]
        if given and not self.attacks:
            raise InputError(
                f"--{given[0]} would have no effect, as the clean suite makes no attack."
            )
        if self.target is not None and self.goal is not None:
            raise InputError("--target is a goal, so it cannot be combined with --goal.")
        for flag, excluded in _EXCLUDES.items():
            for other in excluded:
                if flag in given and other in given:
                    raise InputError(f"--{flag} cannot be combined with --{other}.")

    def under(self, threats: Sequence[Any]) -> "MeasurementChoice":
        """The same with these threat models, if there are any."""
        return replace(self, threats=threats) if threats else self

    @property
    def attack_flags(self) -> list[str]:
        """The flags that were given, of those that only an attack reads."""
        is_given = {
            "norm": self.norm is not None,
            "eps": self.eps is not None,
            "threats": self.threats is not None,
            "target": self.target is not None,
            "bits": self.bits is not None,
            "radii": bool(self.more_radii),
            "minimum": self.minimum,
            "budget": self.budget != 1,
            "transfer-from": self.transfer_from is not None,
            "surrogate": self.surrogate is not None,
            "queries": self.queries is not None,
            "individual": self.individual,
            "checklist": self.checklist,
        }
        return [flag for flag in is_given if is_given[flag]]

    @property
    def attacks(self) -> bool:
        """Whether any attack is asked for."""
        names = [
            entry.strip().lower() if isinstance(entry, str) else None
            for entry in self.suite_entries
        ]
        return self.minimum or set(names) - {""} != {"clean"}

    @property
    def suite_entries(self) -> Sequence[Any]:
        if isinstance(self.suite, str):
            return self.suite.split(",")
        return self.suite if isinstance(self.suite, Sequence) else [self.suite]

    @property
    def suite_to_run(self) -> Suite:
        """With no radius given, a search for minimum radii takes the place of the default suite."""
        has_radius = self.eps is not None or isinstance(self.norm, ThreatModel) or self.more_radii
        if self.minimum and self.suite == "standard" and not has_radius:
            return "clean"
        return self.suite

    @property
    def more_radii(self) -> list[float]:
        """`radii` as numbers."""
        if self.radii is None:
            return []
        entries = self.radii.split(",") if isinstance(self.radii, str) else self.radii
        return [parse_radius(entry) for entry in entries if entry != ""]

    @property
    def measure_entries(self) -> Sequence[Any]:
        if self.measure is None:
            return []
        return self.measure if isinstance(self.measure, (list, tuple)) else [self.measure]

    @property
    def named_inputs(self) -> list[object]:
        """The keywords that may name a file or a folder."""
        single = [self.norm, self.goal, self.transfer_from, self.surrogate, self.corruptions]
        return [*single, *self.suite_entries, *self.measure_entries]

    def build_goal(self) -> Goal:
        if self.goal is None:
            return MISCLASSIFICATION
        if isinstance(self.goal, str) and not is_factory(self.goal):
            return _named_goal(self.goal)
        return _built("--goal", self.goal, Goal)

    def build_own_measurements(self) -> list[Measurement[Any]]:
        measurements = [_built("--measure", entry, Measurement) for entry in self.measure_entries]
        names = [measurement.name for measurement in measurements]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"Two measurements have the name {name!r}. Give each its own.")
        return measurements


def parse_radius(radius: Any) -> float:
    """A radius from a text such as "8/255", a number, or a tensor with one value."""
    return parse_number(radius if isinstance(radius, str) else float(radius))


def _named_goal(text: str) -> Goal:
    name, _, number = (part.strip().lower() for part in text.partition(":"))
    if name == "multi-label":
        return MultiLabel(parse_number(number)) if number else MultiLabel()
    if name == "regression" and number:
        return Regression(parse_number(number))
    raise InputError(
        "--goal takes a Goal, a FILE.py:FACTORY that returns one, multi-label, "
        f"multi-label:THRESHOLD or regression:TOLERANCE, but got {text!r}."
    )


def _built(flag: str, given: Any, kind: type) -> Any:
    """An object of the user's own, which was given as it is or as FILE.py:FACTORY."""
    built = call_factory(given) if is_factory(given) else given
    if not isinstance(built, kind):
        raise InputError(
            f"{flag} takes a {kind.__name__}, or a FILE.py:FACTORY that returns one, but got "
            f"{built!r}."
        )
    return built
