"""The section [model]."""

from dataclasses import field
from typing import Literal

from .base import MayNameCode, section
from .conditions import is_set
from .values import Table


@section
class Model(MayNameCode):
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
    """Parts not to train: stem, features, classifier, or names with `*`. `!name` excludes one."""
    frozen_statistics: Literal["hold", "update"] = "hold"
    """Whether batch norm whose weights are frozen holds its running statistics, and normalises
    with them, or goes on updating them."""
    lora: int = 0
    """The rank of LoRA adapters, which then train with the classifier while the rest is frozen."""
    lora_on: Literal["weights", "calls"] = "weights"
    """An adapter acts wherever its layer's weight is used. With calls it acts only where the layer
    is called, and nn.MultiheadAttention gets none, as in runs of the first format."""
    options: Table = field(default_factory=dict)
    """Keywords for the constructor or the factory, such as `drop_path_rate` or `patch_size`."""
    blurpool: bool = False
    """Blur before each strided convolution."""
    split_bn: bool = False
    """Give each augmentation split batch-norm layers of its own."""
    bn_momentum: float | None = None
    """Replaces that of every batch-norm layer."""
    bn_eps: float | None = None
    """Replaces that of every batch-norm layer."""

    acts_when = {"new_head": [is_set("model.weights")], "lora_on": [is_set("model.lora")]}
