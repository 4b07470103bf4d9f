"""Changes to a built network: copying it, blurpool, split batch norm and freezing."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError, unknown
from ..torch_internals.tracing import BatchNorm
from .normalize import network_of
from .stateless.functional import to_module
from .statistics import hold_statistics, update_frozen_statistics

_TOKENS = ("cls_token", "class_token", "pos_embed", "encoder.pos_embedding")
_NAMED_PARTS = ("stem", "classifier", "features", "statistics")
_NORMS = (BatchNorm, nn.LayerNorm, nn.GroupNorm)


class BlurConv(nn.Module):
    """A convolution whose input is first filtered with [1, 2, 1]ᵀ[1, 2, 1]/16 (Zhang 2019)."""

    blur_filter: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        taps = conv.weight.new_tensor([0.25, 0.5, 0.25])
        self.conv = conv
        self.register_buffer("blur_filter", taps.outer(taps).repeat(conv.in_channels, 1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.conv2d(x, self.blur_filter, padding=1, groups=self.conv.in_channels))


class SplitBatchNorm(nn.BatchNorm2d):
    """Batch norm with a layer for each equal block of a training batch (Xie et al. 2020).

    Block 0, and all of inference, use the main layer. Block j uses `aux_bn[j − 1]`.
    """

    def __init__(self, layer: nn.BatchNorm2d, splits: int) -> None:
        settings = (layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        super().__init__(layer.num_features, *settings)
        self.aux_bn = nn.ModuleList(
            nn.BatchNorm2d(layer.num_features, *settings) for _ in range(splits - 1)
        )
        own = {name: t for name, t in layer.state_dict().items() if "." not in name}
        for copy in (self, *self.aux_bn):
            copy.load_state_dict(own, strict=False)
        # timm keeps the dropout and activation that follow inside its norm layers.
        self.drop = getattr(layer, "drop", nn.Identity())
        self.act = getattr(layer, "act", nn.Identity())

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return self.act(self.drop(super().forward(input)))
        splits = len(self.aux_bn) + 1
        if len(input) % splits:
            raise InputError(f"A batch of {len(input)} does not divide into {splits} splits.")
        first, *others = input.chunk(splits)
        parts = [super().forward(first)]
        parts += [layer(block) for layer, block in zip(self.aux_bn, others, strict=True)]
        return self.act(self.drop(torch.cat(parts)))


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy, also of a module that `copy.deepcopy` refuses, such as one with weight norm."""
    return to_module(module, dict(module.named_parameters()), dict(module.named_buffers()))


def add_blurpool(network: nn.Module) -> None:
    """Blur the input of each strided convolution that has at least 16 input channels."""

    def blurred(layer: nn.Module) -> nn.Module | None:
        if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1 and layer.in_channels >= 16:
            return BlurConv(layer)
        return None

    if not replace_layers(network, blurred):
        raise InputError("Blurpool needs a strided convolution with at least 16 input channels.")


def split_batch_norm(network: nn.Module, splits: int) -> None:
    """Replace each 2-D batch norm by a `SplitBatchNorm`."""

    def split(layer: nn.Module) -> nn.Module | None:
        return SplitBatchNorm(layer, splits) if isinstance(layer, nn.BatchNorm2d) else None

    if not replace_layers(network, split):
        raise InputError("Split batch norm needs a model with 2-D batch norm.")


def set_batch_norm(network: nn.Module, setting: str, value: float) -> None:
    """Set "momentum" or "eps" in every batch-norm layer."""
    layers = [layer for layer in network.modules() if isinstance(layer, BatchNorm)]
    if not layers:
        raise InputError(f"bn_{setting} is set, but the model has no batch norm.")
    for layer in layers:
        setattr(layer, setting, value)


