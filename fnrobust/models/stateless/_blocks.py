"""Adding activation checkpointing to any model: finding its blocks, and wrapping each."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def recompute_blocks(module: nn.Module) -> int:
    """Make each block keep only its input for the backward pass. Returns how many there are.

    A block is an item of a `Sequential` or `ModuleList` that has several layers with weights. A
    `Sequential` of n single layers is cut into about √n segments, each of which is a block.
    """
    count = 0
    for block in _blocks(module, in_container=False):
        segments = _segments(block)
        if len(segments) > 1:
            block.forward = partial(_run_segments, segments)
            count += len(segments)
        elif block is not module:
            block.forward = partial(_checkpointed, block.forward)
            count += 1
    return count


def _blocks(layer: nn.Module, *, in_container: bool) -> Iterator[nn.Module]:
    inner: list[nn.Module] = []
    for child in filter(_is_compound, layer.children()):
        inner += _blocks(child, in_container=type(layer) in _CONTAINERS)
    # A stage of several blocks is looked into. A block with a short sequence inside stays whole.
    is_stage = len([block for block in inner if not _is_flat_sequence(block)]) >= 2
    has_forward = not isinstance(layer, nn.ModuleList | nn.ModuleDict)
    if in_container and has_forward and not is_stage:
        yield layer
    elif inner:
        yield from inner
    elif len(_segments(layer)) > 1:
        yield layer


def _is_compound(layer: nn.Module) -> bool:
    """Whether it has several layers with weights, and a `forward` that can be replaced."""
    if isinstance(layer, torch.jit.ScriptModule):
        return False
    return len([each for each in layer.modules() if list(each.parameters(recurse=False))]) > 1


def _is_flat_sequence(layer: nn.Module) -> bool:
    is_sequence = type(layer).forward is nn.Sequential.forward
    return is_sequence and not any(map(_is_compound, layer.children()))


def _segments(sequence: Any) -> list[list[nn.Module]]:
    """A flat sequence in segments, and none for any other module.

    Each but the first starts with a product, since an activation may overwrite its input.
    """
    if not _is_flat_sequence(sequence):
        return []
    layers = list(sequence)
    products = [i for i, layer in enumerate(layers) if isinstance(layer, nn.Conv2d | nn.Linear)]
    length = max(math.isqrt(len(products)), 2)
    cuts = [0, *products[length::length], len(layers)]
    return [layers[start:stop] for start, stop in pairwise(cuts)]


def _run_segments(segments: list[list[nn.Module]], x: Tensor) -> Tensor:
    for segment in segments:
        x = _checkpointed(partial(_run_layers, segment), x)
    return x


def _run_layers(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _checkpointed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
