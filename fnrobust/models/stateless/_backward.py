"""The backward pass of a model with activation checkpointing.

Such a model runs parts of its forward pass again during the backward pass. By then
`functional_call` has taken the weights out of the module. So the forward pass builds a graph of its
own, which one node joins to the caller's. That node runs the inner backward pass with the weights
back in place.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...torch_internals.intercept import Intercept
from ...torch_internals.tracing import graph_is_retained


class InnerGraph(NamedTuple):
    """The graph of one forward pass, from `leaves` to `outputs`.

    Attributes:
        other_parameters: Those that the pass used but was not given, as a closure's are. Reentrant
            checkpointing refuses `autograd.grad`, and `backward` must not change their `grad`.
        run_backward: Calls the function that it is given, while the module has the pass's weights.
    """

    outputs: list[Tensor | None]
    leaves: list[Tensor]
    other_parameters: list[Tensor]
    run_backward: Callable[[Callable[[], None]], None]


@contextmanager
def recording_parameters() -> Iterator[dict[int, Tensor]]:
    """Collects, by identity, every `Parameter` that is given to a torch function inside."""
    seen: dict[int, Tensor] = {}

    def record(func: Any, args: Any, kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, nn.Parameter):
                seen[id(value)] = value
        return func(*args, **kwargs)

    with Intercept(record):
        yield seen


def attach(graph: InnerGraph, inputs: Sequence[Tensor]) -> list[Any]:
    """The graph's outputs, as if they had been computed from `inputs` and not from its leaves."""
    differentiable = [t for t in graph.outputs if t is not None and t.requires_grad]
    if not differentiable:
        return graph.outputs
    attached = iter(_Attach.apply(graph._replace(outputs=list(differentiable)), *inputs))
    return [next(attached) if t is not None and t.requires_grad else t for t in graph.outputs]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        return tuple(output.detach().clone() for output in graph.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        graph, retain = ctx.graph, graph_is_retained()
        roots = [t for t, grad in zip(graph.outputs, grads, strict=True) if grad is not None]
        root_grads = [grad for grad in grads if grad is not None]

        backward = partial(torch.autograd.backward, roots, root_grads, retain_graph=retain)

        def inner_backward() -> None:
            with _keeping_grads(graph.other_parameters):
                if _has_reentrant_checkpoint(roots):
                    _in_new_thread(backward, roots[0].device)
                else:
                    backward()

        graph.run_backward(inner_backward)
        found = [leaf.grad for leaf in graph.leaves]
        for leaf in graph.leaves:
            leaf.grad = None
        if not retain:
            ctx.graph = None
        return None, *found


@contextmanager
def _keeping_grads(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = [t.grad for t in tensors]
    try:
        for t in tensors:
            t.grad = None
        yield
    finally:
        for t, grad in zip(tensors, before, strict=True):
            t.grad = grad


def _has_reentrant_checkpoint(outputs: Sequence[Tensor]) -> bool:
    """Whether the graph has a checkpoint that calls `backward` itself."""
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        if "Checkpoint" in node.name():
            return True
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
    return False


def _in_new_thread(backward: Callable[[], None], device: torch.device) -> None:
    """Such a checkpoint also refuses any thread that is within `autograd.grad`."""
    stream: Any = nullcontext()
    if device.type == "cuda":
        stream = torch.cuda.stream(torch.cuda.current_stream(device))

    def run() -> None:
        # The device's own thread cannot help, as it is the one that waits for this.
        with stream, torch.autograd.set_multithreading_enabled(False):
            backward()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
