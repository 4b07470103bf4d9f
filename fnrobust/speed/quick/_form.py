"""A model's quick form, and the trial that fits it to the model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import tree
from ...errors import InputError
from ...torch_internals.tracing import is_plain_eager, never_compiled
from ..check import contrast, is_close
from ..memory import is_out_of_memory
from ._replacing import Replacing
from ._survey import Kernels, Survey
from .blocks import mode as blocks
from .fusion.mode import Fusing
from .kernels import library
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
        kernels: Use the C++ kernels for convolutional networks.
        fuses: Let neighbouring calls join into one layer.
        reused: The steps whose output is read twice, so that fusing would compute it twice.
        found_reused: In a trial, each pass adds such steps to this set.
        weight_cache: Keeps what is made from the weights between passes, if they are fixed.
        blocks: In place of all that, use the kernels for transformers and ConvNeXts.
        int8: With `blocks`, run the linear layers of fixed weights in 8 bits. This is not exact.
    """

    replaces: bool = False
    kernels: bool = False
    fuses: bool = False
    reused: frozenset[StepId] = frozenset()
    found_reused: set[StepId] | None = None
    weight_cache: WeightCache | None = None
    blocks: bool = False
    int8: bool = False

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self.replaces:
            return function(*arguments)
        if not is_plain_eager() or torch.is_inference_mode_enabled():
            with Replacing(self.kernels):
                return function(*arguments)
        if self.blocks:
            with Replacing(self.kernels), blocks.Blocks(self.weight_cache, self.int8):
                return function(*arguments)
        fusing = Fusing(self.kernels, self.fuses, self.reused, self.weight_cache)
        result = fusing.run(function, *arguments)
        if self.found_reused is not None:
            self.found_reused.update(fusing.reused_steps())
        return result

    @property
    def beats_compiler(self) -> bool:
        """Whether it is quicker eagerly, since compiling would replace its batch norm or blocks."""
        return self.blocks or (self.kernels and self.fuses)

    def describe(self) -> str | None:
        """Its kernels in words, or None if it uses none."""
        if self.blocks:
            return f"tuned blocks ({library.variant()})"
        return library.describe() if self.kernels else None

    def unfused(self) -> Form:
        """For a pass whose layers' outputs are all read."""
        if self.blocks:
            return self
        # Not `_replace`, which torch 2.11 cannot compile.
        return Form(self.replaces, self.kernels, fuses=False, weight_cache=self.weight_cache)

    def fixed(self, *, int8: bool = False) -> Form:
        """For many passes at the same weights, which get no gradient. They are prepared once."""
        if not (self.replaces and is_plain_eager()):
            return self
        return self._replace(weight_cache=WeightCache(), int8=int8)


PLAIN = Form()

Response = tuple[Sequence[Tensor], Sequence[Tensor]]
"""Values and gradients."""


def quicken(respond: Callable[[Form], Response], *, kernels: Kernels | None) -> Form:
    """A model's quick form, or `PLAIN` if that fails its trial.

    The form is exact whatever the model does later, and does not rest on the trial. That finds the
    layers which it would not pay to fuse, and guards against kernels that a compiler built wrongly.

    Args:
        respond: Makes, on a few images, each kind of pass that the form will be used for.
        kernels: The C++ kernels to use, if they can be built.
    """
    if kernels == "blocks" and blocks.are_built():
        form = Form(replaces=True, blocks=True)
    else:
        is_built = kernels == "convolutions" and library.library(library.CONVOLUTIONS) is not None
        form = Form(replaces=True, kernels=is_built, fuses=True)
    try:
        expected_values, expected_gradients = respond(PLAIN)
        if form.fuses:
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


def require_int8(form: Form) -> None:
    """Refuse 8 bits for a model whose form would not use them."""
    if not form.blocks:
        raise InputError(
            "int8 runs the linear layers of a model that spends most of its work in them, such as "
            "a ViT or a ConvNeXt. It needs the tuned kernels: an x86 CPU with AVX2, a C++ compiler "
            "and a model in float32. Choose another precision."
        )


def for_attacks(model: Logits, x: Tensor, *, fused: bool = True, int8: bool = False) -> Logits:
    """A quick form of a module or function in inference mode, tried on some of the images `x`.

    Its parameters get no gradient from it. Between calls, they must not be changed through `.data`.

    Args:
        fused: Without this, the caller's own `TorchFunctionMode` sees every activation.
        int8: Run its linear layers in 8 bits. A model that cannot is refused.
    """
    kernels = Survey(model, x[:1]).kernels if x.is_cpu else None
    x = x[: 1 if kernels == "blocks" else _TRIAL_IMAGES]  # Such models are large.

    def respond(form: Form) -> Response:
        def score(images: Tensor) -> tuple[Tensor, Tensor]:
            logits = form.fixed()(model, images)
            return contrast(logits), logits

        _, logits, grad = tree.value_and_grad(score, x)
        return [logits], [grad]

    form = quicken(respond, kernels=kernels)
    if int8:
        require_int8(form)
    if not form.replaces:
        return model
    if not fused:
        form = form.unfused()
    quick = partial(form.fixed(int8=int8).__call__, model)
    return never_compiled(quick) if form.beats_compiler else quick
