"""Signs that a robustness figure cannot be trusted (Croce & Hein 2020), as warnings."""

from collections.abc import Sequence

from ... import searches
from ...report.caveats import Caveat
from ...words import counted
from ..inputs.model import InspectedModel
from ..result import Result, StageResult
from ..search.gradients import Gradients, widespread

MASKING = 0.002
"""The share of all examples that Square may break after other attacks, before it is a sign."""

NOT_FINITE = Caveat("nonfinite_gradients", searches.NOT_FINITE)

# Gradients are masked if a blinder attack then breaks more than this share and this many images.
_MASKED_SHARE = 0.02
_MASKED_COUNT = 2

_FAB_MASKING = 0.02  # FAB uses gradients too, and often adds a little to APGD under l1 and l2.
_FEWEST_FOR_CHANCE = 20

_RIVALS = {"random": ("gradient", "boundary"), "boundary": ("gradient",)}
_LIMITS = {"random": MASKING, "boundary": _FAB_MASKING}


def beyond_chance(broken: int, n: int) -> bool:
    """Whether an attack broke more of `n` examples, after the gradients, than luck explains."""
    return broken > max(_MASKED_SHARE * n, _MASKED_COUNT)


def of_model(model: InspectedModel) -> list[Caveat]:
    if not model.dynamic:
        return []
    return [
        Caveat(
            "dynamic_defence",
            "The model is a dynamic defence: its forward pass takes gradients. These attacks "
            "overrate such models, which need an adaptive attack.",
        )
    ]


def of_accuracy(result: Result) -> list[Caveat]:
    accuracy, chance = result.top_k_accuracy(1), 1 / result.classes
    if accuracy is None or result.n < _FEWEST_FOR_CHANCE or accuracy > chance + min(chance, 0.1):
        return []
    return [
        Caveat(
            "chance_accuracy",
            f"Clean accuracy is {accuracy:.1%}, near the {chance:.1%} of chance. Check the "
            "weights, the normalisation, the preprocessing and the order of the classes.",
        )
    ]


def of_gradients(gradients: Gradients) -> list[Caveat]:
    warnings = [NOT_FINITE] if gradients.not_finite.any() else []
    stuck = int(gradients.stuck.sum())
    if stuck:
        code = "gradient_masking" if widespread(gradients.stuck) else "possible_masking"
        warnings.append(
            Caveat(
                code,
                f"Gradient masking is likely: there is a zero gradient at {stuck} of the first "
                f"{counted(len(gradients.stuck), 'correct example')}. Searches without a gradient "
                "are weaker, so the true robustness may be lower still.",
            )
        )
    return warnings


def of_logits(nan_count: int) -> list[Caveat]:
    if not nan_count:
        return []
    return [
        Caveat(
            "nonfinite_logits",
            f"The model gave NaN or infinite logits for {counted(nan_count, 'attacked image')}. "
            "Such logits name no class, so such an image does not count as robust.",
        )
    ]


def of_refusals(name: str, count: int) -> Caveat:
    return Caveat(
        "attack_out_of_bounds",
        f"{name} returned {counted(count, 'image')} outside the ball or the box. Such images do "
        "not count.",
    )


def of_idleness(name: str) -> Caveat:
    return Caveat(
        "idle_attack",
        f"{name} returned every image unchanged, so what it leaves standing is no measure of "
        "robustness.",
    )


def of_stages(
    stages: Sequence[StageResult], families: Sequence[str], n: int, individual: bool
) -> list[Caveat]:
    """Compare Square and FAB with the attacks that should have left them nothing."""
    warnings = []
    for place, (stage, family) in enumerate(zip(stages, families, strict=True)):
        compared = range(len(stages) if individual else place)
        rivals = [stages[i] for i in compared if families[i] in _RIVALS.get(family, ())]
        if not rivals:
            continue
        gain = min(rival.robust_correct for rival in rivals) - stage.robust_correct
        if gain > _LIMITS[family] * n:
            is_masked = family == "random" and beyond_chance(gain, n)
            code = "gradient_masking" if is_masked else "possible_masking"
            warnings.append(
                Caveat(
                    code,
                    f"Gradient masking is possible: {stage.name} lowered the accuracy by "
                    f"{gain / n:.2%} ({gain} of {n}) beyond the attacks that follow a loss's "
                    "gradient. The true robustness may be lower still.",
                )
            )
    return warnings
