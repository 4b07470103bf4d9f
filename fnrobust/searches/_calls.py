"""How an attack is called, and the checks that catch a wrong call."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .. import random
from ..errors import InputError
from ..rows import row_keys
from ..torch_internals.tracing import is_plain_eager
from ..tree.types import Key
from ._inference_mode import ordinary, outside_inference_mode
from ._score import RIGHT_CALL, ModelScore, Score

NOT_FINITE = (
    "Some gradients were not finite (NaN or infinite), and only their finite part was used. That "
    "weakens the attack. Look for a square root, logarithm or division inside torch.where."
)

_ALWAYS_CHECK_IMAGES = ContextVar("always_check_images", default=False)


class Attack(Protocol):
    """From a score, clean images and one key (or one for each image) to attacked images."""

    def __call__(self, score: Score, x: Tensor, key: Key, /) -> Tensor: ...


def checked_call(
    attack: Attack,
    score: Score,
    x: Tensor,
    key: Any,
    *,
    check_images: Callable[[Tensor], None] | None = None,
    wraps_attack: bool = False,
) -> Tensor:
    """Call an attack with a key for each example, and refuse calls that would silently go wrong.

    Checks that read a GPU make the host wait. They are made for a user's own call, which gives one
    key, and not in a training step, which gives a key for each example.

    Args:
        check_images: Refuses images that the attack cannot start from.
        wraps_attack: It calls another attack, which splits the key and watches the gradients.
    """
    if isinstance(key, numbers.Integral) and isinstance(x, Tensor):
        key = random.key(int(key), x.device)
    _check_arguments(score, x, key)
    if not is_plain_eager():
        return attack(score, x, key if wraps_attack else row_keys(key, x))

    if isinstance(score, nn.Module) and looks_like_labels(key):
        raise TypeError(f"This looks like attack(model, x, y). {RIGHT_CALL}")
    own_call = key.ndim == 0 and _can_read(x)
    asked_to_check = _ALWAYS_CHECK_IMAGES.get() and _can_read(x)
    if check_images is not None and (x.is_cpu or own_call or asked_to_check):
        check_images(x)

    with outside_inference_mode():
        x, key = ordinary(x), ordinary(key)
        if wraps_attack:
            return attack(score, x, key)
        # Whoever builds a `ModelScore` has examined the model's gradient already.
        if not own_call or isinstance(score, ModelScore):
            return attack(score, x, row_keys(key, x))
        with _watching_gradients(score) as watched:
            return attack(watched, x, row_keys(key, x))


def _check_arguments(score: Any, x: Any, key: Any) -> None:
    if not (callable(score) and isinstance(x, Tensor) and isinstance(key, Tensor)):
        raise TypeError(RIGHT_CALL)
    if key.is_floating_point() or key.shape not in ((), (1,), x.shape[:1]):
        raise TypeError(f"The key must be one key, or one for each image. {RIGHT_CALL}")
    if not x.is_floating_point():
        raise InputError(f"An attack needs images as floats, but these are {x.dtype}.")


@contextmanager
def _watching_gradients(score: Score) -> Iterator[Score]:
    """The score, with a warning at the end if its gradients were all zero, or not finite."""
    sizes: list[Tensor] = []
    asked_for_gradient = False

    def note(grad: Tensor | None) -> None:
        if grad is not None:
            sizes.append(torch.linalg.vector_norm(grad.detach(), torch.inf))

    def watched(z: Tensor) -> Tensor:
        nonlocal asked_for_gradient
        if z.requires_grad and torch.is_grad_enabled() and is_plain_eager():
            asked_for_gradient = True
            z.register_hook(note)
        return score(z)

    yield watched
    largest = torch.stack(sizes).max() if sizes else torch.zeros(())
    if asked_for_gradient and largest == 0:
        warn(
            "The score's gradient was zero at every point, so the attack could not follow it. Look "
            "for torch.no_grad(), a detached input or rounding in the model."
        )
    elif not largest.isfinite():
        warn(NOT_FINITE)


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@contextmanager
def checking_images() -> Iterator[None]:
    """Have attacks check their images on any device, though that makes the host wait."""
    token = _ALWAYS_CHECK_IMAGES.set(True)
    try:
        yield
    finally:
        _ALWAYS_CHECK_IMAGES.reset(token)


def looks_like_labels(key: Key) -> bool:
    """Whether labels were given in place of keys, which are 64-bit hashes and so seldom small."""
    return key.ndim == 1 and _can_read(key) and bool(((key >= 0) & (key < 2**20)).all())


def _can_read(x: Tensor) -> bool:
    """Whether the host may read a tensor: not while compiling, or capturing a CUDA graph."""
    return is_plain_eager() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
