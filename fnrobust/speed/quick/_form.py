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
from ..check import contrast, is_close
from ..memory import is_out_of_memory
from ._replacing import Replacing
from ._survey import Survey
from .fusion.mode import Fusing
from .kernels.library import library
from .layers.steps import StepId
from .layers.weight_cache import WeightCache

log = logging.getLogger("fnrobust")

T = TypeVar("T")
Logits = Callable[[Tensor], Tensor]

_TRIAL_IMAGES = 4
_VALUE_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 5e-2  # Rounding moves a few units across the kink of a ReLU.


class Form(NamedTuple):
    """A way to run a model: `form(function, *arguments)` is `function(*arguments)`, but quicker.

    Attributes:
        replaces: Replace some of torch's operations. Without this the function is simply called.
        kernels: Use the C++ kernels.
        fuses: Let neighbouring calls join into one layer.
        reused: The steps whose output is read twice, so that fusing would compute it twice.
        found_reused: In a trial, each pass adds such steps to this set.
        weight_cache: Keeps what is made from the weights between passes, if they are fixed.
    """

    replaces: bool = False
    kernels: bool = False
    fuses: bool = False
    reused: frozenset[StepId] = frozenset()
    found_reused: set[StepId] | None = None
    weight_cache: WeightCache | None = None

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self.replaces:
            return function(*arguments)
        if not is_plain_eager() or torch.is_inference_mode_enabled():
            with Replacing(self.kernels):
                return function(*arguments)
        fusing = Fusing(self.kernels, self.fuses, self.reused, self.weight_cache)
        result = fusing.run(function, *arguments)
        if self.found_reused is not None:
            self.found_reused.update(fusing.reused_steps())
        return result

    @property
    def beats_compiler(self) -> bool:
        """Whether it is quicker eagerly. Its batch norm is, and compiling would replace that."""
        return self.kernels and self.fuses

    def unfused(self) -> Form:
        """For a pass whose layers' outputs are all read."""
        # Not `_replace`, which torch 2.11 cannot compile.
        return Form(self.replaces, self.kernels, fuses=False, weight_cache=self.weight_cache)

    def fixed(self) -> Form:
        """For many passes at the same weights, which get no gradient. They are prepared once."""
        if not (self.replaces and is_plain_eager()):
            return self
        return self._replace(weight_cache=WeightCache())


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
    form = Form(replaces=True, kernels=kernels and library() is not None, fuses=True)
    try:
        expected_values, expected_gradients = respond(PLAIN)
        reused: set[StepId] = set()
        respond(form._replace(found_reused=reused))
        form = form._replace(reused=frozenset(reused))
        values, gradients = respond(form)
    except Exception as error:  # The model is anyone's code. Its own faults show later.
        if is_out_of_memory(error):
            raise
        log.debug("The quick form of the model failed: %r", error)
        return PLAIN
    same_values = is_close(values, expected_values, _VALUE_TOLERANCE)
    same_gradients = is_close(gradients, expected_gradients, _GRADIENT_TOLERANCE)
    return form if same_values and same_gradients else PLAIN


def for_attacks(model: Logits, x: Tensor, *, fused: bool = True) -> Logits:
    """A quick form of a module or function in inference mode, tried on some of the images `x`.

    Its parameters get no gradient from it. Between calls, they must not be changed through `.data`.

    Args:
        fused: Without this, the caller's own `TorchFunctionMode` sees every activation.
    """
    x = x[:_TRIAL_IMAGES]

    def respond(form: Form) -> Response:
        def score(images: Tensor) -> tuple[Tensor, Tensor]:
            logits = form.fixed()(model, images)
            return contrast(logits), logits

        _, logits, grad = tree.value_and_grad(score, x)
        return [logits], [grad]

    form = quicken(respond, kernels=x.is_cpu and Survey(model, x[:1]).wants_kernels)
    if not form.replaces:
        return model
    if not fused:
        form = form.unfused()
    quick = partial(form.fixed().__call__, model)
    return never_compiled(quick) if form.beats_compiler else quick
