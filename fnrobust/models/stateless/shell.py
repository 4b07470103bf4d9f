"""A module in one mode, into which weights are put for the length of a call."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from threading import RLock
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from ... import random
from ...errors import InputError
from ...torch_internals.tracing import active_modes, is_plain_eager
from ...tree import Leaves
from ...tree.memory import is_out_of_memory
from ...tree.types import Key, Weights
from ..logits import tensor_of
from .copies import Slot, copy_with, named_tensors, slots_of
from .kept import Snapshot
from .keyed import Call, Tap, reroute
from .modes import Strangers, Substituting, Untouched
from .recompute import bridge, recompute_blocks
from .sync_norm import SyncedNorm

_LENDING = RLock()
"""Held while any user's own module has other weights in it."""


class Request(NamedTuple):
    """What a pass is given besides weights and images. See `Call`."""

    key: Key | None
    tap: Tap | None
    watched: str | bool


class Response(NamedTuple):
    """What the module returned, the watched features, and the buffers after the pass."""

    output: Any
    features: Tensor | None
    buffers: Weights


class Shell:
    """Runs a module on other weights, and leaves nothing of the pass behind.

    Attributes:
        held: The layers that stay in inference mode.
        recomputes: Whether the backward pass reads the module again, as activation checkpointing
            does. It is None until a pass with gradients has shown it.
    """

    def __init__(
        self, module: nn.Module, lock: Any, *, train: bool, checkpoint: bool, held: Sequence[str]
    ) -> None:
        self.module, self.lock, self.train, self.checkpoint = module, lock, train, checkpoint
        self.held = [layer for name, layer in module.named_modules() if name in held]
        self.call, self.slots = Call(), slots_of(module)
        self.buffers = [name for name, _ in module.named_buffers()]
        self.recomputes: bool | None = checkpoint or None
        self.writes: bool | None = train or None

    def run(self, weights: Weights, x: Tensor, request: Request) -> Response:
        with self.lock:
            if not is_plain_eager():
                return self._pass(weights, x, request)
            if self.recomputes is False or not _wants_gradient(weights, x):
                return self._pass(weights, x, request)
            if self.recomputes is None:
                self.recomputes = self._reads_again(weights, x, request.key)
            return (self._bridged if self.recomputes else self._pass)(weights, x, request)

    def holding(self, weights: Weights) -> Any:
        """A context in which the module is in its mode and has these weights."""
        raise NotImplementedError

    def _arrange(self) -> None:
        reroute(self.module, self.call, train=self.train)
        if self.checkpoint and not recompute_blocks(self.module):
            raise InputError(
                "Activations are recomputed block by block, and this model has no blocks: "
                "nothing in it is a Sequential or a ModuleList of several layers."
            )
        with suppress(NotImplementedError):  # An exported program has only the mode of its trace.
            self.module.train(True).train(self.train)  # Some empty their caches on the way.
        for layer in self.held:
            layer.training = False

    def _pass(
        self, weights: Weights, x: Tensor, request: Request, numbers: dict[int, int] | None = None
    ) -> Response:
        given, key = weights, request.key
        if self.writes is not False:  # Batch norm writes its statistics in place.
            weights = {**weights, **copies({name: weights[name] for name in self.buffers})}
        seeded = key is not None and is_plain_eager() and key.is_cpu
        self.call.begin(*request, numbers)
        try:
            with self.holding(weights), random.forked(key) if seeded else nullcontext():  # type: ignore[arg-type]
                output = self.module(x.clone())  # A model may normalise in place.
                written = {name: table[attribute] for table, attribute, name in self.slots}
            response = Response(output, self.call.features, {k: written[k] for k in self.buffers})
        finally:
            self.call.begin()
        if self.writes is None and is_plain_eager():
            self.writes = not all(torch.equal(weights[k], given[k]) for k in self.buffers)
        return response

    def _reads_again(self, weights: Weights, x: Tensor, key: Key | None) -> bool | None:
        """Whether a backward pass fails when the module is empty."""
        weights = {name: _leaf(t) if t.requires_grad else t for name, t in weights.items()}
        x = _leaf(x) if x.is_floating_point() else x
        leaves = [t for t in (x, *weights.values()) if t.requires_grad]
        with random.forked(random.key(0, "cpu"), x.device):
            try:
                found = optree.tree_leaves(self._pass(weights, x, Request(key, None, False)).output)
                found = [tensor_of(each, x) for each in found if not isinstance(each, (int, float))]
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                # The real pass will say why, unless it does without x's gradient.
                return None if self.writes is None else False
            if not (totals := [t.sum() for t in found if t.requires_grad]):
                return None
            try:
                with _placed(self.slots, {name: _vacant(name, t) for name, t in weights.items()}):
                    torch.autograd.grad(totals, leaves, allow_unused=True)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return True
        return False

    def _bridged(self, weights: Weights, x: Tensor, request: Request) -> Response:
        if request.tap is not None:
            raise InputError("K-FAC and EKFAC cannot be used with activation checkpointing.")
        outer = {name: t for name, t in weights.items() if t.requires_grad}
        weights = {**weights, **{name: _leaf(t) for name, t in outer.items()}}
        # A reentrant block whose input needs no gradient would give none for its weights.
        inner, numbers = _leaf(x), dict[int, int]()
        with Strangers() if isinstance(self, Borrowed) else nullcontext() as strangers:
            output, features, buffers = self._pass(weights, inner, request, numbers)
        results = [tensor_of(output, x), *([] if features is None else [features])]
        leaves = [inner, *(weights[name] for name in outer)]
        synced = next((mode for mode in active_modes() if isinstance(mode, SyncedNorm)), None)
        again = partial(self._repeating, weights, request.key, numbers, synced)
        live = [t for t in results if t.requires_grad]
        spared = list(strangers.seen.values()) if strangers else []
        joined = iter(bridge(live, leaves, [x, *outer.values()], again, spared) if live else ())
        output, *rest = [next(joined) if t.requires_grad else t for t in results]
        return Response(output, rest[0] if rest else None, buffers)

    @contextmanager
    def _repeating(
        self, weights: Weights, key: Key | None, numbers: Any, synced: SyncedNorm | None
    ) -> Iterator[None]:
        """The module as a pass found it. What the repetition writes is thrown away."""
        scratch = copies({name: weights[name] for name in self.buffers}) if self.writes else {}
        with self.lock:
            self.call.begin(key, numbers=numbers, repeating=True)
            try:
                with self.holding({**weights, **scratch}):
                    for layer in self.module.modules() if synced is not None else ():
                        vars(layer)["forward"] = partial(_within, synced, layer.forward)
                    yield
            finally:
                self.call.begin()


