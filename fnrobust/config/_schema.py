"""Every option, with its type, default and meaning. docs/configuration.md is made from this."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from ..attacks import ATTACKS, LOSSES, THREAT_MODELS
from ..data import Augment
from ..optim import RateSchedule
from ..optim.table import OPTIMIZERS
from ..runs import Output
from ..training.objectives.table import OBJECTIVES
from ._data import Data

Auto = Literal["auto"]
Figure = Literal[
    "auto", "robust_accuracy", "accuracy", "accuracy+robust_accuracy", "top5_accuracy", "loss"
]

TRAINING_ATTACKS = {name: row for name, row in ATTACKS.items() if row.train is not None}
VALIDATION_ATTACKS = {name: row for name, row in TRAINING_ATTACKS.items() if row.bounded}
ANNEAL = "anneal"
"""The validation's own attack, which serves all the threat models of a run at once."""


class Named(NamedTuple):
    """Marks an option whose value is a name from one of the library's tables."""

    names: tuple[str, ...]
    or_factory: bool = True


@dataclass(frozen=True, kw_only=True)
class Train:
    """The run as a whole."""

    epochs: int = 8
    """The length of the run. m-RWP makes two passes over the data in each epoch."""
    batch_size: int = 64
    """Examples in a step, over all devices."""
    seed: int = 0
    """Decides the initial weights, the order of the data and every random draw."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """The network and its initial weights."""

    name: str = "small-cnn"
    """small-cnn, a timm name, torchvision/NAME, hf:OWNER/NAME, hf:FOLDER or FILE.py:FACTORY."""
    pretrained: bool = False
    """Download the named model's weights. An hf: model always starts from its own."""
    weights: str | None = None
    """A file or URL of weights to start from, with a fresh optimiser. What fits is loaded."""
    new_head: bool = False
    """Leave out the classifier in `weights`, even if it fits."""
    normalization: str = "auto"
    """auto (that of `weights`, or the model's own), data (measured), none, half, imagenet, cifar10,
    cifar100, cifar-li, cifar10-trojanzoo, or MEAN/STD."""
    freeze: tuple[str, ...] = ()
    """Parts not to train: stem, features, classifier, or names with `*`. `!name` spares one."""
    frozen_statistics: Literal["hold", "update"] = "hold"
    """Whether batch norm whose weights are frozen holds its running statistics, and normalises
    with them, or goes on updating them."""
    lora: int = 0
    """The rank of LoRA adapters, which then train with the classifier while the rest is frozen."""
    lora_on: Literal["weights", "calls"] = "weights"
    """An adapter acts wherever its layer's weight is used. With calls it acts only where the layer
    is called, and nn.MultiheadAttention gets none, as in runs of the first format."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the constructor or the factory, such as `drop_path_rate` or `patch_size`."""
    blurpool: bool = False
    """Blur before each strided convolution."""
    split_bn: bool = False
    """Give each augmentation split batch-norm layers of its own."""
    bn_momentum: float | None = None
    """Replaces that of every batch-norm layer."""
    bn_eps: float | None = None
    """Replaces that of every batch-norm layer."""


@dataclass(frozen=True, kw_only=True)
class Threat:
    """What the attacker may do, in training and in validation."""

    norm: Annotated[str, Named(tuple(THREAT_MODELS))] = "linf"
    """The norm that bounds a perturbation. A factory is called as `FACTORY(eps)`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the factory."""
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