def freeze(module: nn.Module, parts: Sequence[str]) -> list[str]:
    """Stop training some parameters, in place. Call it before `functional`.

    Batch norm whose weights are all frozen holds its running statistics, and normalises with them
    in training too. The part `statistics` makes every layer do so, and `!statistics` lets frozen
    layers update theirs.

    Args:
        parts: Each is `stem` (with the class token and positions), `classifier`, `features`
            (all but the classifier), or the full name of a layer or parameter, in which `*`
            matches anything. Names leave out the normalisation's `model.` prefix. With `!` in
            front, a part keeps training: `["!stem"]` trains the stem alone, and
            `["blocks", "!blocks.11"]` freezes all the blocks but one.

    Returns:
        The names that were frozen, without that prefix.
    """
    network = network_of(module)
    params = dict(network.named_parameters())
    parts = [parts] if isinstance(parts, str) else parts
    if "statistics" in parts:
        hold_statistics(network)
    if "!statistics" in parts:
        update_frozen_statistics(network)
    parts = [part for part in parts if part not in ("statistics", "!statistics")]
    chosen = [_select(network, part) for part in parts if not part.startswith("!")]
    excepted = [_select(network, part[1:]) for part in parts if part.startswith("!")]
    frozen = set(params) if excepted and not chosen else set().union(*chosen)
    frozen = frozen.difference(*excepted)
    trainable = {name for name, p in params.items() if p.requires_grad}
    if parts and trainable <= frozen:
        raise InputError(f"Freezing {', '.join(parts)} would leave nothing to train.")
    for name in frozen:
        params[name].requires_grad_(False)
    return [name for name in params if name in frozen]


def classifier_names(network: nn.Module) -> set[str]:
    """The parameters of the layers that give the logits."""
    if hasattr(network, "get_classifier"):
        found = getattr(network, "get_classifier")()  # noqa: B009
        layers = list(found) if isinstance(found, tuple) else [found]
    else:
        layers = [m for m in network.modules() if isinstance(m, (nn.Linear, nn.Conv2d))][-1:]
    return _names_in(network, layers)


def _stem_names(network: nn.Module) -> set[str]:
    names = [name for name, _ in network.named_parameters()]
    groups: dict[str, object] = getattr(network, "group_matcher", dict)()
    pattern = groups.get("stem")  # timm's models know theirs.
    if isinstance(pattern, str):
        return {name for name in names if re.match(pattern, name) or name in _TOKENS}
    leaves = [
        (path.rpartition(".")[0], layer)
        for path, layer in network.named_modules()
        if isinstance(layer, (nn.Linear, nn.Conv2d, *_NORMS))
    ][:2]
    # The first layer, and a norm that directly follows it in the same block.
    layers: list[nn.Module] = [layer for _, layer in leaves[:1]]
    if len(leaves) == 2:
        (first_block, _), (second_block, second) = leaves
        if second_block == first_block and isinstance(second, _NORMS):
            layers.append(second)
    return _names_in(network, layers) | set(_TOKENS).intersection(names)


def _select(network: nn.Module, part: str) -> set[str]:
    names = {name for name, _ in network.named_parameters()}
    if part == "stem":
        found = _stem_names(network)
    elif part == "classifier":
        found = classifier_names(network)
    elif part == "features":
        found = names - classifier_names(network)
    else:
        found = {n for n in names if fnmatchcase(n, part) or fnmatchcase(n, f"{part}.*")}
    if not found:
        layers = {name.rpartition(".")[0] or name for name in names}
        raise unknown("part to freeze", part, {*_NAMED_PARTS} | layers)
    return found


def _names_in(network: nn.Module, layers: Sequence[nn.Module]) -> set[str]:
    owned = {id(p) for layer in layers for p in layer.parameters()}
    return {name for name, p in network.named_parameters() if id(p) in owned}


def replace_layers(network: nn.Module, change: Callable[[nn.Module], nn.Module | None]) -> int:
    """Put `change(layer)` in the place of each layer for which that is not None, and count them."""
    count = 0
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            new = change(child)
            if new is not None:
                setattr(parent, name, new)
                count += 1
    return count
