"""Signs that a robustness figure cannot be trusted (Croce & Hein 2020), as warnings."""

from collections.abc import Sequence

from ...attacks.call import NOT_FINITE
from ...words import counted
from ..inputs.traits import Traits
from ..result import StageResult
from ..search.gradients import Gradients

MASKING = 0.002
"""The share of all examples that Square may break after other attacks, before it is a sign."""

_FAB_MASKING = 0.02  # FAB uses gradients too, and often adds a little to APGD under l1 and l2.


def of_model(traits: Traits) -> list[str]:
    warnings = []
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


def of_gradients(gradients: Gradients) -> list[str]:
    warnings = [NOT_FINITE] if gradients.not_finite.any() else []
    if gradients.stuck.any():
        warnings.append(
            f"Gradient masking is likely: there is a zero gradient at {int(gradients.stuck.sum())} "
            f"of the first {counted(len(gradients.stuck), 'correct example')}. Searches without a "
            "gradient are weaker, so the true robustness may be lower still."
        )
    return warnings


def of_logits(nan_count: int) -> list[str]:
    if not nan_count:
        return []
    return [
        f"The model gave NaN or infinite logits for {counted(nan_count, 'attacked image')}. Such "
        "logits name no class, so such an image does not count as robust."
    ]


def of_refusals(name: str, count: int) -> str:
    return (
        f"{name} returned {counted(count, 'image')} outside the ball or the box. Such images do "
        "not count."
    )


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
