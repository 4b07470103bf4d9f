"""From an `nn.Module` to a stateless function, and back."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .. import random
from .._leaves import Leaves
from .._tracing import is_plain_eager
from .._types import Key, Weights
from ._keyed import Call, Tap, keyed


class Apply(Protocol):
    """A model's forward pass, which changes none of its arguments.

    Args:
        x: Images in [0, 1], N×C×H×W.
        train: Use batch statistics and dropout, and return updated running statistics.
        key: One key, or one for each example. Training needs it if the model draws at random.
        tap: Sees, and may replace, the output of each linear and 2-D convolution layer in a
            training pass.

    Returns:
        The logits and the new buffers.
    """

    def __call__(
        self,
        params: Weights,
        buffers: Weights,
        x: Tensor,
        *,
        train: bool = False,
        key: Key | None = None,
        tap: Tap | None = None,
    ) -> tuple[Tensor, Weights]: ...


class Model(NamedTuple):
    """A model as data and a pure function.

    Attributes:
        params: The trainable parameters. Tied ones appear once, under their first name.
        buffers: Everything else, frozen parameters included, so that those get no update,
            decay, noise or optimiser state.
    """

    params: Weights
    buffers: Weights
    apply: Apply


def functional(module: nn.Module) -> Model:
    """Turn a module into `(params, buffers, apply)`. The module is left as it was.

    Dropout and stochastic depth draw from `key`. Any other randomness, such as a layer that
    calls `torch.rand`, comes from the global generator: eager calls on the CPU fork and seed
    it from `key`, and elsewhere the caller does, with `random.forked`.
    """
    tensors = {name: t.detach().clone() for name, t in _named_tensors(module)}
    trainable = {name for name, p in module.named_parameters() if p.requires_grad}
    updated = [name for name, _ in module.named_buffers()]
    # One copy for each mode, because switching modes would be a side effect under compile.
    training, inference = _Shell(module, train=True), _Shell(module, train=False)

    def apply(
        params: Weights,
        buffers: Weights,
        x: Tensor,
        *,
        train: bool = False,
        key: Key | None = None,
        tap: Tap | None = None,
    ) -> tuple[Tensor, Weights]:
        weights = {**params, **buffers}
        if not train:
            return inference.run(weights, x, key, None), buffers
        # Batch norm writes its statistics in place, so it gets copies.
        weights.update(_copies({name: buffers[name] for name in updated}))
        logits = training.run(weights, x, key, tap)
        return logits, {name: weights[name] for name in buffers}

    return Model(
        {name: t for name, t in tensors.items() if name in trainable},
        {name: t for name, t in tensors.items() if name not in trainable},
        apply,
    )


def to_module(module: nn.Module, params: Weights, buffers: Weights) -> nn.Module:
    """A copy of `module` that holds these weights: the way back from `functional`."""
    weights = {**params, **buffers}
    replacements: dict[int, Any] = {}
    for name, old in _named_tensors(module):
        new = weights[name].detach().clone(memory_format=torch.contiguous_format)
        is_parameter = isinstance(old, nn.Parameter)
        replacements[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
    return copy.deepcopy(module, replacements)


class _Shell:
    """A module's structure in one mode, into which weights are put for the length of a call."""

    def __init__(self, module: nn.Module, *, train: bool) -> None:
        # Sharing the original's tensors costs no memory, and they are never read or written.
        shared: dict[int, Any] = {id(t): t for _, t in _named_tensors(module)}
        self.module = copy.deepcopy(module, shared)
        self.call = Call()
        names = {id(t): name for name, t in _named_tensors(self.module)}
        self.slots: list[tuple[dict[str, Any], str, str]] = []
        for path, layer in list(self.module.named_modules()):
            for name, child in list(layer._modules.items()):
                if child is not None and (replacement := keyed(child, self.call)):
                    setattr(layer, name, replacement)
            if train and isinstance(layer, (nn.Linear, nn.Conv2d)):
                layer.forward = partial(_tapped, self.call, path, layer, layer.forward)  # type: ignore[method-assign]
            if not train and type(layer) is nn.BatchNorm2d and layer.affine:
                layer.forward = partial(_normalized, layer, layer.forward)  # type: ignore[method-assign]
            for table in (layer._parameters, layer._buffers):
                self.slots += [(table, k, names[id(t)]) for k, t in table.items() if t is not None]
        self.module.train(train)

    def run(self, weights: Weights, x: Tensor, key: Key | None, tap: Tap | None) -> Tensor:
        """Call the module. Buffers that it assigns anew are written back to `weights`."""
        self.call.key, self.call.draws, self.call.tap = key, 0, tap
        try:
            if not is_plain_eager():
                return torch.func.functional_call(self.module, weights, (x,))
            with random.forked(key) if key is not None and key.is_cpu else nullcontext():
                return self._swap_and_call(weights, x)
        finally:
            self.call.key, self.call.draws, self.call.tap = None, 0, None

    def _swap_and_call(self, weights: Weights, x: Tensor) -> Tensor:
        """`functional_call`, less the search for names and ties that it repeats at every call."""
        originals = [table[attribute] for table, attribute, _ in self.slots]
        try:
            for table, attribute, name in self.slots:
                table[attribute] = weights[name]
            logits = self.module(x)
            weights.update({name: table[attribute] for table, attribute, name in self.slots})
            return logits
        finally:
            for (table, attribute, _), original in zip(self.slots, originals, strict=True):
                table[attribute] = original


def _tapped(call: Call, name: str, layer: nn.Module, forward: Any, x: Tensor) -> Tensor:
    output = forward(x)
    return output if call.tap is None else call.tap(name, layer, x, output)


def _normalized(layer: nn.BatchNorm2d, forward: Any, x: Tensor) -> Tensor:
    """Batch norm in inference. Under eager vmap, torch's takes five passes over `x`, not one."""
    mean, variance = layer.running_mean, layer.running_var
    if torch.compiler.is_compiling() or is_plain_eager() or mean is None or variance is None:
        return forward(x)
    scale = layer.weight * (variance + layer.eps).rsqrt()
    shift = layer.bias - mean * scale
    return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


def _copies(tensors: Weights) -> Weights:
    copies: Weights = {}
    for floating in (True, False):  # A foreach kernel wants one type.
        names = [name for name, t in tensors.items() if t.is_floating_point() == floating]
        originals = Leaves([tensors[name] for name in names])
        copies.update(zip(names, originals.copy().tensors, strict=True))
    return copies


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
