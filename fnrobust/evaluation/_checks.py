"""Signs that a robustness figure cannot be trusted (Croce & Hein 2020), as warnings."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..attacks import ModelScore, cross_entropy, margin
from ..attacks._call import NOT_FINITE
from ..attacks._score import raw_reading
from ._result import StageResult
from ._subject import Examples, Logits, true_float32
from ._verdicts import Judge

MASKING = 0.002
"""The share of all examples that Square may break after other attacks, before it is a sign."""

_FAB_MASKING = 0.02  # FAB uses gradients too, and often adds a little to APGD under l1 and l2.


class Traits(NamedTuple):
    """What a few passes show of a model."""

    logits: Tensor
    randomised: bool
    dynamic: bool
    squashed: bool


class Gradients(NamedTuple):
    """Of `examples`, how many have no gradient of the margin, none of the cross-entropy, or NaN."""

    examples: int
    flat: int
    saturated: int
    not_finite: int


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
    passes = torch.stack([logits, *(model(x.clone()) for _ in range(4))]).float()
    passes = passes.nan_to_num(0, 0, 0)
    directions = passes / (passes.norm(dim=-1, keepdim=True) + 1e-10)
    spread = (directions[:, None] - directions).norm(dim=-1).max()
    varied = (passes.argmax(-1) != passes[0].argmax(-1)).any()
    randomised = bool(varied | (spread > 1e-4))
    return Traits(logits.float().cpu(), randomised, watch.seen, _squashed(model, x, logits))


def _squashed(model: Logits, x: Tensor, logits: Tensor) -> bool:
    """Whether outputs lie in [0, 1] by construction, as they still do for absurd images."""

    def inside(outputs: Tensor) -> bool:
        return not ((outputs - 0.5).abs() > 0.5 + 1e-5).any()

    if not inside(logits):
        return False
    with suppress(Exception):  # The model may refuse them.
        return inside(model(1000 * x - 500)) and inside(model(500 - 1000 * x))
    return True


def count_gradients(examples: Examples, rows: Tensor, judge: Judge) -> Gradients:
    device, counts = judge.batching.world.device, torch.zeros(3, dtype=torch.int64)
    for part in judge.batching.split(rows):
        x, y = examples.images(part, device), examples.y[part].to(device)
        with true_float32(device):
            grads = [
                raw_reading(ModelScore(judge.model, y, loss=loss), x, True).grad.flatten(1)
                for loss in (margin, cross_entropy)
            ]
        signs = [(grad.nan_to_num(0.0) == 0).all(1) for grad in grads]
        counts += torch.stack([*signs, ~grads[0].isfinite().all(1)]).sum(1).cpu()
    return Gradients(len(rows), *counts.tolist())


def of_model(traits: Traits, uses_eot: bool) -> list[str]:
    warnings, outputs = [], traits.logits
    if traits.randomised and not uses_eot:
        warnings.append(
            "The model is randomised: the same images gave different outputs. These attacks "
            "overrate such models. Use the rand suite."
        )
    if traits.squashed:
        layer = "softmax" if ((outputs.sum(1) - 1).abs() < 1e-3).all() else "sigmoid"
        warnings.append(
            "The model's outputs look like probabilities, not logits, which weakens the "
            f"attacks. Remove the final {layer}."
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


def of_gradients(counts: Gradients, cause: str | None) -> list[str]:
    """`cause` says why the model's input has no gradient, if it has none."""
    warnings, correct = [NOT_FINITE] * bool(counts.not_finite), counts.examples
    if counts.flat:
        advice = "Look for rounding or another step with no derivative."
        if counts.flat == correct:
            advice = f"The cause is that {cause}." if cause else advice
            advice = (
                "They could not move these images, so what they leave standing is no measure of "
                f"robustness. {advice} Square needs no gradient."
            )
        warnings.append(
            f"Gradient masking is likely: {counts.flat} of the first {correct} correct examples "
            f"have a zero gradient. Gradient attacks overrate such a model. {advice}"
        )
    elif counts.saturated:
        warnings.append(
            f"Gradient masking is likely: the logits are so large that {counts.saturated} of the "
            f"first {correct} correct examples have a zero gradient of the cross-entropy. PGD and "
            "APGD-CE overrate such a model."
        )
    return warnings


def of_logits(nan_count: int) -> list[str]:
    message = (
        f"The model gave NaN or infinite logits for {nan_count} attacked images. They name no "
        "class, so those images do not count as robust."
    )
    return [message] * bool(nan_count)


def of_refusals(name: str, count: int) -> str:
    return f"{name} returned {count} images outside the ball or the box. They were not counted."


def of_idleness(name: str) -> str:
    return (
        f"{name} returned every image unchanged, so what it leaves standing is no measure of "
        "robustness."
    )


def of_stages(
    stages: Sequence[StageResult], families: Sequence[str], n: int, individual: bool
) -> list[str]:
    """Compare Square and FAB with the attacks that should have left them nothing."""
    warnings, both = [], list(zip(stages, families, strict=True))
    for i, (stage, family) in enumerate(both):
        rivals = ("gradient", "boundary") if family == "random" else ("gradient",)
        others = [s.robust_correct for s, f in (both if individual else both[:i]) if f in rivals]
        limit = {"random": MASKING, "boundary": _FAB_MASKING}.get(family)
        if limit and others and (gain := min(others) - stage.robust_correct) > limit * n:
            warnings.append(
                f"Gradient masking is possible: {stage.name} lowered the accuracy by "
                f"{gain / n:.2%} ({gain} of {n}) beyond the attacks that follow a loss's "
                "gradient. The true robustness may be lower still."
            )
    return warnings
