"""A module in training or inference mode, which `functional_call` runs on the weights of a pass.

`functional_call` puts the module's own weights back when the forward pass ends. A module that uses
activation checkpointing reads them again in the backward pass, so the wrapper finds out whether it
does, and then runs the backward pass under `functional_call` too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor, nn
from torch.func import functional_call

from ... import random
from ...errors import InputError
from ...speed.memory import is_out_of_memory
from ...torch_internals.tracing import active_modes, is_plain_eager
from ...tree import Leaves
from ...tree.types import Key, Weights
from ..logits import tensor_of
from ._backward import InnerGraph, attach
from ._blocks import recompute_blocks
from ._layers import PassOptions, PassState, wrap_layers
from .copies import empty_like_parameter, places_of
from .sync_norm import SyncedNorm

T = TypeVar("T")


class PassResult(NamedTuple):
    """What the module returned, the features that were asked for, and the buffers afterwards."""

    output: Any
    features: Tensor | None
    buffers: Weights


class _Scope(nn.Module):
    """Lets `functional_call` run any function, such as a backward pass, while it holds weights.

    It also lets it take TorchScript, which it refuses only as the outermost module.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __call__(self, work: Callable[[], T]) -> T:
        return work()


class Wrapper(ABC):
    """Runs a module on other weights, and leaves nothing of the pass behind.

    Args:
        lock: Held during a pass, since `functional_call` puts the weights into the module itself.
        checkpoint: Recompute each block's activations in the backward pass.
        frozen: The names of the layers that stay in inference mode.

    Attributes:
        recomputes: Whether the backward pass reads the module again, as activation checkpointing
            does. It is None until a pass with gradients has shown it.
        writes_buffers: Whether a pass changes buffers. It is None until one has shown it.
    """

    def __init__(
        self, module: nn.Module, lock: Any, *, train: bool, checkpoint: bool, frozen: list[str]
    ) -> None:
        self.module, self._lock, self._train, self._checkpoint = module, lock, train, checkpoint
        self._frozen = [layer for name, layer in module.named_modules() if name in frozen]
        self._scope = _Scope(module)
        self._places = {f"module.{place}": name for place, name in places_of(module).items()}
        self._buffer_names = [name for name, _ in module.named_buffers()]
        self._state = PassState()
        self.recomputes: bool | None = True if checkpoint else None
        self.writes_buffers: bool | None = True if train else None

    def run(self, weights: Weights, x: Tensor, options: PassOptions) -> PassResult:
        with self._lock:
            if self.recomputes is False or not is_plain_eager() or not _needs_grad(weights, x):
                return self._forward(weights, x, options)
            if self.recomputes is None:
                self.recomputes = self._backward_reads_weights(weights, x, options.key)
            if self.recomputes:
                return self._forward_for_recomputing(weights, x, options)
            return self._forward(weights, x, options)

    @abstractmethod
    def _with_weights(self, weights: Weights, work: Callable[[], T]) -> tuple[T, Weights]:
        """`work()` and the buffers after it, while the module is in its mode with these weights."""

    def _recording_parameters(self) -> AbstractContextManager[dict[int, Tensor]]:
        """Collects, by identity, the parameters that a pass uses but was not given."""
        return nullcontext({})

    def _functional_call(self, weights: Weights, work: Callable[[], T]) -> tuple[T, Weights]:
        # Every place of a tied weight is named, which spares torch a search at each call.
        placed = {place: weights[name] for place, name in self._places.items()}
        result = functional_call(self._scope, placed, (work,), tie_weights=False)
        # If the module assigned a new tensor to a buffer, `placed` now has that one.
        return result, {name: placed[f"module.{name}"] for name in self._buffer_names}

    def _set_up(self) -> None:
        """Put the module into its mode, and give its layers their keyed `forward`."""
        wrap_layers(self.module, self._state, train=self._train)
        if self._checkpoint and not recompute_blocks(self.module):
            raise InputError(
                "Activations are recomputed block by block, and this model has no blocks: "
                "nothing in it is a Sequential or a ModuleList of several layers."
            )
        with suppress(NotImplementedError):  # An exported program has only the mode of its trace.
            # Some modules clear their caches in `train(True)`.
            self.module.train(True).train(self._train)
        for layer in self._frozen:
            layer.training = False

    def _with_copied_buffers(self, weights: Weights) -> Weights:
        """Batch norm writes its statistics in place, and the caller's must stay as they are."""
        by_type: dict[torch.dtype, list[str]] = {}
        for name in self._buffer_names:  # One kernel copies all the tensors of a type.
            by_type.setdefault(weights[name].dtype, []).append(name)
        result = dict(weights)
        for names in by_type.values():
            copies = Leaves([weights[name] for name in names]).copy().tensors
            result.update(zip(names, copies, strict=True))
        return result

    def _forward(self, weights: Weights, x: Tensor, options: PassOptions) -> PassResult:
        own = weights if self.writes_buffers is False else self._with_copied_buffers(weights)

        def forward() -> Any:
            with _seeded(options.key):
                return self.module(x.clone())  # A model may normalise in place.

        self._state.begin(options)
        try:
            output, buffers = self._with_weights(own, forward)
            result = PassResult(output, self._state.features, buffers)
        finally:
            self._state.end()
        if self.writes_buffers is None and is_plain_eager():
            unchanged = (torch.equal(own[name], weights[name]) for name in self._buffer_names)
            self.writes_buffers = not all(unchanged)
        return result

    def _backward_reads_weights(self, weights: Weights, x: Tensor, key: Key | None) -> bool | None:
        """Whether a backward pass fails when the module is empty. None if that cannot be told."""
        weights = {name: _leaf(t) if t.requires_grad else t for name, t in weights.items()}
        x = _leaf(x) if x.is_floating_point() else x
        leaves = [t for t in (x, *weights.values()) if t.requires_grad]
        with random.forked(random.key(0, "cpu"), x.device):
            try:
                output = self._forward(weights, x, PassOptions(key)).output
                parts = [t for t in optree.tree_leaves(output) if not isinstance(t, int | float)]
                tensors = [tensor_of(part, x) for part in parts]
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                # If the module is faulty, the real pass will say why. If it is known to run,
                # then it only cannot give x a gradient, and there is nothing to recompute.
                is_known_to_run = self.writes_buffers is not None
                return False if is_known_to_run else None
            totals = [t.sum() for t in tensors if t.requires_grad]
            if not totals:
                return None
            empty = {name: empty_like_parameter(t) for name, t in weights.items()}
            backward = partial(torch.autograd.grad, totals, leaves, allow_unused=True)
            try:
                self._functional_call(empty, backward)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return True
        return False

    def _forward_for_recomputing(
        self, weights: Weights, x: Tensor, options: PassOptions
    ) -> PassResult:
        """A pass on a graph of its own, whose backward pass runs with these weights again."""
        if options.tap is not None:
            raise InputError("K-FAC and EKFAC cannot be used with activation checkpointing.")
        trained = {name: t for name, t in weights.items() if t.requires_grad}
        weights = {**weights, **{name: _leaf(t) for name, t in trained.items()}}
        # A reentrant block whose input needs no gradient would give none for its weights.
        inner_x = _leaf(x)
        options = PassOptions(options.key, features=options.features, draws={})
        with self._recording_parameters() as other_parameters:
            output, features, buffers = self._forward(weights, inner_x, options)
        synced = next((mode for mode in active_modes() if isinstance(mode, SyncedNorm)), None)
        graph = InnerGraph(
            outputs=[tensor_of(output, x), features],
            leaves=[inner_x, *(weights[name] for name in trained)],
            other_parameters=list(other_parameters.values()),
            run_backward=partial(self._run_backward, weights, options, synced),
        )
        output, features = attach(graph, [x, *trained.values()])
        return PassResult(output, features, buffers)

    def _run_backward(
        self,
        weights: Weights,
        options: PassOptions,
        synced: SyncedNorm | None,
        backward: Callable[[], None],
    ) -> None:
        """Run `backward` with the module as the pass found it. What it writes is thrown away."""

        def work() -> None:
            if synced is not None:
                for layer in self.module.modules():
                    vars(layer)["forward"] = partial(_call_within, synced, layer.forward)
            backward()

        if self.writes_buffers:
            weights = self._with_copied_buffers(weights)
        with self._lock:
            self._state.begin(PassOptions(options.key, draws=options.draws, repeating=True))
            try:
                self._with_weights(weights, work)
            finally:
                self._state.end()


def _seeded(key: Key | None) -> AbstractContextManager[Any]:
    """For layers that draw from torch's global generator. Only a CPU can be seeded at no cost."""
    if key is not None and is_plain_eager() and key.is_cpu:
        return random.forked(key)
    return nullcontext()


def _call_within(mode: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer under a mode of the forward pass, which the backward pass has left."""
    with nullcontext() if mode in active_modes() else mode:
        return forward(*args, **kwargs)


def _needs_grad(weights: Weights, x: Tensor) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in (x, *weights.values()))


def _leaf(t: Tensor) -> Tensor:
    return t.detach().requires_grad_()
