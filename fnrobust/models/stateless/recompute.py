"""Activation checkpointing: a part of the forward pass is run again during the backward pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from ...torch_internals.tracing import graph_is_retained

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def bridge(
    outputs: Sequence[Tensor],
    leaves: Sequence[Tensor],
    inputs: Sequence[Tensor],
    again: Callable[[], AbstractContextManager[Any]],
    spared: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """`outputs`, which were computed from `leaves`, as if they had been computed from `inputs`.

    Their backward pass runs within `again()`, which gives the module the weights of this pass
    once more. It is a call of `backward`, as reentrant checkpointing refuses `autograd.grad`.
    The `grad` of the `spared` tensors is left as it was.
    """
    return _Bridge.apply((outputs, leaves, again, spared), *inputs)


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.inner = inner
        ctx.set_materialize_grads(False)
        return tuple(output.detach().clone() for output in inner[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs, leaves, again, spared = ctx.inner
        used = [(o, g) for o, g in zip(outputs, grads, strict=True) if g is not None]
        retain = graph_is_retained()
        roots = [output for output, _ in used]
        backward = partial(torch.autograd.backward, roots, [grad for _, grad in used], retain)
        with again(), _sparing(spared):
            _in_new_thread(backward, roots[0]) if _is_reentrant(roots) else backward()
        found = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        ctx.inner = ctx.inner if retain else None
        return None, *found


@contextmanager
def _sparing(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = [t.grad for t in tensors]
    try:
        for t in tensors:
            t.grad = None
        yield
    finally:
        for t, grad in zip(tensors, before, strict=True):
            t.grad = grad


def _is_reentrant(outputs: Sequence[Tensor]) -> bool:
    """Whether the graph has a checkpoint that calls `backward` itself."""
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False


def _in_new_thread(backward: Callable[[], None], like: Tensor) -> None:
    """Such a checkpoint also refuses any thread that is within `autograd.grad`."""
    stream = torch.cuda.stream(torch.cuda.current_stream(like.device)) if like.is_cuda else None

    def run() -> None:
        # The device's own thread cannot help, as it is the one that waits for this.
        with stream or nullcontext(), torch.autograd.set_multithreading_enabled(False):
            backward()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def recompute_blocks(module: nn.Module) -> int:
    """Make each block keep only its input for the backward pass. Returns how many there are.

    A block is a compound item of a `Sequential` or `ModuleList`. A `Sequential` of n plain
    layers is cut into about √n blocks.
    """
    count = 0
    for layer in _blocks(module):
        if _is_plain_sequence(layer) and len(runs := _runs(layer)) > 1:
            layer.forward, count = partial(_in_runs, runs), count + len(runs)
        elif layer is not module:
            layer.forward, count = partial(_checkpointed, layer.forward), count + 1
    return count


def _blocks(layer: nn.Module, item: bool = False) -> Iterator[nn.Module]:
    children = [child for child in layer.children() if _is_compound(child)]
    inner = [block for child in children for block in _blocks(child, type(layer) in _CONTAINERS)]
    callable_ = not isinstance(layer, (nn.ModuleList, nn.ModuleDict))
    # A stage of several blocks is looked into. A block with a short sequence inside stays whole.
    if item and callable_ and sum(not _is_plain_sequence(block) for block in inner) < 2:
        yield layer
    elif inner:
        yield from inner
    elif _is_plain_sequence(layer) and len(_runs(layer)) > 1:
        yield layer


def _is_compound(layer: nn.Module) -> bool:
    scripted = isinstance(layer, torch.jit.ScriptModule)
    return not scripted and sum(map(_has_weights, layer.modules())) > 1


def _has_weights(layer: nn.Module) -> bool:
    return next(layer.parameters(recurse=False), None) is not None


def _is_plain_sequence(layer: nn.Module) -> bool:
    plain = type(layer).forward is nn.Sequential.forward
    return plain and not any(map(_is_compound, layer.children()))


def _runs(sequence: Any) -> list[list[nn.Module]]:
    """Each run starts with a product, since an activation may overwrite its input."""
    layers = list(sequence)
    starts = [i for i, layer in enumerate(layers) if isinstance(layer, (nn.Conv2d, nn.Linear))]
    stride = max(math.isqrt(len(starts)), 2)
    cuts = [*starts[::stride], len(layers)]
    return [layers[a:b] for a, b in pairwise([0, *cuts[1:]] if starts else [])]


def _in_runs(runs: list[list[nn.Module]], x: Tensor) -> Tensor:
    for run in runs:
        x = _checkpointed(partial(_through, run), x)
    return x


def _through(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _checkpointed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
