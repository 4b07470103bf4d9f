"""Calling an attack: what every call checks, and the attacks that this package builds."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import random, tree
from ..errors import InputError, check_range
from ..torch_internals.tracing import is_plain_eager
from ..tree.types import Key
from .rows import keys_for, pick
from .score import RIGHT_CALL, ModelScore, Score, read

if TYPE_CHECKING:
    from .threat import ThreatModel

SLACK = 1e-5
"""How far outside the box a pixel may lie, as rounding leaves it after resizing or unscaling."""

NOT_FINITE = (
    "Some gradients were not finite (NaN or infinite), and only their finite part was used. That "
    "weakens the attack. Look for a square root, logarithm or division inside torch.where."
)

_THOROUGH = ContextVar("thorough", default=False)


class Attack(Protocol):
    """From a score, clean images and one key (or one for each image) to attacked images."""

    def __call__(self, score: Score, x: Tensor, key: Key, /) -> Tensor: ...


class Built:
    """One of this package's attacks, which can be built again with other settings.

    Args:
        factory: It was called as `factory(threat, **options)`.
        randomly: The options that would give it a random start, if it has none.
        boxed: Whether it keeps to the box, and so needs images that lie in it.
    """

    def __init__(
        self,
        run: Attack,
        factory: Callable[..., Attack],
        threat: ThreatModel,
        options: dict[str, Any],
        randomly: dict[str, Any] | None = None,
        boxed: bool = True,
    ) -> None:
        if not hasattr(threat, "project"):
            raise TypeError(
                f"An attack is built from a threat model, such as attacks.linf(8 / 255), but got "
                f"{type(threat).__name__}. {RIGHT_CALL}"
            )
        self.run, self.factory, self.threat, self.options = run, factory, threat, options
        self.randomly, self.boxed = randomly, boxed

    def __call__(self, score: Score, x: Tensor, key: Key | int | None = None) -> Tensor:
        return checked_call(self.run, score, x, key, self.threat if self.boxed else None)

    @property
    def __name__(self) -> str:
        return self.factory.__name__


class _Restarted:
    __name__ = "restarted"

    def __init__(self, attack: Attack, restarts: int) -> None:
        self.attack, self.restarts = attack, restarts

    def __call__(self, score: Score, x: Tensor, key: Key | int | None = None) -> Tensor:
        return checked_call(self._run, score, x, key, split=False)

    def _run(self, score: Score, x: Tensor, key: Key) -> Tensor:
        best = self.attack(score, x, random.fold(key, 0))
        best_loss = read(score, best, False).loss
        for restart in range(1, self.restarts):
            z = self.attack(score, x, random.fold(key, restart))
            loss = read(score, z, False).loss
            best, best_loss = pick(loss > best_loss, z, best), torch.fmax(loss, best_loss)
        return best


def best_of(attack: Attack, *, restarts: int) -> Attack:
    """Run an attack with `restarts` different keys, and keep each example's highest score."""
    check_range("restarts", restarts, at_least=1)
    return _Restarted(attack, restarts)


def with_random_start(attack: Attack) -> Attack:
    """One of this package's attacks, started at random if it would start at the clean image.

    A score such as the divergence of TRADES has no gradient there, so nothing would move. An
    attack of your own comes back as it is.
    """
    if isinstance(attack, _Restarted):
        return _Restarted(with_random_start(attack.attack), attack.restarts)
    if isinstance(attack, Built) and attack.randomly:
        return attack.factory(attack.threat, **{**attack.options, **attack.randomly})
    return attack


def rebuilt(attack: Attack, old: ThreatModel, new: ThreatModel) -> Attack | None:
    """An attack that this package built for `old`, built for `new`. None for any other."""
    if isinstance(attack, _Restarted):
        inner = rebuilt(attack.attack, old, new)
        return inner and _Restarted(inner, attack.restarts)
    if isinstance(attack, Built) and _same(attack.threat, old):
        return attack.factory(new, **attack.options)
    return None


def _same(a: ThreatModel, b: ThreatModel) -> bool:
    attributes: list[Any] = [vars(a), vars(b)]
    (ours, shape), (theirs, other_shape) = map(optree.tree_flatten, attributes)
    return (type(a), shape) == (type(b), other_shape) and all(
        u is v or (isinstance(u, (int, float, str)) and isinstance(v, type(u)) and u == v)
        for u, v in zip(ours, theirs, strict=True)
    )


