"""Signs that a robustness figure cannot be trusted (Croce & Hein 2020), as warnings."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import InputError
from ._result import StageResult
from ._subject import Logits

MASKING = 0.002
"""The share of all examples that Square may break after other attacks, before it is a sign."""

_FAB_MASKING = 0.02  # FAB uses gradients too, and often adds a little to APGD under l1 and l2.


class Traits(NamedTuple):
    """What a few passes show of a model."""

    logits: Tensor
    randomised: bool
    dynamic: bool


class _AutogradWatch(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def inspect(model: Logits, x: Tensor) -> Traits:
    with _AutogradWatch() as watch:
        logits = model(x.clone())
    if not isinstance(logits, Tensor) or logits.shape[:-1] != x.shape[:1] or logits.shape[1] < 2:
        given = f"shape {(*logits.shape,)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(
            f"The model must give {len(x)}×K logits, with K at least 2, for images of shape "
            f"{(*x.shape,)}, but gave {given}."
        )
    passes = torch.stack([logits, *(model(x.clone()) for _ in range(4))]).float()
    passes = passes.nan_to_num(0, 0, 0)
    directions = passes / (passes.norm(dim=-1, keepdim=True) + 1e-10)
    spread = (directions[:, None] - directions).norm(dim=-1).max()
    varied = (passes.argmax(-1) != passes[0].argmax(-1)).any()
    return Traits(logits.float().cpu(), bool(varied | (spread > 1e-4)), watch.seen)


def of_model(traits: Traits, uses_eot: bool) -> list[str]:
    warnings, outputs = [], traits.logits
    if traits.randomised and not uses_eot:
        warnings.append(
            "The model is randomised: the same images gave different outputs. These attacks "
            "overrate such models. Use the rand suite."
        )
    if ((outputs - 0.5).abs() < 0.5 + 1e-5).all() and ((outputs.sum(1) - 1).abs() < 1e-5).all():
        warnings.append(
            "The model's outputs look like probabilities, not logits, which weakens the "
            "attacks. Remove the final softmax."
        )
    if traits.dynamic:
        warnings.append(
            "The model is a dynamic defence: its forward pass takes gradients. These attacks "
            "overrate such models, which need an adaptive attack."
        )
    return warnings


def of_accuracy(correct: int, n: int, classes: int) -> list[str]:
    chance = 1 / classes
    if n < 20 or correct / n > chance + min(chance, 0.1):
        return []
    return [
        f"Clean accuracy is {correct / n:.1%}, near the {chance:.1%} of chance. Check the "
        "weights, the normalisation, the preprocessing and the order of the classes."
    ]


def of_gradients(flat: int, saturated: int, correct: int) -> list[str]:
    """`flat` examples have no gradient of the margin, and `saturated` none of the cross-entropy."""
    if flat:
        return [
            f"Gradient masking is likely: {flat} of the first {correct} correct examples have a "
            "zero gradient. Gradient attacks overrate such a model. Look for rounding or another "
            "step with no derivative."
        ]
    if saturated:
        return [
            f"Gradient masking is likely: the logits are so large that {saturated} of the first "
            f"{correct} correct examples have a zero gradient of the cross-entropy. PGD and "
            "APGD-CE overrate such a model."
        ]
    return []


def of_stages(stages: Sequence[StageResult], n: int, individual: bool) -> list[str]:
    """Compare Square and FAB with the attacks that should have left them nothing."""
    warnings = []
    for i, stage in enumerate(stages):
        family = stage.name.partition("-")[0]
        others = [
            other.robust_correct
            for other in (stages if individual else stages[:i])
            if other.name.startswith(("pgd", "apgd", "fab" if family == "square" else "pgd"))
        ]
        limit = {"square": MASKING, "fab": _FAB_MASKING}.get(family)
        if limit and others and (gain := min(others) - stage.robust_correct) > limit * n:
            warnings.append(
                f"Gradient masking is possible: {stage.name} lowered the accuracy by "
                f"{gain / n:.2%} ({gain} of {n}) beyond the attacks that follow a loss's "
                "gradient. The true robustness may be lower still."
            )
    return warnings
