"""The one way in for a user's model, whether it is to be trained, attacked or evaluated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import random
from ..errors import InputError
from ..tree.memory import is_out_of_memory
from ..tree.types import Weights
from ..words import counted
from .logits import logits_of, tensor_of
from .stateless.copies import named_tensors
from .stateless.functional import Apply, Model, Run, model_of

CUT = (
    "its logits have no gradient with respect to the image, as happens when a part of it runs "
    "under torch.no_grad() or the input is detached"
)
_FLAT = (
    "the gradient of its logits with respect to the image is zero although they change, as "
    "happens when it rounds its input or saturates"
)


class OtherChannels(InputError):
    """The model failed on the images, but takes them with this number of channels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.channels = channels

    def __str__(self) -> str:
        wanted, given = ("RGB", "grey") if self.channels == 3 else ("grey", "RGB")
        return (
            f"The model takes {wanted} images, but these are {given}. Convert them: in training, "
            f"with --set data.channels={self.channels}."
        )


@dataclass(frozen=True)
class Admitted:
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


def admit(
    model: nn.Module | Model | Callable[[Tensor], Any],
    x: Tensor,
    *,
    train: bool = False,
    copy: bool = True,
) -> Admitted:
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
    if isinstance(model, Admitted):
        model = model.model
    if not (isinstance(model, Model) or callable(model)):
        raise InputError(f"The model must be a module or a function, but is {type(model)}.")
    with torch.inference_mode(False), random.forked(random.key(0, "cpu"), x.device):
        x = _varied(x.detach().clone())
        pair = _pair(x)
        if isinstance(model, Model):
            apply = model.apply
            apply = apply.with_logits() if isinstance(apply, Run) else partial(_with_logits, apply)
            result = model._replace(apply=apply)
        else:
            module = model if isinstance(model, nn.Module) else _Function(model)
            passes = {False: pair, True: x} if train else {False: pair}
            run = _faithful(module, passes) if copy and module is model else None
            tensors = {name: _like(t, x) for name, t in named_tensors(module)}
            result = model_of(module, tensors, run or Run(module, copy=False, logits=True))
        with _explained(pair, train=False), torch.no_grad():
            logits = result.apply(result.params, result.buffers, pair)[0]
        if train:
            with _explained(x, train=True), torch.no_grad():
                result.apply(*result[:2], x, train=True, key=random.key(0, x.device))
        return Admitted(result, logits.shape[1], *input_gradient(result, x))


def count_logits(model: Callable[[Tensor], Any], x: Tensor) -> int:
    """`admit(model, x).classes`, from a single pass.

    Raises:
        OtherChannels: If the images are grey and the model takes RGB ones, or the reverse.
    """
    module = model if isinstance(model, nn.Module) else _Function(model)
    run = Run(module, copy=False, logits=True)

    def count(x: Tensor) -> int:
        forked = random.forked(random.key(0, "cpu"), x.device)
        with _explained(x, train=False), torch.no_grad(), forked:
            return run(dict(named_tensors(module)), {}, x)[0].shape[1]

    try:
        return count(x)
    except InputError as error:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise
        channels = 1 if x.shape[1] == 3 else 3
        try:
            count(x[:, :1].repeat(1, channels, 1, 1))
        except InputError:
            raise error from error.__cause__
        raise OtherChannels(channels) from error


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def _with_logits(
    apply: Apply, params: Weights, buffers: Weights, x: Tensor, **options: Any
) -> tuple[Tensor, Weights]:
    output, buffers = apply(params, buffers, x, **options)
    return logits_of(output, x), buffers


def _pair(x: Tensor) -> Tensor:
    return _varied(torch.cat([x[:1], x[-1:]]).detach())


def _varied(x: Tensor) -> Tensor:
    """Noise in every second image, so that a blank sample still shows how the logits change."""
    if x.is_floating_point():
        x[1::2] = (x[1::2] + random.uniform(random.key(0, x.device), x[1::2].shape)) / 2
    return x


def _like(t: Tensor, x: Tensor) -> Tensor:
    dtype = x.dtype if t.is_floating_point() and x.is_floating_point() else t.dtype
    return t.detach().to(x.device, dtype, copy=t.is_inference())


