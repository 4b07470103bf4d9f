"""Tracing a model, and checking that the graph computes what the model does."""

from __future__ import annotations

import random as python_random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import random
from ..errors import InputError
from ..models.checked import check_model
from ..models.stateless.functional import Model
from ..speed.switches import ieee_float32
from ..tree.types import Weights
from ._export import USE_SMOOTHING, Function, export
from ._graph import Graph, forward
from ._linear import Softmax
from ._lowering import BATCH, lower


def trace(model: nn.Module | Model | Callable[[Tensor], Any], x: Tensor) -> Graph:
    """The graph of a model in inference mode, as `torch.export` finds it, hooks included.

    Args:
        model: A module, a function of images, or the result of `functional`.
        x: One or more images, on the device and of the type in which the model is to run.

    Raises:
        InputError: If an operation has no rule, or the model draws at random, mixes examples,
            branches on the image, runs in half precision or gives NaN.
    """
    if x.dtype not in (torch.float32, torch.float64):
        raise InputError(f"Bounds need images in float32 or float64, and these are in {x.dtype}.")
    no_autocast = torch.autocast(x.device.type, enabled=False)
    with torch.inference_mode(False), no_autocast, ieee_float32():
        params, buffers, apply = check_model(model, x[:BATCH], copy=False).model

        def function(weights: Weights, z: Tensor) -> Tensor:
            trained = {name: weights[name] for name in params}
            return apply(trained, {name: weights[name] for name in buffers}, z.clone())[0]

        with torch.no_grad():
            weights = {name: tensor.detach() for name, tensor in {**params, **buffers}.items()}
            images = _varied(x)
            pair = images[:BATCH].clone()
            graph = Graph(lower(export(function, weights, pair), weights, pair), weights, x.dtype)
            _check_agreement(graph, function, images)
    return graph


def _varied(x: Tensor) -> Tensor:
    """The first image, the last one with noise, and noise."""
    noise = random.uniform(random.key(0, x.device), (2, *x.shape[1:])).to(x.dtype)
    return torch.stack([x[0], (x[-1] + noise[0]) / 2, noise[1]]).detach()


def _check_agreement(graph: Graph, function: Function, x: Tensor) -> None:
    """Refuse a model that differs from its graph by more than rounding, in batches of any size."""
    before = _generators()
    whole = function(graph.weights, x)
    in_parts = torch.cat([function(graph.weights, part) for part in x.split(BATCH)])
    if _generators() != before:
        raise InputError(f"The model draws random numbers, so it has no bounds. {USE_SMOOTHING}")

    network = graph.bind(dtype=torch.float64)
    logits = forward(network, x.double())
    rounding = (forward(graph.bind(), x) - logits).abs().max()
    last = network[-1].rule
    outputs = last.function(logits) if isinstance(last, Softmax) else logits
    difference = (torch.stack([whole, in_parts]) - outputs).abs().max()
    if not difference.isfinite():
        raise InputError(
            "The model's weights or outputs hold NaN or infinity, so nothing can be proved of it."
        )
    if difference > 32 * rounding + 1e-5 * logits.abs().max().maximum(outputs.abs().max()):
        raise InputError(
            f"The model's outputs differ from those of its traced graph, by {difference:.3g}. It "
            f"may keep state, draw at random, or depend on the batch's size. {USE_SMOOTHING}"
        )


def _generators() -> tuple[Any, ...]:
    """The states of the global generators whose draws a trace would take for constants."""
    _, words, position, *_ = np.random.get_state()
    return python_random.getstate(), np.asarray(words).tobytes(), position
