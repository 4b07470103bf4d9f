"""Copying modules that `copy.deepcopy` refuses, or copies only in part."""

import copy
from collections.abc import Callable, Iterator
from operator import is_
from types import BuiltinMethodType, CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...torch_internals.intercept import Intercept


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and then the buffers. Tied ones come once, under their first name."""
    yield from module.named_parameters()
    yield from module.named_buffers()


def places_of(module: nn.Module) -> dict[str, str]:
    """The path of every place that holds a tensor, with that tensor's name in `named_tensors`."""
    names = {id(t): name for name, t in named_tensors(module)}
    places = {}
    for path, layer in module.named_modules():
        parameters = layer.named_parameters(path, recurse=False, remove_duplicate=False)
        buffers = layer.named_buffers(path, recurse=False, remove_duplicate=False)
        for place, tensor in (*parameters, *buffers):
            places[place] = names[id(tensor)]
    return places


def empty_like_parameter(tensor: Tensor) -> Tensor:
    """A tensor of the same type with no entries, which is a `Parameter` if this is."""
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def copy_with(module: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """A deep copy, in which each parameter and buffer is `replace(name, tensor)`.

    Hooks and other functions that close over a part of the module get that part's copy.
    """
    new = {name: replace(name, t) for name, t in named_tensors(module)}
    memo: dict[int, Any] = {id(t): new[name] for name, t in named_tensors(module)}
    with Intercept(_copy_without_graph):
        copied = copy.deepcopy(module, memo)
    # Deepcopy keeps the originals alive in a list, under the identity of the memo itself.
    for made in [each for key, each in memo.items() if key != id(memo)]:
        _rebind_functions_in(made, memo)
    layers = dict(copied.named_modules())
    for place, name in places_of(copied).items():
        path, _, attribute = place.rpartition(".")
        if getattr(layers[path], attribute) is not new[name]:  # TorchScript copies in its own way.
            setattr(layers[path], attribute, new[name])
    return copied


def _copy_without_graph(func: Any, args: Any, kwargs: Any) -> Any:
    """Deepcopy refuses a tensor with a graph, such as a kept activation or a normalised weight."""
    if func is Tensor.__deepcopy__ and not args[0].is_leaf:
        return args[0].detach().clone()
    return func(*args, **kwargs)


def _rebind_functions_in(holder: Any, memo: dict[int, Any]) -> None:
    """Deepcopy leaves functions as they are, so those of a copy would still use the original."""
    table = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", None)
    if not isinstance(table, dict | list):
        return
    entries = table.items() if isinstance(table, dict) else enumerate(table)
    for key, value in list(entries):
        rebound = _rebound(value, memo) if callable(value) else value
        if rebound is not value:
            table[key] = rebound


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """The copy of `value` if it has one; for a function, one that refers to the copies."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, BuiltinMethodType) and id(value.__self__) in memo:
        return getattr(memo[id(value.__self__)], value.__name__)
    if not isinstance(value, FunctionType):
        return value
    memo[id(value)] = value  # A function may refer to itself.
    old_cells, old_defaults = value.__closure__ or (), value.__defaults__ or ()
    cells = tuple(_rebound_cell(cell, memo) for cell in old_cells)
    defaults = tuple(_rebound(default, memo) for default in old_defaults)
    if all(map(is_, cells, old_cells)) and all(map(is_, defaults, old_defaults)):
        return value
    function = FunctionType(value.__code__, value.__globals__, argdefs=defaults, closure=cells)
    function.__kwdefaults__, function.__dict__ = value.__kwdefaults__, dict(value.__dict__)
    memo[id(value)] = function
    return function


def _rebound_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    try:
        content = cell.cell_contents
    except ValueError:  # It is empty.
        return cell
    rebound = _rebound(content, memo)
    return cell if rebound is content else CellType(rebound)
