"""From an `nn.Module` to a stateless function, and back."""

from __future__ import annotations

from copy import copy as shallow_copy
from threading import RLock
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ... import random
from ...errors import InputError, unknown
from ...speed.memory import is_out_of_memory
from ...torch_internals.tracing import never_compiled
from ...tree.types import Key, Tap, Weights
from ..logits import logits_of
from ..statistics import frozen_norms
from ._copy_or_original import Copy, Original
from ._layers import PassOptions
from ._wrapper import PassResult, Wrapper
from .copies import copy_with, named_tensors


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

    `apply` returns what the module returns; `check_model` also finds the logits in that, and checks
    the result. It depends on its arguments alone, in any thread: what the module caches or
    keeps during a pass is dropped after it.

    Dropout and stochastic depth draw from `key`. Any other randomness, such as a layer that
    calls `torch.rand`, comes from the global generator: eager calls on the CPU fork and seed
    it from `key`, and elsewhere the caller does, with `random.forked`.
    """
    tensors = {name: t.detach().clone() for name, t in named_tensors(module)}
    return model_of(module, tensors, ModuleApply(module))


def model_of(module: nn.Module, tensors: Weights, apply: Apply) -> Model:
    """A model whose `tensors` are split into those that the module trains, and the rest."""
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


class ModuleApply:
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
        self.module = module
        self._copy, self._logits, self._checkpoint = copy, logits, checkpoint
        self._lock, self._frozen = RLock(), frozen_norms(module)
        # One for each mode, because switching modes would be a side effect under compile.
        self._inference, self._training = self._wrap(train=False), self._wrap(train=True)
        self._modes_that_ran: set[bool] = set()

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
        weights = {**params, **buffers}
        options = PassOptions(key, tap if train else None, features)
        wrapper = self._training if train else self._inference
        if torch.compiler.is_compiling() and isinstance(wrapper, Copy) and wrapper.traceable:
            result = wrapper.trace(weights, x, options)
        else:
            result = self._run_eagerly(train, weights, x, options)
        output = logits_of(result.output, x) if self._logits else result.output
        if features is not False:
            if result.features is None:
                raise _no_features(self.module, features)
            output = output, result.features
        return output, ({**buffers, **result.buffers} if train else buffers)

    def __deepcopy__(self, memo: Any) -> ModuleApply:
        return self  # It is a function, and its lock cannot be copied.

    @property
    def compiles(self) -> bool:
        """Whether the compiler can follow a pass, as far as passes so far have shown."""
        wrappers = self._inference, self._training
        return all(isinstance(each, Copy) and each.traceable for each in wrappers)

    @property
    def recomputes(self) -> bool:
        """Whether a pass has shown activation checkpointing."""
        return bool(self._inference.recomputes or self._training.recomputes)

    def with_logits(self) -> ModuleApply:
        other = shallow_copy(self)
        other._logits, other._modes_that_ran = True, set(self._modes_that_ran)
        return other

    def checkpointed(self) -> ModuleApply:
        return ModuleApply(self.module, copy=self._copy, logits=self._logits, checkpoint=True)

    def _wrap(self, *, train: bool) -> Wrapper:
        if not self._copy:
            return self._original(train=train)
        try:
            return Copy(
                self.module,
                self._lock,
                train=train,
                checkpoint=self._checkpoint,
                frozen=self._frozen,
            )
        except InputError:
            raise
        except Exception:  # It holds something that cannot be copied, such as a lock.
            return self._original(train=train)

    def _original(self, *, train: bool) -> Original:
        return Original(self.module, train=train, checkpoint=self._checkpoint, frozen=self._frozen)

    @never_compiled
    def _run_eagerly(
        self, train: bool, weights: Weights, x: Tensor, options: PassOptions
    ) -> PassResult:
        """If a copy fails in its first pass and the module itself does not, that takes over."""
        wrapper = self._training if train else self._inference
        try:
            result = wrapper.run(weights, x, options)
        except Exception as error:
            is_new_copy = isinstance(wrapper, Copy) and train not in self._modes_that_ran
            if not is_new_copy or isinstance(error, InputError) or is_out_of_memory(error):
                raise
            original = self._original(train=train)
            try:
                result = original.run(weights, x, options)
            except Exception:
                raise error from None
            if train:
                self._training = original
            else:
                self._inference = original
        self._modes_that_ran.add(train)
        return result


def _no_features(module: nn.Module, layer: str | bool) -> InputError:
    if layer is True:
        return InputError("The model has no linear or convolution layer to take features from.")
    kinds = (nn.Linear, nn.Conv2d)
    names = [k.removeprefix("model.") for k, m in module.named_modules() if isinstance(m, kinds)]
    return unknown("layer to take features from", str(layer), set(names) - {layer})
