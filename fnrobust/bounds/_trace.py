"""Tracing a model, and checking that the graph computes what the model does."""

from __future__ import annotations

import io
import random as python_random
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import random
from ..errors import InputError
from ..models.checked import check_model
from ..models.stateless.functional import Apply, Model
from ..speed.check import error_summary
from ..speed.memory import is_out_of_memory
from ..speed.switches import ieee_float32
from ..tree.types import Weights
from ._graph import Graph, forward
from ._linear import Softmax
from ._lowering import BATCH, USE_SMOOTHING, lower

_TOLERANCE = 1e-3  # As a share of the largest output.


def trace(model: nn.Module | Model | Callable[[Tensor], Any], x: Tensor) -> Graph:
    """The graph of a model in inference mode, as `torch.export` finds it, hooks included.

    Args:
        model: A module, a function of images, or the result of `functional`.
        x: One or more images, on the device and of the type in which the model is to run.

    Raises:
        InputError: If an operation has no rule, or the model draws at random, mixes examples,
            branches on a tensor's values, runs in half precision or gives NaN.
    """
    if x.dtype not in (torch.float32, torch.float64):
        raise InputError(f"Bounds need images in float32 or float64, and these are in {x.dtype}.")
    no_autocast = torch.autocast(x.device.type, enabled=False)
    with torch.inference_mode(False), no_autocast, ieee_float32():
        params, buffers, apply = check_model(model, x[:BATCH], copy=False).model
        weights = {name: tensor.detach() for name, tensor in {**params, **buffers}.items()}
        module, images = _WithWeights(apply, list(params), list(buffers)), _varied(x)
        with torch.no_grad():
            pair = images[:BATCH].clone()
            graph = Graph(lower(_export(module, weights, pair), weights, pair), weights, x.dtype)
            # What the model does may depend on the number of images, which the trace has fixed.
            for batch in (images, images[:1], images[1:]):
                _check_agreement(graph, module, batch)
    return graph


class _WithWeights(nn.Module):
    """A model whose weights are inputs, so that its graph can be given others."""

    def __init__(self, apply: Apply, params: list[str], buffers: list[str]) -> None:
        super().__init__()
        self.function, self.names = apply, (params, buffers)

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        params, buffers = ({name: weights[name] for name in names} for names in self.names)
        return self.function(params, buffers, x.clone())[0]


def _varied(x: Tensor) -> Tensor:
    """The first image, the last one with noise, and noise."""
    noise = random.uniform(random.key(0, x.device), (2, *x.shape[1:])).to(x.dtype)
    return torch.stack([x[0], (x[-1] + noise[0]) / 2, noise[1]]).detach()


def _export(module: nn.Module, weights: Weights, x: Tensor) -> torch.export.ExportedProgram:
    """With no decompositions asked for, only operations in place are rewritten."""
    try:
        # When it fails, torch.export prints the part that it has traced.
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            return torch.export.export(module, (weights, x), strict=False).run_decompositions({})
    except Exception as error:  # The model is anyone's code.
        if is_out_of_memory(error):
            raise
        raise InputError(
            "Bounds need the model's graph, and torch.export cannot trace it, as happens when it "
            f"branches on a tensor's values or leaves torch ({error_summary(error)}). "
            + USE_SMOOTHING
        ) from error


def _check_agreement(graph: Graph, module: nn.Module, x: Tensor) -> None:
    before = _generators()
    expected = module(graph.weights, x).double()
    if _generators() != before:
        raise InputError(f"The model draws random numbers, so it has no bounds. {USE_SMOOTHING}")
    network = graph.bind(dtype=torch.float64)
    found = forward(network, x.double())
    if isinstance(network[-1].rule, Softmax):
        found = network[-1].rule.function(found)
    if not (expected.isfinite().all() and found.isfinite().all()):
        raise InputError(
            "The model's weights or outputs hold NaN or infinity, so nothing can be proved of it."
        )
    difference = float((found - expected).abs().max())
    if difference > _TOLERANCE * float(expected.abs().max()):
        raise InputError(
            f"The model's outputs differ from those of its traced graph, by {difference:.3g}. It "
            f"may keep state, draw at random, or depend on the batch's size. {USE_SMOOTHING}"
        )


def _generators() -> tuple[Any, ...]:
    """The states of the global generators whose draws a trace would take for constants."""
    _, words, position, *_ = np.random.get_state()
    return python_random.getstate(), np.asarray(words).tobytes(), position
