"""A model before it is opened, and after."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..data import Preprocess
from ..models import ModelDefaults, ModelSpec, Normalized
from ..models.origins import Origin, PythonModel
from ..models.queried import Meter
from ..models.weights.wrappers import statistics_in
from ..runs import Checkpoint, Run
from ..tree.types import Weights
from ._recognize import Recognized


class WeightsFile(NamedTuple):
    """A file of weights that is no checkpoint of fnrobust."""

    location: str
    tensors: Weights

    @property
    def has_normalization(self) -> bool:
        return statistics_in(self.tensors) is not None


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Where a model's network and weights come from, and what the caller says of it.

    With neither `checkpoint` nor `weights`, the weights are those of the origin.

    Attributes:
        origin: What builds the network. None leaves that to the checkpoint.
        subject: The run, checkpoint or name, as the caller typed it.
        run: The run, if it was given as an object.
        run_folder: The folder or URL of the run, if a run was given and not just its checkpoint.
        recognized: What the tensors of `weights` show of their architecture, if that was asked.
        options: For the network's constructor, with those that `recognized` implies.
        ema, classes, size, normalization: As the caller gave them. None leaves each open.
    """

    origin: Origin | None
    checkpoint: Checkpoint | None = None
    weights: WeightsFile | None = None
    subject: str | None = None
    run: Run | None = None
    run_folder: str | None = None
    recognized: Recognized | None = None
    options: dict[str, Any] = field(default_factory=dict)
    ema: bool | None = None
    classes: tuple[str, ...] | None = None
    size: tuple[int, int] | None = None
    normalization: str | None = None
    trust_code: bool = False

    @cached_property
    def defaults(self) -> ModelDefaults | None:
        """The origin's own preprocessing, if it has any. An unknown name is an error."""
        return self.origin.defaults() if self.origin else None

    @property
    def python_model(self) -> Callable[..., Any] | None:
        """The caller's own module or function, if that is the origin."""
        return self.origin.model if isinstance(self.origin, PythonModel) else None

    def recorded(self, name: str) -> dict[str, Any]:
        """A table of the checkpoint's `info`, such as "data". It is empty if there is none."""
        table = self.checkpoint.info.get(name) if self.checkpoint else None
        return dict(table) if isinstance(table, Mapping) else {}


@dataclass(frozen=True, kw_only=True)
class OpenedModel:
    """A model that is ready to be called on images in [0, 1].

    Attributes:
        module: A module, or the caller's function.
        preprocess: None for a model that takes images as they come.
        classes: The names of its outputs, if they are known.
        weights: Where the weights came from, in words.
        spec: How it was built, unless it was given as an object or rebuilt from a checkpoint.
        info: What its checkpoint recorded.
        history: The rows of its run's metrics.jsonl.
        is_callers_own: Whether `module` is or holds the caller's object, which must not change.
        labels_alone: Whether it was found to give one-hot rows.
        meter: Counts the images that it is sent through `metered`.
    """

    module: Callable[..., Any]
    preprocess: Preprocess | None
    classes: tuple[str, ...] | None
    origin: Origin
    weights: str
    spec: ModelSpec | None = None
    info: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    is_callers_own: bool = False
    labels_alone: bool = False
    meter: Meter = field(default_factory=Meter)

    @property
    def metered(self) -> Callable[..., Any]:
        return self.meter.around(self.module)

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def code_digest(self) -> str | None:
        """The SHA-256 of a factory's file, unless a checkpoint's model was rebuilt with it."""
        return self.spec.sha256 if self.spec else None

    @property
    def normalization(self) -> str:
        """What the module begins with, in words or as MEAN/STD."""
        if isinstance(self.module, Normalized):
            mean, std = (",".join(f"{v:.6g}" for v in each) for each in self.module.statistics)
            return f"{mean}/{std}"
        return "none, or the model's own" if self.origin.is_users_own else "none"
