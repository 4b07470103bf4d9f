"""Choosing a model's quick form, and checking it against the model itself."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import tree
from .._torch.tracing import is_plain_eager, never_compiled
from ._kernels import library
from ._mode import Fusing, Place, Replacing
from ._survey import Survey

log = logging.getLogger("fnrobust")

T = TypeVar("T")
Logits = Callable[[Tensor], Tensor]

_IMAGES = 4
_VALUE_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 5e-2  # Rounding moves a few units across the kink of a ReLU.


class Form(NamedTuple):
    """A way to run a model: `form(function, *arguments)` is `function(*arguments)`, but quicker.

    Attributes:
        replaces: Without this the function is simply called.
        kernels: Use the C++ kernels.
        shared: The layers whose outputs must stand alone, or None to fuse nothing.
        prepared: What has been made of fixed weights.
    """

    replaces: bool = False
    kernels: bool = False
    shared: frozenset[Place] | set[Place] | None = None
    prepared: WeakIdKeyDictionary | None = None

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self.replaces:
            return function(*arguments)
        if self.shared is None or not is_plain_eager() or torch.is_inference_mode_enabled():
            with Replacing(self.kernels, self.prepared is not None):
                return function(*arguments)
        with Fusing(self.kernels, self.prepared, self.shared) as mode:
            result = function(*arguments)
        return mode.finish(result)

    @property
    def beats_compiler(self) -> bool:
        """Whether it is quicker eagerly. Its batch norm is, and compiling would replace that."""
        return self.kernels and self.shared is not None

    def unfused(self) -> Form:
        """For a pass that keeps the outputs of its layers."""
        return Form(self.replaces, self.kernels, None, self.prepared)

    def fixed(self) -> Form:
        """For many passes at the same weights, which get no gradient. They are prepared once."""
        if not (self.replaces and is_plain_eager()):
            return self
        return self._replace(prepared=WeakIdKeyDictionary())


PLAIN = Form()

Response = tuple[Sequence[Tensor], Sequence[Tensor]]
"""Values and gradients."""


def quicken(respond: Callable[[Form], Response], *, kernels: bool) -> Form:
    """The quickest form in which a model gives the values and gradients that it gives by itself.

    Args:
        respond: Makes, on a few images, each kind of pass that the form will be used for.
        kernels: Use the C++ kernels, if they can be built.
    """
    kernels = kernels and library() is not None
    expected: list[Response] = []
    shared = set[Place]()

    def fusing() -> Form:
        respond(Form(True, kernels, shared))
        return Form(True, kernels, frozenset(shared))

    for candidate in (fusing, lambda: Form(True, kernels)):
        try:
            expected = expected or [respond(PLAIN)]
            if _agree(expected[0], respond(form := candidate())):
                return form
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The model is anyone's code. Its own faults show later.
            log.debug("A quick form of the model failed: %r", error)
    return PLAIN


def for_attacks(model: Logits, x: Tensor, *, fused: bool = True) -> Logits:
    """A quick form of a module or function in inference mode, checked on some of the images `x`.

    Its weights must not change while the result is in use, and get no gradient from it.

    Args:
        fused: Without this, the caller's own `TorchFunctionMode` sees every activation.
    """
    x = x[:_IMAGES]

    def respond(form: Form) -> Response:
        def score(z: Tensor) -> tuple[Tensor, Tensor]:
            logits = form.fixed()(model, z)
            return contrast(logits), logits

        _, logits, grad = tree.value_and_grad(score, x)
        return [logits], [grad]

    form = quicken(respond, kernels=x.is_cpu and Survey(model, x[:1]).wants_kernels)
    form = form if fused else form.unfused()
    quick = partial(form.fixed().__call__, model) if form.replaces else model
    return never_compiled(quick) if form.beats_compiler else quick


def contrast(logits: Tensor) -> Tensor:
    """A number whose gradient tests every logit, and is not lost to a softmax or a batch norm."""
    return (logits * torch.arange(logits.numel(), device=logits.device).view_as(logits).sin()).sum()


def _agree(expected: Response, found: Response) -> bool:
    for ours, theirs, tolerance in zip(
        found, expected, (_VALUE_TOLERANCE, _GRADIENT_TOLERANCE), strict=True
    ):
        for a, b in zip(ours, theirs, strict=True):
            if a.shape != b.shape or not (a - b).norm() <= tolerance * b.norm():
                return False
    return True