@contextmanager
def _explained(x: Tensor, *, train: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In training mode: {error}") if train else error from None
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        size = "×".join(map(str, x.shape[1:]))
        what = f"train on {counted(len(x), 'image')} at a time" if train else None
        raise InputError(
            f"The model cannot {what or f'take images of {size} (C×H×W)'}: {error}"
        ) from error


def _faithful(module: nn.Module, passes: dict[bool, Tensor]) -> Run | None:
    """The module's copy, if that does what the module does with the images for each mode."""
    own = {name: t.clone() if t.is_inference() else t for name, t in named_tensors(module)}
    like = next((t for t in own.values() if t.is_floating_point()), passes[False])
    names = [name for name, t in own.items() if t.requires_grad and True in passes]
    own = {name: t if name in names else t.detach() for name, t in own.items()}
    given = {name: t.detach().requires_grad_(name in names) for name, t in own.items()}
    itself, copied = Run(module, copy=False, logits=True), Run(module, logits=True)
    for train, images in passes.items():
        x = _like(images, like)
        with _explained(x, train=train):
            expected = _response(itself, own, x, train)
            if names:  # What a pass at other weights keeps would show in the next one.
                other = {k: t.detach() * 0.5 if k in names else t for k, t in given.items()}
                with torch.no_grad():
                    copied(other, {}, x, train=train, key=random.key(0, x.device))
            if _agree(expected, _response(copied, given, x, train)):
                continue
            kept = names and _agree(expected, _response(Run(module, logits=True), given, x, train))
        if kept:
            raise InputError(
                "The model keeps something that depends on its weights from one pass to the "
                "next, so it would train on stale values. Keep a cache in an attribute of a layer."
            )
        return None
    return copied


def _response(run: Run, weights: Weights, x: Tensor, train: bool) -> list[Tensor | None]:
    """The logits, and the gradients of a mixture of them for x and for the weights."""
    key, leaves = random.key(0, x.device), [t for t in weights.values() if t.requires_grad]
    with random.forked(key, x.device), torch.enable_grad():
        x = x.detach().requires_grad_(x.is_floating_point())
        try:
            logits = run(weights, {}, x, train=train, key=key)[0]
            return [logits.detach(), *_pulled_back(logits, [x, *leaves])]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # It may need no gradient, and `input_gradient` says if it has none.
            with torch.no_grad():
                return [run(weights, {}, x.detach(), train=train, key=key)[0]]


def _pulled_back(logits: Tensor, leaves: list[Tensor]) -> tuple[Tensor | None, ...]:
    if not logits.requires_grad:
        return (None,) * len(leaves)
    mixture = random.normal(random.key(1, logits.device), logits.shape).to(logits.dtype)
    return torch.autograd.grad(logits, leaves, mixture, allow_unused=True)


def _agree(expected: list[Tensor | None], found: list[Tensor | None]) -> bool:
    if [t is None for t in expected] != [t is None for t in found]:
        return False
    pairs = [(a, b) for a, b in zip(expected, found, strict=True) if a is not None]
    if any(b is None or a.shape != b.shape for a, b in pairs):
        return False
    sizes = torch.stack([torch.stack([_size(a), _size(a - b)]) for a, b in pairs]).cpu()  # type: ignore[operator]
    # A GPU's kernels may add in another order each time, and some gradients are only that noise.
    noise = 1e-4 * sizes[:, 0].max() * (torch.arange(len(sizes)) > 1)
    return bool((sizes[:, 1] <= 1e-2 * sizes[:, 0] + noise).all())


def _size(t: Tensor) -> Tensor:
    return t.to_dense().float().nan_to_num(0.0, 0.0, 0.0).norm()


def input_gradient(model: Model, x: Tensor) -> tuple[str | None, bool]:
    """Why the model has none near these images, if so, and whether it is finite."""
    try:
        with torch.enable_grad(), random.forked(random.key(0, "cpu"), x.device):
            x = _pair(x).requires_grad_()
            logits = tensor_of(model.apply(model.params, model.buffers, x)[0], x)
            (gradient,) = _pulled_back(logits, [x])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it cannot be differentiated ({type(error).__name__}: {error})", True
    if gradient is None:
        return CUT, True
    finite = gradient.isfinite()
    if not finite.any():
        return "the gradient of its logits with respect to the image is nowhere finite", False
    # A classifier that starts at zero has no gradient yet, but then its logits do not change.
    flat = not gradient.nan_to_num(0.0, 0.0, 0.0).any() and not torch.equal(logits[0], logits[1])
    return _FLAT if flat else None, bool(finite.all())
