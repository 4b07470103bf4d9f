"""A model's quick form, and the trial that fits it to the model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import tree
from ...torch_internals.tracing import is_plain_eager, never_compiled
from ._fusing import Fusing
from ._kernels import library
from ._prepared import Prepared
from ._replacing import Replacing
from ._survey import Survey
from ._unseen import Place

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
        shared: The layers whose outputs are read twice, so that fusing would waste work, or None
            to fuse nothing.
        prepared: What has been made of fixed weights.
    """

    replaces: bool = False
    kernels: bool = False
    shared: frozenset[Place] | set[Place] | None = None
    prepared: Prepared | None = None

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self.replaces:
            return function(*arguments)
        if not is_plain_eager() or torch.is_inference_mode_enabled():
            with Replacing(self.kernels):
                return function(*arguments)
        return Fusing(self.kernels, self.prepared, self.shared).run(function, *arguments)

    @property
    def beats_compiler(self) -> bool:
        """Whether it is quicker eagerly. Its batch norm is, and compiling would replace that."""
        return self.kernels and self.shared is not None

    def unfused(self) -> Form:
        """For a pass whose layers' outputs are all read."""
        return Form(self.replaces, self.kernels, None, self.prepared)

    def fixed(self) -> Form:
        """For many passes at the same weights, which get no gradient. They are prepared once."""
        if not (self.replaces and is_plain_eager()):
            return self
        return self._replace(prepared=Prepared())


PLAIN = Form()

Response = tuple[Sequence[Tensor], Sequence[Tensor]]
"""Values and gradients."""


def quicken(respond: Callable[[Form], Response], *, kernels: bool) -> Form:
    """A model's quick form, or `PLAIN` if that fails its trial.

    The form is exact whatever the model does later, and does not rest on the trial. That finds the
    layers which it would not pay to fuse, and guards against kernels that a compiler built wrongly.

    Args:
        respond: Makes, on a few images, each kind of pass that the form will be used for.
        kernels: Use the C++ kernels, if they can be built.
    """
    kernels = kernels and library() is not None
    shared = set[Place]()
    try:
        expected = respond(PLAIN)
        respond(Form(True, kernels, shared))
        form = Form(True, kernels, frozenset(shared))
        return form if _agree(expected, respond(form)) else PLAIN
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The model is anyone's code. Its own faults show later.
        log.debug("The quick form of the model failed: %r", error)
        return PLAIN


def for_attacks(model: Logits, x: Tensor, *, fused: bool = True) -> Logits:
    """A quick form of a module or function in inference mode, tried on some of the images `x`.

    Its parameters get no gradient from it. Between calls, they must not be changed through `.data`.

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
