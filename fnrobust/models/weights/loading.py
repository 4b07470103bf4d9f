"""Putting saved weights into a module: all of them strictly, or those that fit, to fine-tune."""

import math
import re
from collections.abc import Collection, Mapping
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError
from ...tree.types import Weights
from ...words import counted
from ..normalize import Normalized, Statistics, network_of
from ..surgery import classifier_names
from .files import read_weights

_STATISTICS = (("mean", "std"), ("new_mean", "new_std"), ("mu", "sigma"))
# What wrappers keep beside a network and never compute its logits with: a loss, a metric, the
# count of torch's AveragedModel, the `robustness` package's second copy of the network, and the
# spare group of blocks in the Wide ResNet of TRADES.
_BYSTANDER = re.compile(
    r"n_averaged$|attacker\.|sub_block1\.|"
    r"([a-z]+_)?(criterion|loss|metrics?|acc|accuracy)(_[a-z0-9]+)?\."
)
_POSITIONS = ("pos_embed", "pos_embedding")
_MOST_EXTRA_TOKENS = 8


class FinetuneReport(NamedTuple):
    """What `finetune_from` did with each tensor. `str(report)` says it in a sentence or two."""

    loaded: list[str]
    resized: list[str]
    """Position embeddings, and a first convolution with another number of channels."""
    fresh: list[str]
    """The model's tensors that keep their initial values."""
    unused: list[str]
    """The file's tensors that the model has no place for."""

    def __str__(self) -> str:
        parts = {"Resized": self.resized, "Not loaded": self.fresh, "Unused": self.unused}
        details = "".join(f" {what}: {_some(names)}." for what, names in parts.items() if names)
        return f"Loaded {counted(len(self.loaded), 'tensor')}.{details}"


def load_weights(
    module: nn.Module, source: Mapping[str, Tensor] | str | PathLike[str]
) -> nn.Module:
    """Load a file or dictionary of weights, which must match exactly, in place.

    Whatever wrappers add is dropped: a prefix that all names share, such as `module.` or
    Lightning's `net.`, and the tensors of a loss or a metric.

    Returns:
        The model to use: `module`, behind the file's own normalisation if it has one. That is a
        `mean` and a `std` beside the network, such as `normalize.mean` and `normalize.std`, or the
        `robustness` package's `normalizer.new_mean` and `new_std`.
    """
    network = network_of(module)
    weights, statistics = unwrap(_weights_of(source), network)
    assign(network, weights, strict_buffers=False)
    return module if statistics is None else Normalized(network, *statistics).train(module.training)


def finetune_from(
    module: nn.Module,
    source: Mapping[str, Tensor] | str | PathLike[str],
    *,
    new_head: bool = False,
) -> FinetuneReport:
    """Load, in place, the weights that fit. The module keeps its own normalisation.

    The classifier keeps its initial values if its shape differs or `new_head` is set. Position
    embeddings are resized, a first convolution is adapted to the number of channels, and
    weights saved without blurpool or split batch norm fit a model that has them.
    """
    network = network_of(module)
    given, _ = unwrap(_weights_of(source), network)
    wanted, head = network.state_dict(), classifier_names(network)
    first = next((name for name, t in wanted.items() if t.ndim == 4), None)
    report, taken, used = FinetuneReport([], [], [], []), {}, set()
    for name, target in wanted.items():
        if name.endswith("blur_filter") and name not in given:
            continue
        saved = next((n for n in _aliases(name, wanted) if n in given), None)
        value = None if saved is None or (new_head and name in head) else given[saved]
        if value is not None and value.shape != target.shape:
            value = _adapted(name, value, target, is_first=name == first)
            report.resized.extend([name] if value is not None else [])
        if value is None:
            report.fresh.append(name)
        else:
            taken[name] = value
            report.loaded.append(name)
        used.add(saved)
    report.unused.extend(name for name in given if name not in used)
    body = [name for name, _ in network.named_parameters() if name in wanted and name not in head]
    if 2 * sum(name in taken for name in body) < len(body):
        raise InputError(f"These weights belong to another architecture. {report}")
    network.load_state_dict(taken, strict=False)
    return report


def resize_positions(
    embedding: Tensor, grid: int | tuple[int, int], *, offset: float = 0.0
) -> Tensor:
    """Resample a square position embedding, 1×(extra + g²)×D, to another grid of patches.

    The extra tokens in front (class, distillation, registers) are counted from the length, and
    kept. The rest is resampled bicubically, with corners not aligned and no antialiasing.

    Args:
        offset: Sample with the scale (g′ + offset)/g. Singh et al. (2023) use 0.1, and
            Debenedetti et al. (2023) use 0.
    """
    height, width = (grid, grid) if isinstance(grid, int) else grid
    side = math.isqrt(embedding.shape[1])
    extra = embedding.shape[1] - side**2
    if extra > _MOST_EXTRA_TOKENS:
        raise InputError(f"{embedding.shape[1]} positions are not a square grid of patches.")
    if (height, width) == (side, side):
        return embedding
    patches = embedding[:, extra:].float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    if offset:
        scale = ((height + offset) / side, (width + offset) / side)
        patches = F.interpolate(patches, scale_factor=scale, mode="bicubic")
    else:
        patches = F.interpolate(patches, size=(height, width), mode="bicubic")
    return torch.cat([embedding[:, :extra], patches.flatten(2).mT.to(embedding.dtype)], 1)


