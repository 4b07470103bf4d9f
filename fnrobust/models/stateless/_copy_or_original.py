"""Two ways to run a module: a copy of its structure if that works, or else the module itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ...torch_internals.intercept import Intercept
from ...tree.types import Weights
from ._backward import recording_parameters
from ._layers import PassOptions
from ._snapshot import Snapshot, preserved
from ._wrapper import PassResult, Wrapper
from .copies import copy_with, empty_like_parameter, named_tensors

T = TypeVar("T")

_ORIGINALS_LOCK = RLock()
"""One for all, since two wrappers may run the same module, or modules that share a layer."""


class Copy(Wrapper):
    """A copy of the module's structure, which stays in its mode, so that it compiles.

    Between calls its tensors are empty. So a use that escapes us fails, where it would otherwise
    give a wrong gradient.
    """

    def __init__(
        self, module: nn.Module, lock: Any, *, train: bool, checkpoint: bool, frozen: list[str]
    ) -> None:
        copy = copy_with(module, lambda name, tensor: empty_like_parameter(tensor))
        super().__init__(copy, lock, train=train, checkpoint=checkpoint, frozen=frozen)
        empty = {id(tensor) for _, tensor in named_tensors(copy)}
        with Intercept(partial(_refuse_reading, empty)):
            self._set_up()
        self._snapshot = Snapshot(copy)
        self._scripted = any(isinstance(m, torch.jit.ScriptModule) for m in copy.modules())

    @property
    def traceable(self) -> bool:
        """Whether the compiler can follow a pass, as far as passes so far have shown."""
        return not (self.recomputes or self._scripted)

    def trace(self, weights: Weights, x: Tensor, options: PassOptions) -> PassResult:
        """`run`, as the compiler can follow it."""
        if self.writes_buffers:
            weights = self._with_copied_buffers(weights)
        self._state.begin(options)
        try:
            output = functional_call(self.module, weights, (x.clone(),))
            buffers = {name: weights[name] for name in self._buffer_names}
            return PassResult(output, self._state.features, buffers)
        finally:
            self._state.end()
            self._snapshot.restore_known_changes()

    def _with_weights(self, weights: Weights, work: Callable[[], T]) -> tuple[T, Weights]:
        try:
            return self._functional_call(weights, work)
        finally:
            self._snapshot.restore()


class Original(Wrapper):
    """The user's own module, which is put back as it was after each call."""

    def __init__(
        self, module: nn.Module, *, train: bool, checkpoint: bool, frozen: list[str]
    ) -> None:
        super().__init__(module, _ORIGINALS_LOCK, train=train, checkpoint=checkpoint, frozen=frozen)
        self._originals = dict(named_tensors(module))
        # A layer with a `train` of its own may write to its weights there, as in merging LoRA.
        switching = [m for m in module.modules() if type(m).train is not nn.Module.train]
        owned = {id(p) for layer in switching for p in layer.parameters(recurse=False)}
        self._written_by_train = [name for name, t in self._originals.items() if id(t) in owned]

    def _with_weights(self, weights: Weights, work: Callable[[], T]) -> tuple[T, Weights]:
        weights = {**weights, **{name: weights[name].clone() for name in self._written_by_train}}
        replacements = {
            id(original): weights[name]
            for name, original in self._originals.items()
            if weights[name] is not original
        }

        def set_up_and_work() -> T:
            self._set_up()
            with Intercept(partial(_substitute, replacements)) if replacements else nullcontext():
                return work()

        with preserved(self.module):
            return self._functional_call(weights, set_up_and_work)

    def _recording_parameters(self) -> AbstractContextManager[dict[int, Tensor]]:
        return recording_parameters()  # The module may only wrap a function of the user's.


def _refuse_reading(identities: set[int], func: Any, args: Any, kwargs: Any) -> Any:
    """Fail if `train` computes from the copy's empty weights, as one that merges LoRA does.

    That would otherwise go unnoticed, and the merge would be lost.
    """
    result = func(*args, **kwargs)
    computes = isinstance(result, Tensor) and func is not Tensor.requires_grad_
    if computes and any(id(each) in identities for each in args):
        raise RuntimeError("The module reads its weights as it changes its mode.")
    return result


def _substitute(replacements: dict[int, Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    """Replace weights that the module also holds in a list or a closure.

    `functional_call` reaches only registered ones, so the others would stay the originals.
    """
    replaced = partial(_replaced, replacements)
    return func(*replaced(args), **{name: replaced(value) for name, value in kwargs.items()})


def _replaced(replacements: dict[int, Tensor], value: Any) -> Any:
    """Not a closure, which would refer to itself and so keep the weights of every pass."""
    if type(value) in (list, tuple):
        return type(value)(_replaced(replacements, each) for each in value)
    return replacements.get(id(value), value)
