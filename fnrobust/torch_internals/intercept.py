"""Standing between a model's code and torch: catching its calls, and making calls unseen."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .tracing import is_transformed


class Intercept(TorchFunctionMode):
    """Inside, each call of a torch function is `handler(func, args, kwargs)`, which makes it."""

    def __init__(self, handler: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class NativeCalls(TorchDispatchMode):
    """Calls `before(arguments)` ahead of each operator that runs while this mode is not paused.

    A `TorchFunctionMode` that pauses it is so told of the calls that it cannot see: those of
    TorchScript, of C++ extensions and of autograd itself.
    """

    supports_higher_order_operators = True

    def __init__(self, before: Callable[[Any], None]) -> None:
        super().__init__()
        self._before = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_overrides():
            self._before((args, kwargs))
            return func(*args, **(kwargs or {}))

    def pause(self) -> bool:
        """False, and nothing changes, if another mode has been entered since this one."""
        count = torch._C._len_torch_dispatch_stack()
        if count == 0 or torch._C._get_dispatch_stack_at(count - 1) is not self:
            return False
        torch._C._pop_torch_dispatch_stack(None)
        return True

    def resume(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)


@contextmanager
def compiler_off() -> Iterator[None]:
    """Inside, compiled functions run as they were written, so modes see each of their calls."""
    before = set_eval_frame(None)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        set_eval_frame(before)


def is_ordinary_autograd() -> bool:
    """Whether nothing but plain reverse-mode autograd, on or off, follows the calls made now."""
    return not (
        is_transformed()
        or torch.is_inference_mode_enabled()
        or packs_saved_tensors()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def packs_saved_tensors() -> bool:
    """Whether hooks see what autograd saves, as they do inside a checkpointed block."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def without_overrides() -> AbstractContextManager[Any]:
    """Inside, neither a `TorchFunctionMode` nor a subclass of Tensor sees a call."""
    return torch._C.DisableTorchFunction()


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Inside, a subclass of Tensor does not see the calls that are made on it."""
    return torch._C.DisableTorchFunctionSubclass()


class ValuesOnly:
    """Compute with no gradient, autocast, transform or override, whichever the caller has on.

    It is entered for each layer of a pass. `no_grad` and `contextmanager` would take as long as a
    small layer.
    """

    def __enter__(self) -> None:
        self._contexts: list[AbstractContextManager[Any]] = []
        # Some of these act as soon as they are made, so each is entered at once.
        self._enter(without_overrides())
        self._enter(torch._C._DisableAutocast())
        self._enter(torch._C._DisableFuncTorch())
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        self._grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._grad_enabled)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)

    def _enter(self, context: AbstractContextManager[Any]) -> None:
        context.__enter__()
        self._contexts.append(context)


def replace_memory(tensor: Tensor, memory: Tensor) -> None:
    """`tensor.data = memory`, also for the alias of its result that a ReLU or the like keeps."""
    tensor.data = memory
    saved = getattr(tensor.grad_fn, "_raw_saved_result", None)
    if saved is not None:
        with suppress(RuntimeError):  # A backward pass has freed it.
            saved.register_hooks(lambda _: memory, lambda packed: packed)
