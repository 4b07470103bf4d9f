"""What the training loop is given: an `Experiment`, with its `Validation` and `Output`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..attacks import Attack, ThreatModel
from ..data import Loader, Source
from ..errors import InputError, check_range, choose, unknown
from ..models import ModelSpec
from ..optim import Rate, Schedule
from ..training import Batch, Execution, Method, State
from ..tree.types import Weights
from ._trackers import TRACKERS

Row = dict[str, Any]
"""One epoch's line of `metrics.jsonl`."""

Logits = Callable[[Tensor], Tensor]

ROBUST_CRITERIA = ("robust_accuracy", "accuracy+robust_accuracy")
"""The built-in figures to select by that need an attack."""

_OBJECT = "<Python object: "


@dataclass(frozen=True)
class Validation:
    """How the live and the averaged weights are measured on held-out data.

    Attributes:
        attack: That of each epoch. An example is robust if it is classified correctly both before
            and after. With None, only clean figures are taken.
        targets: The attack aims at so many of the likeliest wrong classes in turn, while an
            example stands. With 0 it maximises the cross-entropy.
        threats: Under these the run ends by attacking its candidates with the fast suite. By
            default the threat model of `attack`, if that is one of the library's.
        closing_images: The held-out images for that. By default as many as add about a tenth to
            the run. 0 turns it off.
        batch_size: The most examples at a time, over all processes. They are taken in as many
            parts as training accumulates, and in smaller ones if memory is short.
        every: Validate after every so many epochs, and after the last. 0 turns it off.
        initial: Validate before training too, so that the initial weights can be the best.
        select: What picks the best weights: "robust_accuracy", "accuracy", their sum
            "accuracy+robust_accuracy", "top5_accuracy", "loss" (the lowest wins),
            "proved_accuracy", or a name from `metrics` or `validate`. By default the proved
            accuracy, with no `prove` the robust, and with no attack either the clean.
        flip: Average the logits over each image and its mirror, in the attack too.
        metrics: `metrics(model, batch) -> {name: a value for each example}`. The means are
            logged, and replace built-in figures of the same name.
        trace: The attack's threat model. Giving it logs the attack's loss and accuracy at each
            iteration on the first batch, as `val_trace`.
        validate: `validate(model, batches) -> {name: a number}` takes the place of the built-in
            measurement. It is called for the live and the averaged weights, with a function from
            images to logits and all held-out batches, and once before training with one batch.
            Every process calls it, and the figures of the first are logged as `val_NAME`.
        prove: `prove(weights, x, y)` says which examples are proved, for the parameters and
            buffers by name. Their share is logged as `val_proved_accuracy`.
        sigma: In place of `attack` and `prove`, measure the classifier that is smoothed with such
            noise, under the one threat model in `threats`. An epoch's `val_proved_accuracy` is then
            an estimate from 16 votes, and the run closes with proofs.
    """

    source: Source
    attack: Attack | None = None
    _: KW_ONLY
    batch_size: int = 256
    every: int = 1
    initial: bool = False
    select: str | None = None
    flip: bool = False
    metrics: Callable[[Logits, Batch], Mapping[str, Tensor]] | None = None
    trace: ThreatModel | None = None
    targets: int = 0
    threats: Sequence[ThreatModel] = ()
    closing_images: int | None = None
    validate: Callable[[Logits, Iterable[Batch]], Mapping[str, float | Tensor]] | None = None
    prove: Callable[[Weights, Tensor, Tensor], Tensor] | None = None
    sigma: float | None = None

    def __post_init__(self) -> None:
        check_range("The validation's batch_size", self.batch_size, at_least=1)
        check_range("The validation's interval", self.every, at_least=0)
        check_range("The validation's targets", self.targets, at_least=0)
        check_range("The validation's closing_images", self.closing_images, at_least=0)
        check_range("The validation's sigma", self.sigma, above=0)
        if self.sigma and (self.attack or self.prove or self.validate or len(self.threats) != 1):
            raise InputError("A validation by smoothing takes one threat model, and no attack.")
        if self.closing_images and not self.closing_threats:
            raise InputError("closing_images needs `threats`, or an attack of the library's.")
        if self.trace is not None and self.attack is None:
            raise InputError("A trace follows the validation's attack, but there is none.")
        if self.validate is not None:
            if any((self.attack, self.metrics, self.prove, self.targets)):
                raise InputError(
                    "`validate` replaces the built-in measurement, so `attack`, `metrics`, `prove` "
                    "and `targets` would have no effect. For a closing attack, give `threats`."
                )
        elif self.metrics is None:
            known = ["accuracy", "top5_accuracy", "loss"]
            if self.attack is not None:
                known += ROBUST_CRITERIA
            if self.proves:
                known.append("proved_accuracy")
            if self.criterion not in known:
                raise unknown("figure to select by", self.criterion, known)

    @property
    def proves(self) -> bool:
        """Whether each epoch gets a proved accuracy."""
        return self.prove is not None or self.sigma is not None

    @property
    def criterion(self) -> str:
        """The name of the figure that picks the best weights."""
        if self.proves:
            return self.select or "proved_accuracy"
        return self.select or ("robust_accuracy" if self.attack else "accuracy")

    @property
    def closing_threats(self) -> Sequence[ThreatModel]:
        """`threats`, or else that of the attack, if it is known."""
        if self.threats:
            return self.threats
        inner = getattr(self.attack, "attack", self.attack)  # Restarts wrap another attack.
        threat = getattr(inner, "threat", None)
        return [threat] if isinstance(threat, ThreatModel) else []