@dataclass(frozen=True, kw_only=True)
class Attack:
    """The attack of training."""

    name: Annotated[str, Named(("none", *TRAINING_ATTACKS))] = "apgd"
    """With none, the model trains on clean images. A factory is called as `FACTORY(threat)`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the factory, the `spread` and `step` of n-fgsm, or the `clip_start` of fgsm."""
    steps: int | Auto = "auto"
    """By default 10 for PGD, 2 for APGD and 20 queries for Square."""
    step_size: float | None = None
    """By default 1.5·eps/steps for PGD and eps for FGSM, from the final radius."""
    step_ratio: float | None = None
    """The step as a multiple of eps, in place of `step_size`."""
    start: Literal["auto", "uniform", "gaussian", "none"] = "auto"
    """Where it begins. uniform is a random allowed point: uniform in the ball under linf, and on
    its surface under l2 and l1. That is the default, but APGD begins at the image unless under
    TRADES or an objective of your own. gaussian, x + 0.001·N(0, 1), is for PGD."""
    noise: float = 1.0
    """The size of FGSM's start, in radii."""
    project: bool = True
    """Whether FGSM keeps to the ball and the box."""
    loss: Annotated[str, Named(tuple(LOSSES), or_factory=False)] = "ce"
    """What the attack maximises."""
    targeted: bool = False
    """Aim at a random wrong class."""
    soft_labels: bool = True
    """Attack mixed labels as they are, and not their largest class."""
    smoothed: bool = True
    """Attack hard labels with `objective.smoothing` too."""
    training_mode: bool = False
    """Attack with batch statistics and dropout. Running statistics are left alone."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The loss."""

    name: Annotated[str, Named(tuple(OBJECTIVES))] = "adversarial"
    """What is done with the attacked images. fgsm-pgi, nuat and free go with the attack fgsm, and
    choose its start themselves. A factory is called as `FACTORY(attack)`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the factory, or those of a named objective that have no option here."""
    beta: float = 6.0
    """The weight of the KL term."""
    loss: Literal["ce", "bce", "jsd"] = "ce"
    """Cross-entropy, its binary form, or Jensen–Shannon over augmentation splits."""
    smoothing: float = 0.5
    """Label smoothing. It leaves the model's probabilities far from calibrated."""
    bce_threshold: float | None = None
    """Turn soft labels into 1 above this and 0 below."""
    jsd_weight: float = 12.0
    """The weight of the divergence."""
    clean_pass: bool = False
    """Also pass the clean batch, for its accuracy and the running statistics."""


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The update."""

    name: Annotated[str, Named(tuple(OPTIMIZERS))] = "muon"
    """Each follows torch.optim, or timm where torch has none. muon updates the hidden weights, and
    leaves the rest to AdamW. A factory is called as `FACTORY(lr)`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the factory, or those of a named optimiser that have no option here."""
    lr: float | Auto = "auto"
    """The peak rate. By default 0.1 for SGD, 0.0003 for Lion and otherwise 0.003, and a tenth of
    that when starting from trained weights. FARE without LoRA takes a 300th."""
    base_batch_size: int | None = None
    """The batch size that `lr` is meant for. The rate is then scaled to the real one."""
    lr_power: float | None = None
    """The power of that scaling. By default ½ for the Adam family and otherwise 1."""
    weight_decay: float | Auto = "auto"
    """Decoupled in muon, adamw, lamb, lion and adabelief, and by default 1. The others add it to
    the gradient, and by default take 0.0005. Either default is a tenth for trained weights."""
    decay_mask: Literal["none", "rank", "name", "timm", "batch-norm"] = "rank"
    """What is not decayed: nothing; biases and vectors; names that contain one of `no_decay`;
    as rank, plus the model's own list; batch-norm layers."""
    no_decay: tuple[str, ...] = ("bn", ".bias")
    """See `decay_mask`."""
    momentum: float = 0.9
    """Of SGD, RMSprop and Muon."""
    nesterov: bool = False
    """Use Nesterov's momentum."""
    betas: tuple[float, float] | None = None
    """By default (0.9, 0.999), and for Lion (0.9, 0.99)."""
    eps: float | None = None
    """Added to the denominator. By default the optimiser's usual value."""
    clip: float | None = None
    """The limit of gradient clipping."""
    clip_mode: Literal["norm", "value", "adaptive"] = "norm"
    """One norm over all tensors, each entry, or each unit relative to its weights."""


@dataclass(frozen=True, kw_only=True)
class Schedule(RateSchedule):
    """The learning rate over time. Times are fractions of the run, so they follow its length."""

    warmup: float = 0.2
    """The fraction of the run spent warming up."""


@dataclass(frozen=True, kw_only=True)
class Perturbation:
    """Weight perturbation."""

    name: Literal["none", "rwp", "arwp", "m-rwp", "m-arwp", "sam", "awp"] = "none"
    """Random, adaptive random, their mixed forms, sharpness-aware or adversarial."""
    sigma: float = 0.01
    """The level of random noise."""
    final_sigma: float | None = None
    """The level to which it rises over the run, along half a cosine."""
    eta: float = 1.0
    """How much past gradients damp the noise."""
    beta: float = 0.9
    """The decay of their sum."""
    mix: float = 0.5
    """The weight of the perturbed gradient."""
    same_batch: bool = False
    """Take both gradients on one batch, and not on two as published."""
    parallel: bool = False
    """Even processes take the clean gradient and odd ones the perturbed."""
    rho: float = 0.05
    """SAM's radius."""
    adaptive: bool = False
    """Scale SAM's step by the weights. It then wants a rho of about 2."""
    gamma: float = 0.01
    """AWP's radius, relative to each tensor's norm."""
    delay: float = 0.0
    """The fraction of the run before the perturbation begins."""


@dataclass(frozen=True, kw_only=True)
class Preconditioner:
    """Second-order preconditioning of linear and convolution layers."""

    name: Literal["none", "kfac", "ekfac"] = "none"
    """K-FAC, or its eigenvalue-corrected form."""
    damping: float = 0.1
    """Added to the curvature."""
    period: int = 1
    """Steps between refreshes of the factors."""
    running_average: bool = False
    """EKFAC averages its scales over steps, and not within the batch."""
    alpha: float = 1.0
    """The weight of the new factors in K-FAC, and of the past in EKFAC."""
    sua: bool = False
    """Take a convolution's input factor over its channels only."""
    pi: bool = False
    """Balance the damping between the two factors."""
    constrain_norm: bool = False
    """Scale the preconditioned gradient to unit Fisher norm."""


