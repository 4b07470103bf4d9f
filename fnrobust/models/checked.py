"""Checking a user's model before it is trained, attacked or evaluated.

A model may return its logits in any usual form, keep state between passes, or have no gradient.
`check_model` finds out which, and gives the rest of the library one plain function to call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import random
from ..errors import InputError, RunError
from ..speed.check import contrast, error_summary, is_close, norm
from ..speed.memory import is_out_of_memory
from ..tree.types import Weights
from ..words import counted
from .logits import logits_of, tensor_of
from .stateless.copies import named_tensors
from .stateless.functional import Apply, Model, ModuleApply, model_of

NO_INPUT_GRADIENT = (
    "its logits have no gradient with respect to the image, as happens when a part of it runs "
    "under torch.no_grad() or the input is detached"
)
_ZERO_GRADIENT = (
    "the gradient of its logits with respect to the image is zero although they change, as "
    "happens when it rounds its input or saturates"
)
_NO_FINITE_GRADIENT = "the gradient of its logits with respect to the image is nowhere finite"


@dataclass(frozen=True)
class CheckedModel:
    """A model that has been checked. Calling it on N images gives N×K logits, in inference mode.

    Attributes:
        model: Its functional form, whose `apply` gives such logits too.
        classes: K.
        no_gradient: Why an attack cannot follow the gradient of the input, or None if it can.
        finite: Whether that gradient was finite everywhere.
    """

    model: Model
    classes: int
    no_gradient: str | None
    finite: bool

    def __call__(self, x: Tensor) -> Tensor:
        return self.model.apply(self.model.params, self.model.buffers, x)[0]


def check_model(
    model: nn.Module | Model | Callable[[Tensor], Any],
    x: Tensor,
    *,
    train: bool = False,
    copy: bool = True,
) -> CheckedModel:
    """Find a model's logits, and check what attacks and training rely on.

    The model may return logits, an array, or something with an attribute or an entry `logits`.
    Squeezed axes are put back, and one logit z becomes [0, z]. A module is run as a copy of its
    structure if that gives its own logits and gradients, and otherwise as it is. Either way it is
    left unchanged, and shares its weights with the result unless they have to move.

    Args:
        model: A module, a function of images, or the result of `functional`.
        x: A few images, on the device and of the type in which the model is to run.
        train: Also check training mode, on all of `x`, and the gradients of the weights.
        copy: If false, run the module itself. That is quicker to set up, and does not compile.

    Raises:
        InputError: If the model cannot take the images, gives no logits, or cannot be trained.
    """
    if isinstance(model, CheckedModel):
        model = model.model
    if not (isinstance(model, Model) or callable(model)):
        raise InputError(f"The model must be a module or a function, but is {type(model)}.")
    with torch.inference_mode(False), random.forked(random.key(0, "cpu"), x.device):
        x = _with_noise(x.detach().clone())
        if isinstance(model, Model):
            model = _returning_logits(model)
        else:
            model = _functional_form(model, x, train=train, copy=copy)
        params, buffers, apply = model
        pair = _two_images(x)
        with explaining_failure(pair, train=False), torch.no_grad():
            logits, _ = apply(params, buffers, pair)
        if train:
            with explaining_failure(x, train=True), torch.no_grad():
                apply(params, buffers, x, train=True, key=random.key(0, x.device))
        no_gradient, finite = input_gradient(model, x)
        return CheckedModel(model, logits.shape[1], no_gradient, finite)


def input_gradient(model: Model, x: Tensor) -> tuple[str | None, bool]:
    """Why the model has no gradient near these images, if so, and whether it is all finite."""
    try:
        with torch.enable_grad(), random.forked(random.key(0, "cpu"), x.device):
            x = _two_images(x).requires_grad_()
            logits = tensor_of(model.apply(model.params, model.buffers, x)[0], x)
            (gradient,) = _gradients(logits, [x])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it cannot be differentiated ({type(error).__name__}: {error})", True
    if gradient is None:
        return NO_INPUT_GRADIENT, True
    finite = gradient.isfinite()
    if not finite.any():
        return _NO_FINITE_GRADIENT, False
    is_zero = not gradient[finite].any()
    # A classifier that starts at zero has no gradient yet, but then its logits do not change.
    logits_change = not torch.equal(logits[0], logits[1])
    return _ZERO_GRADIENT if is_zero and logits_change else None, bool(finite.all())


class FunctionModule(nn.Module):
    """A function of images as a module with no weights."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


@contextmanager
def explaining_failure(x: Tensor, *, train: bool) -> Iterator[None]:
    """Turn a model's failure on the images `x` into a message. Running out of memory passes."""
    try:
        yield
    except InputError as error:
        if train:
            raise InputError(f"In training mode: {error}") from None
        raise
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        if train:
            task = f"train on {counted(len(x), 'image')} at a time"
        else:
            task = f"take images of {'×'.join(map(str, x.shape[1:]))} (C×H×W)"
        raise InputError(f"The model cannot {task}: {error}") from error
    except OSError as error:  # It may be an endpoint.
        raise RunError(f"The model failed ({error_summary(error)}).") from error


