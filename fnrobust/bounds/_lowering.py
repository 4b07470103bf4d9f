"""From the program that torch.export gives to the calls of a `Graph`.

The program has no operation in place, and was traced on `BATCH` images. A node may only be
something that treats each image by itself, and all alike. Then it takes any number of them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ..errors import InputError
from ..tree.types import Weights
from ._export import USE_SMOOTHING, Exported
from ._graph import Call, Computed, Weight, value_of
from ._linear import Gather, Reshape, Softmax
from ._rule import Rule, Shape
from ._table import (
    BROADCASTING,
    COPIES,
    MOVES,
    PRODUCTS,
    RULES,
    SHAPED_LIKE,
    SOFTMAXES,
    SYNONYMS,
    Operand,
    UnsupportedError,
    require,
    require_apart,
)

BATCH = 2

_KNOWN = {*RULES, *MOVES, *COPIES, *SOFTMAXES}


def lower(exported: Exported, weights: Weights, x: Tensor) -> tuple[Call, ...]:
    """The calls of a program that was exported with these weights and images."""
    program, readings = exported
    if any(spec.target is not None for spec in program.graph_signature.output_specs):
        raise InputError(f"The model changes its own state in each pass. {USE_SMOOTHING}")
    _fuse_silus(program.graph)
    logits, *read = outputs = program.graph.output_node().args[0]
    *_, image = placeholders = program.graph.find_nodes(op="placeholder")
    nodes = _needed_for(outputs)
    for node in nodes:
        if torch.Tag.nondeterministic_seeded in getattr(_source(node).target, "tags", ()):
            # Attention has this tag for the sake of its dropout, even where that is off.
            name = _name(node)
            raise _refusal(name if "attention" in name else f"{name} to draw at random")
    _check_uses(_depending_on(image, nodes), logits, read)

    lowering = _Lowering(weights, x)
    held = {**program.state_dict, **program.constants}
    # Tensors of integers are not trained, and an index must be known now.
    variables = [Weight(name) if t.is_floating_point() else t for name, t in weights.items()]
    given = iter([*variables, lowering.image])
    values: dict[fx.Node, Any] = {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        values[node] = next(given) if spec.target is None else held[spec.target].detach()
    for node in nodes:
        try:
            values[node] = lowering.value(node, values)
        except UnsupportedError as error:
            raise _refusal(f"{_name(node)} {error}") from None

    found = [value_of(values[node], weights) for node in read]
    for tensor, (method, answer) in zip(found, readings, strict=False):
        if method(tensor) != answer:
            raise InputError(f"The model branches differently in each pass. {USE_SMOOTHING}")
    calls = tuple(lowering.calls[: values[logits].index + 1])
    if any(call.name in SOFTMAXES for call in calls[:-1]):
        raise _refusal("softmax before its last operation")
    return calls


def _fuse_silus(graph: fx.Graph) -> None:
    """Many models spell SiLU as x·sigmoid(x)."""
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        for x, gate in itertools.permutations(node.args):
            if getattr(gate, "target", None) is aten.sigmoid.default and gate.args[0] is x:
                node.target, node.args = aten.silu.default, (x,)


def _check_uses(of_image: list[fx.Node], logits: fx.Node, read: list[fx.Node]) -> None:
    """Refuse what is plain from the nodes that depend on the image, naming all that lack a rule."""
    if any(node in of_image for node in read):
        raise _refusal("a branch on values that depend on the image")
    if logits not in of_image:
        raise InputError("The model's output does not depend on the image.")
    unknown = dict.fromkeys(_name(node) for node in of_image[1:] if _name(node) not in _KNOWN)
    if any("batch_norm" in name for name in unknown):
        raise _refusal("batch_norm with the batch's own statistics")
    if unknown:
        raise _refusal(", ".join(unknown))


def _refusal(use: str) -> InputError:
    return InputError(f"The model uses {use}, for which there are no bounds. {USE_SMOOTHING}")


class _Lowering:
    """The calls so far. A value is an `Operand`, a `Weight`, `Computed`, or a plain constant."""

    def __init__(self, weights: Weights, x: Tensor) -> None:
        self.weights, self.dtype, self.device = weights, x.dtype, x.device
        self.calls: list[Call] = []
        shape = tuple(x.shape[1:])
        self.image = self._append("image", Reshape, (shape,), {}, [], shape)

    def value(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """The value of an operation, for which a call is added if it depends on the image."""
        source, name = _source(node), _name(node)
        require(hasattr(source.target, "tags"), "around other operations")
        args = tuple(fx.node.map_arg(source.args, values.__getitem__))
        kwargs = dict(fx.node.map_arg(source.kwargs, values.__getitem__))
        item: Any = None if node is source else node.args[1]
        function = source.target if item is None else partial(_item_of, source.target, item)

        if name in SHAPED_LIKE and isinstance(args[0], Operand):
            args = (self._zeros(args[0], source.args[0].meta["val"].dtype), *args[1:])
        operands = _among((args, kwargs), Operand)
        if not operands and _among((args, kwargs), (Weight, Computed)):
            return Computed(function, args, kwargs)
        if not operands:
            return function(*args, **kwargs)

        result = node.meta["val"]
        dtype = getattr(result, "dtype", None)
        require(dtype in (torch.float32, torch.float64), f"in {dtype}")
        require_apart(result.shape[:1] == (BATCH,))
        shape = tuple(result.shape[1:])
        if name in COPIES:
            return args[0]
        if name in MOVES:
            return self._move(function, args, kwargs, shape)
        if name in SOFTMAXES:
            require_apart(len(shape) == 1 and args[1] in (1, -1))
            softmax = partial(SOFTMAXES[name], dim=1)
            return self._append(name, Softmax, (shape, softmax), {}, operands, shape)

        require(item in (None, 0), "for its indices or statistics")
        if name in BROADCASTING:
            args = tuple(self._for_one_example(each, result.ndim) for each in args)
        elif name not in PRODUCTS:
            require(len(operands) == 1 and operands[0] is args[0], "with weights from the image")
        return self._append(name, RULES[name], args, kwargs, operands, shape)

    def _append(
        self,
        name: str,
        build: Callable[..., Rule],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: list[Operand],
        shape: Shape,
    ) -> Operand:
        call = Call(name, build, args, kwargs, tuple(each.index for each in operands), shape)
        call.bind(self.weights, self.dtype)  # A builder refuses the uses that it has no rule for.
        self.calls.append(call)
        return Operand(len(self.calls) - 1, shape, self.dtype, self.device)

    def _for_one_example(self, argument: Any, ndim: int) -> Any:
        """An argument of an operation that broadcasts, without any copies for other examples."""
        if isinstance(argument, Operand):
            require_apart(argument.ndim == ndim)
        if isinstance(argument, Tensor):  # A CUDA graph could not fetch a scalar from the host.
            argument = argument.to(self.device)
        value = value_of(argument, self.weights)
        if not isinstance(value, Tensor) or value.ndim < ndim or len(value) == 1:
            return argument
        require_apart(torch.equal(value[0], value[1]))
        return Computed(torch.narrow, (argument, 0, 0, 1), {})

    def _move(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], shape: Shape
    ) -> Operand:
        """Run an operation on numbered entries, to see where it puts each."""
        require(not _among((args, kwargs), (Weight, Computed)), "on the image and weights together")
        operands = list(dict.fromkeys(_among((args, kwargs), Operand)))
        sizes = [math.prod(each.shape) for each in operands]
        numbers = torch.arange(1, BATCH * sum(sizes) + 1, dtype=torch.float64, device=self.device)
        numbered = dict(zip(operands, numbers.view(BATCH, -1).split(sizes, 1), strict=True))

        args, kwargs = fx.node.map_aggregate((args, kwargs), _in_float64)
        fill = _run(function, args, kwargs, lambda x: self._zeros(x, torch.float64))
        moved = _run(
            function, args, kwargs, lambda x: numbered[x].reshape(-1, *x.shape).contiguous()
        )
        require(bool(fill.isfinite().all()), "with a value that is not finite")
        index, second = (moved - fill).long()
        require_apart(torch.equal(second, index + sum(sizes) * (index > 0)))
        require_apart(torch.equal(fill[0], fill[1]))

        is_in_order = torch.equal(index.flatten(), numbers[: sum(sizes)].long())
        if is_in_order and len(operands) == 1:
            if operands[0].shape == shape:
                return operands[0]
            return self._append("reshape", Reshape, (shape,), {}, operands, shape)
        used = index[index > 0]
        offset = fill[0] if fill.any() else None
        repeats = len(used.unique()) < len(used)
        arguments = index.contiguous(), offset, repeats
        return self._append("gather", Gather, arguments, {}, operands, shape)

    def _zeros(self, like: Operand, dtype: torch.dtype) -> Tensor:
        return torch.zeros(BATCH, *like.shape, dtype=dtype, device=self.device)


def _needed_for(results: list[fx.Node]) -> list[fx.Node]:
    """The operations on which `results` depend. One with several results comes as their items."""
    nodes, needed = results[0].graph.nodes, set(results)
    for node in reversed(nodes):
        if node in needed:
            needed.update(_source(node).all_input_nodes)
    return [node for node in nodes if node in needed and node.op == "call_function"]


def _depending_on(image: fx.Node, nodes: list[fx.Node]) -> list[fx.Node]:
    """The image, and those of `nodes` that its values reach."""
    reached = {image: True}
    for node in nodes:
        source = _source(node)
        args = source.args[1:] if _name(node) in SHAPED_LIKE else source.args
        if any(each in reached for each in _among((args, source.kwargs), fx.Node)):
            reached[node] = True
    return list(reached)


def _source(node: fx.Node) -> Any:
    """The node itself, or the operation from whose several results it takes one."""
    return node.args[0] if node.target is operator.getitem else node


def _name(node: fx.Node) -> str:
    """The operator's name, which keeps its namespace unless it is torch's own."""
    target = _source(node).target
    name = str(getattr(target, "overloadpacket", target)).removeprefix("aten.")
    return SYNONYMS.get(name, name)


def _item_of(function: Callable[..., Any], item: int, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)[item]


def _among(arguments: Any, kinds: Any) -> list[Any]:
    """The values of these kinds, in nested lists and dictionaries."""
    leaves: list[Any] = []
    fx.node.map_aggregate(arguments, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, kinds)]


def _run(
    function: Callable[..., Any], args: Any, kwargs: Any, stand_in: Callable[[Operand], Tensor]
) -> Any:
    """Call a function with a tensor in place of each operand."""

    def replace(value: Any) -> Any:
        return stand_in(value) if isinstance(value, Operand) else value

    args, kwargs = fx.node.map_aggregate((args, kwargs), replace)
    return function(*args, **kwargs)


def _in_float64(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value