def checked_call(
    attack: Attack,
    score: Score,
    x: Tensor,
    key: Any,
    threat: ThreatModel | None = None,
    split: bool = True,
) -> Tensor:
    """Refuse the calls that would go wrong in silence, and give each example a key."""
    if isinstance(key, numbers.Integral) and isinstance(x, Tensor):
        key = random.key(int(key), x.device)
    if not (callable(score) and isinstance(x, Tensor) and isinstance(key, Tensor)):
        raise TypeError(RIGHT_CALL)
    if key.is_floating_point() or key.shape not in ((), (1,), x.shape[:1]):
        raise TypeError(f"The key must be one key, or one for each image. {RIGHT_CALL}")
    if not x.is_floating_point():
        raise InputError(f"An attack needs images as floats, but these are {x.dtype}.")
    if not is_plain_eager():
        return attack(score, x, keys_for(key, x) if split else key)
    if isinstance(score, nn.Module) and looks_like_labels(key):
        raise TypeError(f"This looks like attack(model, x, y). {RIGHT_CALL}")
    # Reading a GPU makes the host wait. A step gives a key for each example, and is spared that.
    if threat is not None and (x.is_cpu or ((key.ndim == 0 or _THOROUGH.get()) and may_wait(x))):
        check_box(threat, x)
    # Whoever builds a `ModelScore` has examined the model's gradient already.
    watch = split and key.ndim == 0 and may_wait(x) and not isinstance(score, ModelScore)
    with differentiable(), _watched(score) if watch else nullcontext(score) as given:
        return attack(given, ordinary(x), keys_for(ordinary(key), x) if split else ordinary(key))


@contextmanager
def _watched(score: Score) -> Iterator[Score]:
    """The score, with a warning at the end if the gradients that were taken of it were no use."""
    sizes: list[Tensor] = []
    asked = False

    def note(grad: Tensor | None) -> None:
        if grad is not None:
            sizes.append(torch.linalg.vector_norm(grad.detach(), torch.inf))

    def watched(z: Tensor) -> Tensor:
        nonlocal asked
        if z.requires_grad and torch.is_grad_enabled() and is_plain_eager():
            asked = True
            z.register_hook(note)
        return score(z)

    yield watched
    largest = float(torch.stack(sizes).max()) if sizes else 0.0
    if asked and largest == 0:
        warn(
            "The score's gradient was zero at every point, so the attack could not follow it. Look "
            "for torch.no_grad(), a detached input or rounding in the model."
        )
    elif not largest < torch.inf:
        warn(NOT_FINITE)


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@contextmanager
def checking_images() -> Iterator[None]:
    """Have attacks check their images on any device, though that makes the host wait."""
    token = _THOROUGH.set(True)
    try:
        yield
    finally:
        _THOROUGH.reset(token)


def looks_like_labels(key: Key) -> bool:
    """Keys are 64-bit hashes, and so are almost never small."""
    return key.ndim == 1 and may_wait(key) and bool(((key >= 0) & (key < 2**20)).all())


def may_wait(x: Tensor) -> bool:
    return is_plain_eager() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def check_box(threat: ThreatModel, x: Tensor) -> None:
    """Refuse images that lie outside the box by more than rounding."""
    x = x.detach()
    if x.numel() and not float((threat.clamp_to_box(x) - x).abs().max()) <= SLACK:
        raise outside_box(threat, float(x.min()), float(x.max()))


def outside_box(threat: ThreatModel, low: float, high: float) -> InputError:
    numeric = all(isinstance(end, (int, float)) for end in threat.box)
    box = "[{:g}, {:g}]".format(*threat.box) if numeric else "the threat model's box"
    return InputError(
        f"Images must lie in {box}, but these range from {low:.6g} to {high:.6g}. Normalise inside "
        "the model, so that the radius is in pixels, or give the threat model another box."
    )


@contextmanager
def differentiable() -> Iterator[None]:
    """Let gradients be taken under `torch.inference_mode()`, also through tensors made in it."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad(), _OrdinaryTensors():
        yield


def ordinary(value: Any) -> Any:
    """A copy of a tensor that was made in inference mode, which autograd would refuse."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def with_ordinary_tensors(function: Callable[[Tensor], Any], x: Tensor) -> Any:
    with _OrdinaryTensors():
        return function(x)


class _OrdinaryTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.is_grad_enabled():
            args, kwargs = tree.map(ordinary, (args, kwargs))
        return func(*args, **(kwargs or {}))
