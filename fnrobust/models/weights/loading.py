"""Putting saved weights into a module: all of them strictly, or those that fit, to fine-tune."""

import re
from collections.abc import Collection, Mapping
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...tree.types import Weights
from ...words import counted, some_of
from ..normalize import Normalized, network_of
from ..surgery import classifier_names
from .positions import POSITION_NAMES, resize_like
from .read import read_weights
from .wrappers import unwrap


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
        return " ".join([f"Loaded {counted(len(self.loaded), 'tensor')}.", *_sentences(parts)])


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
    saved = unwrap(_weights_of(source), network).weights
    wanted, head = network.state_dict(), classifier_names(network)
    first_kernel = next((name for name, t in wanted.items() if t.ndim == 4), None)
    report = FinetuneReport(loaded=[], resized=[], fresh=[], unused=[])
    loaded, matched = {}, set()
    for name, target in wanted.items():
        if name.endswith("blur_filter") and name not in saved:
            continue
        saved_name = name if name in saved else _name_before_surgery(name, wanted)
        matched.add(saved_name)
        value = None if new_head and name in head else saved.get(saved_name)
        if value is not None and value.shape != target.shape:
            value = _reshaped(name, value, target, is_first_kernel=name == first_kernel)
            if value is not None:
                report.resized.append(name)
        if value is None:
            report.fresh.append(name)
        else:
            loaded[name] = value
            report.loaded.append(name)
    report.unused.extend(name for name in saved if name not in matched)
    body = [name for name, _ in network.named_parameters() if name in wanted and name not in head]
    if sum(name in loaded for name in body) < len(body) / 2:
        raise InputError(f"These weights belong to another architecture. {report}")
    network.load_state_dict(loaded, strict=False)
    return report


def assign(module: nn.Module, weights: Mapping[str, Tensor], *, strict_buffers: bool) -> None:
    """Copy in every tensor, or name those that do not match.

    Tied tensors need only one of their names. Unless `strict_buffers`, the buffers that change
    no logits or that a state dictionary leaves out may be missing.
    """
    targets: Weights = dict(module.named_parameters(remove_duplicate=False))
    targets.update(module.named_buffers(remove_duplicate=False))
    needed = set(targets)
    if not strict_buffers:
        needed = {name for name in module.state_dict() if not name.endswith("num_batches_tracked")}
    filled = {id(targets[name]) for name in weights if name in targets}
    problems = {
        "Missing": [name for name, t in targets.items() if name in needed and id(t) not in filled],
        "Not in the model": [name for name in weights if name not in targets],
        "Of another shape": [
            f"{name} ({_shape(t)}, for {_shape(targets[name])} in the model)"
            for name, t in weights.items()
            if name in targets and t.shape != targets[name].shape
        ],
    }
    if any(problems.values()):
        raise InputError(" ".join(["The weights do not fit the model.", *_sentences(problems)]))
    with torch.no_grad():
        for name, t in weights.items():
            targets[name].copy_(t)


def _weights_of(source: Mapping[str, Tensor] | str | PathLike[str]) -> Mapping[str, Tensor]:
    return source if isinstance(source, Mapping) else read_weights(source)


def _name_before_surgery(name: str, names: Collection[str]) -> str:
    """A tensor's name in the same network without blurpool and split batch norm."""
    layer, found, leaf = name.rpartition("conv.")
    if found and f"{layer}blur_filter" in names:
        return layer + leaf
    return re.sub(r"aux_bn\.\d+\.", "", name)


def _reshaped(name: str, value: Tensor, target: Tensor, *, is_first_kernel: bool) -> Tensor | None:
    """A saved tensor in the shape of `target`, or None if it cannot be adapted."""
    if name.endswith(POSITION_NAMES):
        return resize_like(value, target)
    if is_first_kernel and value.ndim == 4 and value[:, 0].shape == target[:, 0].shape:
        # The response to a grey image stays as it was.
        return value.sum(1, keepdim=True).expand_as(target) / target.shape[1]
    return None


def _shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "a scalar"


def _sentences(lists: Mapping[str, list[str]]) -> list[str]:
    return [f"{heading}: {some_of(names)}." for heading, names in lists.items() if names]