@dataclass(frozen=True, kw_only=True)
class Output:
    """What a run keeps, besides its state, its metrics and its last and best checkpoints."""

    keep_best: int = 1
    """Keep the best so many epochs' checkpoints. With more than 1 they are in `checkpoints/`."""
    snapshot_every: int = 0
    """Also keep a checkpoint every so many epochs, in `checkpoints/`. 0 keeps none."""
    save_minutes: float = 10.0
    """Save the state this often within an epoch."""
    log_every: int = 0
    """Also log the training figures every so many steps, in `steps.jsonl`. 0 logs none."""
    trackers: tuple[str, ...] = ()
    """Any of csv, tensorboard and wandb."""
    project: str = "fnrobust"
    """The project in Weights & Biases."""
    notes: str = ""
    """Free text, kept in the checkpoints and sent to Weights & Biases."""

    def __post_init__(self) -> None:
        check_range("keep_best", self.keep_best, at_least=1)
        check_range("snapshot_every", self.snapshot_every, at_least=0)
        check_range("save_minutes", self.save_minutes, at_least=0)
        check_range("log_every", self.log_every, at_least=0)
        for name in self.trackers:
            choose("tracker", name, TRACKERS)


class Record(NamedTuple):
    """The configuration that an experiment was built from.

    Attributes:
        options: Every option that acts, by its dotted name.
        free: Those that may differ from the run that is resumed.
        factories: The name and the keywords of each part that is the user's own code.
        amend: From an experiment that was derived from this one, to the fields that must change
            so that its files still tell the truth.
        follow: From the experiment and the folder that it resumes, to the experiment with the
            meaning that its unset options had when that run began.
    """

    options: Mapping[str, Any]
    free: Collection[str]
    factories: Mapping[str, tuple[str, Mapping[str, Any]]]
    amend: Callable[["Experiment"], Mapping[str, Any]]
    follow: Callable[["Experiment", str], "Experiment"] = lambda experiment, out: experiment


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """All that one run needs.

    Attributes:
        module: From [0, 1] images to logits. It is not changed.
        method: As for `make_trainer`: a method, or a function that builds one from `settings`.
        loader: The loop applies the loader's `batch_augment` itself, before the method's own
            `augment`. A method that takes pairs of batches makes two passes in an epoch.
        settings: Numbers, or functions of the step, which counts from 0. A function with an
            argument `scores` also gets each finished epoch's validation score.
        automatic: Those of "compile" and "cuda_graph" in `execution` that nobody asked for. If one
            fails, or disagrees with the eager step, it is dropped. Any other is then an error.
        seed: Keys the attack's starts, dropout and weight noise.
        deterministic: Use only deterministic CUDA kernels, which are slower. A CPU always does.
        before_epoch: `before_epoch(state, epoch)`, with epochs counted from 0, may return another
            state.
        after_epoch: `after_epoch(state, row)` may return more figures for the epoch's row. Both
            hooks run on every process. Later steps overwrite the state's tensors, so copy those
            that you keep.
        spec: How `module` was built, so that its checkpoints can rebuild it.
        info: Recorded in the checkpoints. `fnrobust evaluate` reads `threat` and `data`.
        files: Text files to put in the run's folder, by name.
        introduction: Lines to print and log at the start.
        record: Set by `config.build`. When `dataclasses.replace` changes a part, it corrects or
            removes what `files`, `info`, `introduction` and `spec` say of that part.
    """

    module: nn.Module
    method: Method | Callable[..., Method]
    loader: Loader
    epochs: int
    settings: Mapping[str, float | Schedule | Rate] = field(default_factory=dict)
    validation: Validation | None = None
    execution: Execution = field(default_factory=Execution)
    automatic: Collection[str] = ()
    output: Output = field(default_factory=Output)
    seed: int = 0
    deterministic: bool = False
    before_epoch: Callable[[State, int], State | None] | None = None
    after_epoch: Callable[[State, Row], Mapping[str, float] | None] | None = None
    spec: ModelSpec | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    introduction: Sequence[str] = ()
    record: Record | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, at_least=1)
        for name in set(self.automatic) - {"compile", "cuda_graph"}:
            raise unknown("speed-up", name, ["compile", "cuda_graph"])
        if self.record is not None:
            for name, value in self.record.amend(self).items():
                object.__setattr__(self, name, value)
        if self.settings and isinstance(self.method, Method):
            raise InputError(
                "Settings cannot act on a method that is already built. Pass a function, such as "
                f"`lambda {', '.join(self.settings)}: Method(...)`."
            )


def as_resumed(experiment: Experiment, out: str, resume: bool | str) -> Experiment:
    """The experiment, whose unset options mean what they did when the run in `out` began."""
    if resume and experiment.record is not None:
        return experiment.record.follow(experiment, out)
    return experiment


def described(thing: object) -> str:
    """What a configuration holds in place of a model or data that is a Python object."""
    return f"{_OBJECT}{type(thing).__name__}>"


def is_object(name: object) -> bool:
    """Whether a name in a configuration comes from `described`."""
    return isinstance(name, str) and name.startswith(_OBJECT)