def fit_positions(weights: Weights, module: nn.Module, *, offset: float = 0.0) -> Weights:
    """The weights, with any position embedding resized to that of the module."""
    fitted = dict(weights)
    for name, target in network_of(module).named_parameters():
        for saved in (n for n in weights if n.endswith(name) and name.endswith(_POSITIONS)):
            if (resized := _positions_like(weights[saved], target, offset)) is not None:
                fitted[saved] = resized
    return fitted


def unwrap(weights: Mapping[str, Tensor], network: nn.Module) -> tuple[Weights, Statistics | None]:
    """The weights under the network's own names, and the normalisation saved with them."""
    wanted = network.state_dict().keys()
    # A network may itself have a part called `model` or `normalize`, so stop where it fits best.
    layers = _unwrapped(weights, wanted)
    return min(layers, key=lambda layer: (-len(wanted & layer[0].keys()), len(layer[0])))


def _unwrapped(
    weights: Mapping[str, Tensor], wanted: Collection[str]
) -> list[tuple[Weights, Statistics | None]]:
    """The weights as they are, and after taking off each wrapper in turn."""
    current, statistics = dict(weights), None
    layers: list[tuple[Weights, Statistics | None]] = [(current, None)]
    while current:
        heads = {name.partition(".")[0] if "." in name else None for name in current}
        if len(heads) == 1 and None not in heads:
            current = {name.partition(".")[2]: t for name, t in current.items()}
        elif idle := {name for name in current if _BYSTANDER.match(name) and name not in wanted}:
            current = {name: t for name, t in current.items() if name not in idle}
        elif statistics is None and (pair := _normalisation_in(current)):
            mean, std = (tuple(current[name].flatten().tolist()) for name in pair)
            current, statistics = {n: t for n, t in current.items() if n not in pair}, (mean, std)
        elif any("_orig_mod." in name for name in current):  # A part was compiled.
            current = {name.replace("_orig_mod.", ""): t for name, t in current.items()}
        else:
            break
        layers.append((current, statistics))
    return layers


def statistics_in(weights: Mapping[str, Tensor]) -> Statistics | None:
    """The normalisation that is saved with some weights, whatever their network."""
    return _unwrapped(weights, ())[-1][1]


def _normalisation_in(weights: Weights) -> tuple[str, str] | None:
    """The names of a mean and a standard deviation for each channel, outermost first."""
    for name in sorted((n for n in weights if n.count(".") < 2), key=lambda n: n.count(".")):
        part, dot, leaf = name.rpartition(".")
        for other in (part + dot + std for mean, std in _STATISTICS if leaf == mean):
            sizes = {weights[n].numel() if n in weights else 0 for n in (name, other)}
            if sizes <= {1, 3}:
                return name, other
    return None


def assign(module: nn.Module, weights: Mapping[str, Tensor], *, strict_buffers: bool) -> None:
    """Copy in every tensor, or name those that do not match.

    Tied tensors need only one of their names. Unless `strict_buffers`, the buffers that change
    no logits or that a state dictionary leaves out may be missing.
    """
    slots: Weights = dict(module.named_parameters(remove_duplicate=False))
    slots.update(module.named_buffers(remove_duplicate=False))
    filled = {id(slots[name]) for name in weights if name in slots}
    needed = slots if strict_buffers else module.state_dict()
    problems = {
        "Missing": [
            name
            for name, t in slots.items()
            if id(t) not in filled
            and name in needed
            and (strict_buffers or not name.endswith("num_batches_tracked"))
        ],
        "Not in the model": [name for name in weights if name not in slots],
        "Of another shape": [
            f"{name} ({_shape(t)}, for {_shape(slots[name])} in the model)"
            for name, t in weights.items()
            if name in slots and t.shape != slots[name].shape
        ],
    }
    if any(problems.values()):
        details = " ".join(f"{what}: {_some(names)}." for what, names in problems.items() if names)
        raise InputError(f"The weights do not fit the model. {details}")
    with torch.no_grad():
        for name, t in weights.items():
            slots[name].copy_(t)


def _weights_of(source: Mapping[str, Tensor] | str | PathLike[str]) -> Mapping[str, Tensor]:
    return source if isinstance(source, Mapping) else read_weights(source)


def _aliases(name: str, wanted: Collection[str]) -> list[str]:
    """A tensor's name, then its name without split batch norm and without blurpool."""
    layer, found, leaf = name.rpartition("conv.")
    blurred = found and f"{layer}blur_filter" in wanted
    return [name, layer + leaf if blurred else re.sub(r"aux_bn\.\d+\.", "", name)]


def _adapted(name: str, value: Tensor, target: Tensor, *, is_first: bool) -> Tensor | None:
    if name.endswith(_POSITIONS):
        return _positions_like(value, target, 0.0)
    if is_first and value.ndim == 4 and value[:, 0].shape == target[:, 0].shape:
        # The response to a grey image stays as it was.
        return value.sum(1, keepdim=True).expand_as(target) / target.shape[1]
    return None


def _positions_like(value: Tensor, target: Tensor, offset: float) -> Tensor | None:
    if value.ndim != 3 or target.ndim != 3 or value.shape == target.shape:
        return None
    extra = value.shape[1] - math.isqrt(value.shape[1]) ** 2
    side = math.isqrt(max(target.shape[1] - extra, 0))
    if extra + side**2 != target.shape[1] or value.shape[2] != target.shape[2]:
        return None
    return resize_positions(value, side, offset=offset)


def _shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "a scalar"


def _some(names: list[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
