"""From an `nn.Module` to a stateless function, and back."""

from __future__ import annotations

from copy import copy as shallow_copy
from threading import RLock
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ... import random
from ...errors import InputError, unknown
from ...torch_internals.tracing import never_compiled
from ...tree.memory import is_out_of_memory
from ...tree.types import Key, Weights
from ..logits import logits_of
from ..statistics import frozen_norms
from .copies import copy_with, named_tensors
from .keyed import Tap
from .shell import Borrowed, Copied, Request, Response, Shell


class Apply(Protocol):
    """A model's forward pass, which changes none of its arguments.

    Args:
        x: Images in [0, 1], N×C×H×W.
        train: Use batch statistics and dropout, and return updated running statistics. Frozen
            layers hold theirs, and normalise with them.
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

    `apply` returns what the module returns; `admit` also finds the logits in that, and checks
    the result. It depends on its arguments alone, in any thread: what the module caches or
    keeps during a pass is dropped after it.

    Dropout and stochastic depth draw from `key`. Any other randomness, such as a layer that
    calls `torch.rand`, comes from the global generator: eager calls on the CPU fork and seed
    it from `key`, and elsewhere the caller does, with `random.forked`.
    """
    return model_of(module, {k: t.detach().clone() for k, t in named_tensors(module)}, Run(module))


def model_of(module: nn.Module, tensors: Weights, apply: Apply) -> Model:
    trainable = {name for name, p in module.named_parameters() if p.requires_grad}
    return Model(
        {name: t for name, t in tensors.items() if name in trainable},
        {name: t for name, t in tensors.items() if name not in trainable},
        apply,
    )


def to_module(module: nn.Module, params: Weights, buffers: Weights) -> nn.Module:
    """A copy of `module` that holds these weights: the way back from `functional`."""
    weights = {**params, **buffers}

    def replace(name: str, old: Tensor) -> Tensor:
        new = weights[name].detach().clone(memory_format=torch.contiguous_format)
        return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new

    return copy_with(module, replace)


class Run:
    """The `Apply` of a module.

    Args:
        copy: Run copies of the module's structure, as far as that works, and not the module.
        logits: Return N×K logits, and not whatever the module does.
        checkpoint: Recompute each block's activations in the backward pass.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        copy: bool = True,
        logits: bool = False,
        checkpoint: bool = False,
    ) -> None:
        self.module, self.copy, self.logits, self.checkpoint = module, copy, logits, checkpoint
        self.lock, self.held = RLock(), frozen_norms(module)
        # One for each mode, because switching modes would be a side effect under compile.
        self.inference, self.training = self._shell(train=False), self._shell(train=True)
        self.proven: set[bool] = set()

    def __call__(
        self,
        params: Weights,
        buffers: Weights,
        x: Tensor,
        *,
        train: bool = False,
        key: Key | None = None,
        tap: Tap | None = None,
        features: str | bool = False,
    ) -> tuple[Any, Weights]:
        """With `features`, a layer's name or True, the logits come in a pair with its input."""
        if key is not None:
            random.check_key(key)
        weights, request = {**params, **buffers}, Request(key, tap if train else None, features)
        shell = self.training if train else self.inference
        if torch.compiler.is_compiling() and isinstance(shell, Copied) and _traceable(shell):
            output, found, written = shell.traced(weights, x, request)
        else:
            output, found, written = _eagerly(self, train, weights, x, request)
        output = logits_of(output, x) if self.logits else output
        if features is not False:
            output = output, _checked(found, features, self.module)
        return output, {**buffers, **written} if train else buffers

    def __deepcopy__(self, memo: Any) -> Run:
        return self

    @property
    def compiles(self) -> bool:
        """Whether the compiler can follow a pass, as far as passes so far have shown."""
        shells = self.inference, self.training
        return all(isinstance(shell, Copied) and _traceable(shell) for shell in shells)

    @property
    def recomputes(self) -> bool:
        return bool(self.inference.recomputes or self.training.recomputes)

    def with_logits(self) -> Run:
        run = shallow_copy(self)
        run.logits, run.proven = True, set(self.proven)
        return run

    def checkpointed(self) -> Run:
        return Run(self.module, copy=self.copy, logits=self.logits, checkpoint=True)

    def _shell(self, *, train: bool) -> Shell:
        if self.copy:
            try:
                return Copied(
                    self.module, self.lock, train=train, checkpoint=self.checkpoint, held=self.held
                )
            except InputError:
                raise
            except Exception:  # It holds something that cannot be copied, such as a lock.
                pass
        return self.borrowed(train=train)

    def borrowed(self, *, train: bool) -> Borrowed:
        return Borrowed(self.module, train=train, checkpoint=self.checkpoint, held=self.held)


def _traceable(shell: Copied) -> bool:
    return not (shell.recomputes or shell.scripted)


@never_compiled
def _eagerly(run: Run, train: bool, weights: Weights, x: Tensor, request: Request) -> Response:
    """If a copy fails in its first pass and the module itself does not, the module takes over."""
    shell = run.training if train else run.inference
    try:
        response = shell.run(weights, x, request)
    except Exception as error:
        final = isinstance(error, InputError) or is_out_of_memory(error)
        if final or train in run.proven or isinstance(shell, Borrowed):
            raise
        shell = run.borrowed(train=train)
        try:
            response = shell.run(weights, x, request)
        except Exception:
            raise error from None
        setattr(run, "training" if train else "inference", shell)
    run.proven.add(train)
    return response


def _checked(features: Tensor | None, layer: str | bool, module: nn.Module) -> Tensor:
    if features is not None:
        return features
    if layer is True:
        raise InputError("The model has no linear or convolution layer to take features from.")
    kinds = (nn.Linear, nn.Conv2d)
    names = [k.removeprefix("model.") for k, m in module.named_modules() if isinstance(m, kinds)]
    raise unknown("layer to take features from", str(layer), set(names) - {layer})
