"""Copying modules that `copy.deepcopy` refuses, or copies only in part."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...torch_internals.tracing import tensor_tables

Slot = tuple[dict[str, Any], str, str]
"""A layer's table of parameters or buffers, a key in it, and the tensor's name in the module."""


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and then the buffers. Tied ones come once, under their first name."""
    yield from module.named_parameters()
    yield from module.named_buffers()


def slots_of(module: nn.Module) -> list[Slot]:
    """Every place that holds one of the module's tensors."""
    names = {id(t): name for name, t in named_tensors(module)}
    tables = [table for layer in module.modules() for table in tensor_tables(layer)]
    return [(table, k, names[id(t)]) for table in tables for k, t in table.items() if t is not None]


def copy_with(module: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """A deep copy, in which each parameter and buffer is `replace(name, tensor)`.

    Hooks and other functions that close over a part of the module get that part's copy.
    """
    new = {name: replace(name, t) for name, t in named_tensors(module)}
    memo: dict[int, Any] = {id(t): new[name] for name, t in named_tensors(module)}
    with _Detaching():
        copied = copy.deepcopy(module, memo)
    made = [each for key, each in memo.items() if key != id(memo)]
    for each in made:
        _rebind_within(each, memo)
    for table, key, name in slots_of(copied):  # TorchScript copies its tensors in its own way.
        table[key] = new[name]
    return copied


class _Detaching(TorchFunctionMode):
    """Lets a tensor with a graph be copied, such as a kept activation or a normalised weight."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _rebind_within(holder: Any, memo: dict[int, Any]) -> None:
    table = holder if isinstance(holder, (dict, list)) else getattr(holder, "__dict__", None)
    if isinstance(table, (dict, list)):
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if callable(value) and (rebound := _rebound(value, memo)) is not value:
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
    cells = list(value.__closure__ or ())
    for i, cell in enumerate(cells):
        with suppress(ValueError):  # A cell may be empty.
            if (content := _rebound(cell.cell_contents, memo)) is not cell.cell_contents:
                cells[i] = CellType(content)
    defaults = tuple(_rebound(default, memo) for default in value.__defaults__ or ())
    before = (*(value.__closure__ or ()), *(value.__defaults__ or ()))
    if any(new is not old for new, old in zip((*cells, *defaults), before, strict=True)):
        new = FunctionType(value.__code__, value.__globals__, None, defaults, tuple(cells))
        new.__kwdefaults__, new.__dict__ = value.__kwdefaults__, dict(value.__dict__)
        memo[id(value)] = new
    return memo[id(value)]