def _returning_logits(model: Model) -> Model:
    if isinstance(model.apply, ModuleApply):
        return model._replace(apply=model.apply.with_logits())
    return model._replace(apply=partial(_apply_for_logits, model.apply))


def _apply_for_logits(
    apply: Apply, params: Weights, buffers: Weights, x: Tensor, **options: Any
) -> tuple[Tensor, Weights]:
    output, buffers = apply(params, buffers, x, **options)
    return logits_of(output, x), buffers


def _functional_form(
    model: Callable[[Tensor], Any], x: Tensor, *, train: bool, copy: bool
) -> Model:
    module = model if isinstance(model, nn.Module) else FunctionModule(model)
    apply = _checked_copy(module, x, train) if copy and module is model else None
    tensors = {name: _moved_to(t, x) for name, t in named_tensors(module)}
    return model_of(module, tensors, apply or ModuleApply(module, copy=False, logits=True))


def _checked_copy(module: nn.Module, x: Tensor, for_training: bool) -> ModuleApply | None:
    """An `apply` that runs a copy of the module, or None if that differs from the module."""
    own = {name: t.clone() if t.is_inference() else t for name, t in named_tensors(module)}
    trainable = {name for name, t in own.items() if for_training and t.requires_grad}
    own = {name: t if name in trainable else t.detach() for name, t in own.items()}
    # The same values in other tensors, so that a gradient which reaches the module's own is missed.
    passed = {name: t.detach().requires_grad_(name in trainable) for name, t in own.items()}
    like = next((t for t in own.values() if t.is_floating_point()), x)
    original, copied = (
        ModuleApply(module, copy=False, logits=True),
        ModuleApply(module, logits=True),
    )
    for train in (False, True) if for_training else (False,):
        images = _moved_to(x if train else _two_images(x), like)
        with explaining_failure(images, train=train):
            expected = _respond(original, own, images, train)
            if trainable:  # Whatever a pass at other weights keeps will show in the next one.
                halved = {k: t.detach() / 2 if k in trainable else t for k, t in passed.items()}
                with torch.no_grad():
                    copied(halved, {}, images, train=train, key=random.key(0, images.device))
            if _agree(_respond(copied, passed, images, train), expected):
                continue
            if not trainable:
                return None
            unused_copy = ModuleApply(module, logits=True)
            if not _agree(_respond(unused_copy, passed, images, train), expected):
                return None
        raise InputError(
            "The model keeps something that depends on its weights from one pass to the "
            "next, so it would train on stale values. Keep a cache in an attribute of a layer."
        )
    return copied


class _Response(NamedTuple):
    """What one pass gives. The gradients are the images', and then each trainable weight's."""

    logits: Tensor
    gradients: tuple[Tensor | None, ...]


def _respond(apply: ModuleApply, weights: Weights, x: Tensor, train: bool) -> _Response:
    key = random.key(0, x.device)
    trainable = [t for t in weights.values() if t.requires_grad]
    with random.forked(key, x.device), torch.enable_grad():
        x = x.detach().requires_grad_(x.is_floating_point())
        try:
            logits, _ = apply(weights, {}, x, train=train, key=key)
            return _Response(logits.detach(), _gradients(logits, [x, *trainable]))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # The caller may need no gradient, and `input_gradient` says if there is none.
            with torch.no_grad():
                return _Response(apply(weights, {}, x.detach(), train=train, key=key)[0], ())


def _agree(found: _Response, expected: _Response) -> bool:
    if [g is None for g in found.gradients] != [g is None for g in expected.gradients]:
        return False
    sizes = [norm(t) for t in (expected.logits, *expected.gradients) if t is not None]
    # A GPU's kernels may add in another order each time, and some gradients are only that noise.
    noise = 1e-4 * max(sizes)
    return (
        is_close(found.logits, expected.logits, 1e-2)
        and is_close(found.gradients[:1], expected.gradients[:1], 1e-2)
        and is_close(found.gradients[1:], expected.gradients[1:], 1e-2, slack=noise)
    )


def _gradients(logits: Tensor, inputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    if not logits.requires_grad:
        return (None,) * len(inputs)
    return torch.autograd.grad(contrast(logits), inputs, allow_unused=True)


def _two_images(x: Tensor) -> Tensor:
    return _with_noise(torch.cat([x[:1], x[-1:]]).detach())


def _with_noise(x: Tensor) -> Tensor:
    """Mix noise into every second image, in place, so that blank ones give two different logits."""
    if x.is_floating_point():
        x[1::2] = (x[1::2] + random.uniform(random.key(0, x.device), x[1::2].shape)) / 2
    return x


def _moved_to(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor on the device of `like`, and of its type if both hold floats."""
    both_floats = tensor.is_floating_point() and like.is_floating_point()
    dtype = like.dtype if both_floats else tensor.dtype
    return tensor.detach().to(like.device, dtype, copy=tensor.is_inference())
