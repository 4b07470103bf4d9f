"""Watching which tensors a module's code computes from."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Substituting(TorchFunctionMode):
    """Replaces tensors that a module holds outside its layers, such as in a list or a closure."""

    def __init__(self, others: dict[int, Tensor]) -> None:
        super().__init__()
        self.others = others

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = {name: self._other(value) for name, value in (kwargs or {}).items()}
        return func(*self._other(args), **named)

    def _other(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._other, value))
        return self.others.get(id(value), value)


class Untouched(TorchFunctionMode):
    """Refuses to compute from some tensors."""

    def __init__(self, identities: set[int]) -> None:
        super().__init__()
        self.identities = identities

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        reads = isinstance(result, Tensor) and func is not Tensor.requires_grad_
        if reads and any(id(each) in self.identities for each in args):
            raise RuntimeError("The module reads its weights as it changes its mode.")
        return result


class Strangers(TorchFunctionMode):
    """Collects the parameters that a pass uses but was not given, as a function's are."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (*args, *(kwargs or {}).values())
        self.seen.update({id(each): each for each in given if isinstance(each, nn.Parameter)})
        return func(*args, **(kwargs or {}))
