"""Recording what goes into each layer and the gradient that comes back to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import tree
from ...torch_internals.tracing import is_plain_eager
from ...tree import Scalar, Tree
from ...tree.types import Tap

LossFn = Callable[[Tree, Tap], tuple[Tensor, Tree]]


class Call(NamedTuple):
    """One call of a layer. The shapes are N×M×D, or N×M×C×H×W for a convolution.

    M gathers any other axes, such as tokens.

    Attributes:
        inputs: What the layer was given.
        grads: The gradient of each example's own loss at the output, in float32 or wider.
    """

    inputs: Tensor
    grads: Tensor


Captures = dict[str, list[Call]]
"""The calls of each layer, by its name in the module."""


class _Input(NamedTuple):
    """What one call of a layer was given."""

    layer: str
    is_convolution: bool
    x: Tensor


class _Recording(NamedTuple):
    """The results of a pass. `inputs` and `output_grads` have an entry for each call of a layer."""

    loss: Tensor
    aux: Tree
    grads: Tree
    inputs: list[_Input]
    output_grads: list[Tensor]


def capture(
    loss_fn: LossFn, params: Tree, *, loss_scale: Scalar = 1.0
) -> tuple[Tensor, Tree, Tree, Captures]:
    """`tree.value_and_grad`, which also records what K-FAC and EKFAC need.

    A zero is added to the output of each linear and 2-D convolution layer, and the loss is
    differentiated with respect to those zeros too. Captures of several parts of a batch join
    with `tree.map(lambda *parts: torch.cat(parts), *captures)`.

    Args:
        loss_fn: `loss_fn(params, tap) -> mean loss, aux`. It passes `tap` to each training pass
            of the model, of which there may be several.
        loss_scale: What `loss_fn` has multiplied the mean loss by. It is divided out of the
            captures, but not out of the loss or the gradient.

    Returns:
        The loss, `aux`, the gradient and the captures.
    """
    record = _with_autograd if is_plain_eager() else _with_transforms
    recording = record(loss_fn, params)
    captures: Captures = {}
    for given, grad in zip(recording.inputs, recording.output_grads, strict=True):
        examples = recording.inputs[0].x.shape[0]  # The first layer sees the batch as it is.
        axes = 3 if given.is_convolution else 1
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) * (examples / loss_scale)
        call = Call(_by_example(given.x, examples, axes), _by_example(grad, examples, axes))
        captures.setdefault(given.layer, []).append(call)
    return recording.loss, recording.aux, recording.grads, captures


def _with_autograd(loss_fn: LossFn, params: Tree) -> _Recording:
    """One pass, which makes each zero when it reaches the layer."""
    flat, build = tree.flatten(params)
    weights = [leaf.detach().requires_grad_() for leaf in flat]
    inputs, zeros = [], []

    def tap(name: str, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        inputs.append(_Input(name, isinstance(layer, nn.Conv2d), x.detach()))
        zeros.append(output.new_zeros(()).expand_as(output).requires_grad_())
        return output + zeros[-1]

    with torch.enable_grad():
        loss, aux = loss_fn(build(weights), tap)
    found = torch.autograd.grad(loss, weights + zeros, materialize_grads=True)
    grads, output_grads = build(found[: len(weights)]), list(found[len(weights) :])
    return _Recording(loss.detach(), tree.map(Tensor.detach, aux), grads, inputs, output_grads)


def _with_transforms(loss_fn: LossFn, params: Tree) -> _Recording:
    """torch.func needs the zeros beforehand. The compiler removes the pass that sizes them."""
    layers, zeros = [], []

    def measure(name: str, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        layers.append((name, isinstance(layer, nn.Conv2d)))
        zeros.append(torch.zeros(output.shape, dtype=output.dtype, device=output.device))
        return output

    loss_fn(params, measure)

    def tapped_loss(at: tuple[Tree, list[Tensor]]) -> tuple[Tensor, Tree]:
        weights, addends = at
        xs: list[Tensor] = []

        def tap(name: str, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
            xs.append(x)
            return output + addends[len(xs) - 1]

        loss, aux = loss_fn(weights, tap)
        return loss, (aux, xs)

    loss, (aux, xs), (grads, output_grads) = tree.value_and_grad(tapped_loss, (params, zeros))
    inputs = [_Input(*layer, x) for layer, x in zip(layers, xs, strict=True)]
    return _Recording(loss, aux, grads, inputs, output_grads)


def _by_example(tensor: Tensor, examples: int, axes: int) -> Tensor:
    """N×M×item, where an item is the last `axes` axes."""
    item = tensor.shape[-axes:]
    rows = tensor.reshape(-1, *item)
    missing = -rows.shape[0] % examples
    if missing:  # The layer works on something else, such as a table.
        rows = torch.cat([rows, rows.new_zeros(missing, *item)])
    return rows.reshape(examples, -1, *item)