class Copied(Shell):
    """A copy of the module's structure, which stays in its mode, so that it compiles.

    Between calls its tensors are empty. So a use that escapes us fails, where it would
    otherwise give a wrong gradient.
    """

    def __init__(
        self,
        module: nn.Module,
        lock: Any,
        *,
        train: bool,
        checkpoint: bool,
        held: Sequence[str] = (),
    ) -> None:
        copy = copy_with(module, _vacant)
        super().__init__(copy, lock, train=train, checkpoint=checkpoint, held=held)
        with Untouched({id(t) for _, t in named_tensors(self.module)}):
            self._arrange()
        self.kept = Snapshot(self.module)
        self.scripted = any(isinstance(m, torch.jit.ScriptModule) for m in self.module.modules())

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        try:
            with _placed(self.slots, weights):
                yield
        finally:
            self.kept.restore()

    def traced(self, weights: Weights, x: Tensor, request: Request) -> Response:
        """`run`, as the compiler can follow it."""
        if self.writes:
            weights = {**weights, **copies({name: weights[name] for name in self.buffers})}
        self.call.begin(*request)
        try:
            output = torch.func.functional_call(self.module, weights, (x.clone(),))
            return Response(output, self.call.features, {k: weights[k] for k in self.buffers})
        finally:
            self.call.begin()
            self.kept.restore_noted()


class Borrowed(Shell):
    """The user's own module, which is put back as it was after each call."""

    def __init__(
        self, module: nn.Module, *, train: bool, checkpoint: bool = False, held: Sequence[str] = ()
    ) -> None:
        super().__init__(module, _LENDING, train=train, checkpoint=checkpoint, held=held)
        self.originals = dict(named_tensors(module))
        # A layer with a `train` of its own may write to its weights there, as in merging LoRA.
        switching = [m for m in module.modules() if type(m).train is not nn.Module.train]
        owned = {id(p) for layer in switching for p in layer.parameters(recurse=False)}
        self.exposed = [name for name, t in self.originals.items() if id(t) in owned]

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        weights = {**weights, **{name: weights[name].clone() for name in self.exposed}}
        others = {id(t): weights[k] for k, t in self.originals.items() if weights[k] is not t}
        with ExitStack() as stack:
            stack.enter_context(preserved(self.module))
            stack.enter_context(_placed(self.slots, weights))
            self._arrange()
            if others:
                stack.enter_context(Substituting(others))
            yield


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its mode and its attributes back."""
    scripted = [m for m in module.modules() if isinstance(m, torch.jit.ScriptModule)]
    modes = {layer: layer.training for layer in scripted if hasattr(layer, "training")}
    snapshot = Snapshot(module)
    try:
        yield
    finally:
        snapshot.restore()
        for layer, mode in modes.items():
            layer.training = mode


def copies(tensors: Weights) -> Weights:
    groups: dict[torch.dtype, list[str]] = {}
    for name, t in tensors.items():  # A foreach kernel wants one type.
        groups.setdefault(t.dtype, []).append(name)
    result: Weights = {}
    for names in groups.values():
        result.update(zip(names, Leaves([tensors[k] for k in names]).copy().tensors, strict=True))
    return result


@contextmanager
def _placed(slots: list[Slot], weights: Weights) -> Iterator[None]:
    """As `functional_call` does, less the search for names and ties that it repeats each time."""
    before = [table[attribute] for table, attribute, _ in slots]
    try:
        for table, attribute, name in slots:
            table[attribute] = weights[name]
        yield
    finally:
        for (table, attribute, _), original in zip(slots, before, strict=True):
            table[attribute] = original


def _within(mode: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer under a mode of the first pass, which the backward pass has left."""
    with nullcontext() if mode in active_modes() else mode:
        return forward(*args, **kwargs)


def _wants_gradient(weights: Weights, x: Tensor) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in (x, *weights.values()))


def _leaf(t: Tensor) -> Tensor:
    return t.detach().requires_grad_()


def _vacant(name: str, t: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=t.dtype, device="cpu")
    return nn.Parameter(empty, t.requires_grad) if isinstance(t, nn.Parameter) else empty
