"""Recording what goes into each layer and the gradient that comes back to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import tree
from ..torch_internals.tracing import is_plain_eager
from ..tree import Scalar, Tree

Tap = Callable[[str, nn.Module, Tensor, Tensor], Tensor]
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

_Seen = list[tuple[str, bool, Tensor]]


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
    run = _with_autograd if is_plain_eager() else _with_transforms
    loss, aux, grads, seen, probe_grads = run(loss_fn, params)
    captures: Captures = {}
    for (name, convolution, x), grad in zip(seen, probe_grads, strict=True):
        examples, axes = seen[0][2].shape[0], 3 if convolution else 1
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) * (examples / loss_scale)
        call = Call(_by_example(x, examples, axes), _by_example(grad, examples, axes))
        captures.setdefault(name, []).append(call)
    return loss, aux, grads, captures


def _with_autograd(loss_fn: LossFn, params: Tree) -> tuple[Tensor, Tree, Tree, _Seen, list[Tensor]]:
    """One pass, which makes each probe when it reaches the layer."""
    flat, build = tree.flatten(params)
    weights = [leaf.detach().requires_grad_() for leaf in flat]
    seen: _Seen = []
    probes = []

    def tap(name: str, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        seen.append((name, isinstance(layer, nn.Conv2d), x.detach()))
        probes.append(output.new_zeros(()).expand_as(output).requires_grad_())
        return output + probes[-1]

    with torch.enable_grad():
        loss, aux = loss_fn(build(weights), tap)
    found = torch.autograd.grad(loss, weights + probes, materialize_grads=True)
    aux = tree.map(Tensor.detach, aux)
    return loss.detach(), aux, build(found[: len(flat)]), seen, list(found[len(flat) :])


def _with_transforms(
    loss_fn: LossFn, params: Tree
) -> tuple[Tensor, Tree, Tree, _Seen, list[Tensor]]:
    """torch.func needs the probes beforehand. The compiler removes the pass that finds them."""
    layers, zeros = [], []

    def measure(name: str, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        layers.append((name, isinstance(layer, nn.Conv2d)))
        zeros.append(torch.zeros(output.shape, dtype=output.dtype, device=output.device))
        return output

    loss_fn(params, measure)

    def probed(at: tuple[Tree, list[Tensor]]) -> tuple[Tensor, Tree]:
        inputs: list[Tensor] = []

        def tap(name: str, layer: nn.Module, x: Tensor, output: Tensor) -> Tensor:
            inputs.append(x)
            return output + at[1][len(inputs) - 1]

        loss, aux = loss_fn(at[0], tap)
        return loss, (aux, inputs)

    loss, (aux, inputs), (grads, probe_grads) = tree.value_and_grad(probed, (params, zeros))
    seen = [(name, kind, x) for (name, kind), x in zip(layers, inputs, strict=True)]
    return loss, aux, grads, seen, probe_grads


def _by_example(tensor: Tensor, examples: int, axes: int) -> Tensor:
    item = tensor.shape[-axes:]
    rows = tensor.reshape(-1, *item)
    if missing := -rows.shape[0] % examples:  # The layer works on something else, such as a table.
        rows = torch.cat([rows, rows.new_zeros(missing, *item)])
    return rows.reshape(examples, -1, *item)