@dataclass(frozen=True, kw_only=True)
class Ema:
    """The moving average of the weights."""

    decay: float | None = 0.995
    """With none, no average is kept."""
    kind: Literal["constant", "ramp", "scaled"] = "ramp"
    """ramp holds the decay below (1 + t)/(10 + t). scaled is TrojanZoo's, by batch and epochs."""
    every: int = 1
    """Steps between updates."""
    warmup: float = 0.0
    """The fraction of the run for which the average is a copy."""


@dataclass(frozen=True, kw_only=True)
class Validation:
    """Measurement on held-out data."""

    every: int = 1
    """Epochs between validations. 0 turns them off."""
    initial: bool = False
    """Validate before training too."""
    batch_size: int | Auto = "auto"
    """The most examples at a time, over all devices. By default as many as a step of training
    has, or 256 small images if that does not accumulate. Fewer are taken if memory is short."""
    attack: Annotated[str, Named(("none", ANNEAL, *VALIDATION_ATTACKS))] = ANNEAL
    """The attack of each epoch. anneal suits itself to the threat model. The named ones start at
    random. A factory is called as `FACTORY(threat)`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the factory."""
    steps: int | Auto = "auto"
    """Of the attack, at each target. By default 5 for anneal, and 10 for the others."""
    targets: int | Auto = "auto"
    """How many of the likeliest wrong classes it aims at, in turn. With 0 it maximises the
    cross-entropy. By default 2 for anneal, and 0 for the others."""
    closing_images: int | None = None
    """The held-out images on which the run ends by attacking its candidates with the fast suite.
    By default as many as add about a tenth to the run. 0 turns that off."""
    step_size: float | None = None
    """PGD's step. By default eps/4, or 1.5·eps/steps if that is more."""
    eps: float | None = None
    """By default the final radius of training."""
    select: Figure | str = "auto"
    """What picks the best, which may be a figure of `metrics.name`. By default robust accuracy,
    or clean accuracy when training has no attack."""
    flip: bool = False
    """Average the logits over each image and its mirror."""
    trace: bool = False
    """Log the attack's loss and accuracy at each iteration."""


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Figures of your own, measured in each validation."""

    name: Annotated[str, Named(("none",))] = "none"
    """`FACTORY()` returns `measure(model, batch)`, which gives a dictionary with a value for each
    example under each figure's name."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the factory."""


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How the steps are carried out. Resuming may change these, except to or from float16."""

    device: str | None = None
    """cpu, cuda or cuda:N. By default CUDA, where there is one."""
    precision: Literal["float32", "bfloat16", "float16", "mixed"] = "float32"
    """mixed is bfloat16 on a GPU that has it, float16 on an older one and float32 on a CPU. On
    a GPU, float32 uses TF32 in convolutions and matrix products."""
    attack_precision: Literal["same", "bfloat16"] = "same"
    """Lower the attack's passes alone, in training and in validation."""
    accumulate: int = 1
    """Take each device's batch in this many parts, in validation too, to save memory."""
    part_size: int | None = None
    """Accumulate in as many more parts as it takes for each to have at most this many examples,
    on any number of devices. Batch norm sees one part at a time."""
    recompute: bool = False
    """Activation checkpointing: keep only the input of each block of the model, and compute the
    rest again in the backward pass. It saves memory, and takes longer."""
    ema_on_cpu: bool = False
    """Keep the averaged weights in the host's memory. Each step then waits for a copy of them."""
    tuned: bool = True
    """On a CPU, use the tuned convolution where it suits the model. It needs a C++ compiler, and
    changes only rounding."""
    channels_last: bool | Auto = "auto"
    """By default on, but off for a factory, whose code may assume a layout."""
    batch_norm: Literal["average", "broadcast", "sync"] = "average"
    """On several devices: average the running statistics, take those of the first, or normalise
    over the whole batch."""
    compile: bool | Auto = "auto"
    """By default only if the run is long enough to repay it, and the compilers are there."""
    cuda_graph: bool | Auto = "auto"
    """Launch each step as one CUDA graph. By default on GPUs, but not with code of your own,
    whose Python would run only once."""
    deterministic: bool = False
    """Use only deterministic CUDA kernels."""
    timeout: float = 600.0
    """Seconds that a process waits for the others before it gives up."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """All the sections."""

    train: Train = Train()
    data: Data = Data()
    augment: Augment = Augment()
    model: Model = Model()
    threat: Threat = Threat()
    attack: Attack = Attack()
    objective: Objective = Objective()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    perturbation: Perturbation = Perturbation()
    preconditioner: Preconditioner = Preconditioner()
    ema: Ema = Ema()
    validation: Validation = Validation()
    metrics: Metrics = Metrics()
    execution: Execution = Execution()
    output: Output = Output()


PARTS = {
    "model.name": "model.options",
    "threat.norm": "threat.options",
    "attack.name": "attack.options",
    "objective.name": "objective.options",
    "optimizer.name": "optimizer.options",
    "validation.attack": "validation.options",
    "metrics.name": "metrics.options",
}
"""The options that can name a factory, each with its table of keywords."""
