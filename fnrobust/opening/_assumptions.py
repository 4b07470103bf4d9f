"""What must be assumed of weights from elsewhere, above all their normalisation.

A wrong assumption gives plausible but wrong figures. So each one is put into words for the user,
and where published weights differ in their normalisation, the user is asked.
"""

from ..errors import InputError
from ..models import ModelDefaults, normalization
from ..models.normalize import Statistics
from ..tree.types import Weights
from ._types import ModelSource

_ON_CIFAR = (
    "none (TRADES, Carmon2019 and others), cifar10 (Rice2020, Wong2020), half (Hendrycks2019), "
    "0.491,0.482,0.447/0.247,0.243,0.262 (Rony2019), cifar-li (Engstrom2019), cifar100"
)
_FOR_XCIT = (
    "none (Debenedetti2022 on ImageNet), half (on Flowers and Caltech), cifar10, cifar100, "
    "imagenet (timm's and Facebook's weights)"
)
_ON_THE_HUB = "imagenet, half, none"


def usual_statistics(source: ModelSource, *, pretrained: bool) -> Statistics | None:
    """The caller's normalisation, or that of the recognised layout, or else the origin's own.

    Args:
        pretrained: Whether the origin's published weights are taken, if `source` has no others.
    """
    if source.normalization is not None:
        return normalization(source.normalization)
    origin, defaults, file = source.origin, source.defaults, source.weights
    if origin is None or defaults is None:
        return None
    if file is not None and not file.has_normalization:
        if source.recognized is not None and source.recognized.normalization is not None:
            return normalization(source.recognized.normalization)
        if source.recognized is not None or not _holds_for(defaults, origin.name, file.tensors):
            raise _ask(
                "These weights do not say how their input was normalised, and those published for "
                f"{origin.name} differ in that.",
                _ON_THE_HUB if origin.always_pretrained else _choices_for(origin.name),
            )
    is_published = pretrained and file is None and source.checkpoint is None
    if is_published and origin.always_pretrained and not defaults.knows_normalization:
        raise _ask(
            f"{origin.name} has no image processor (preprocessor_config.json), so nothing says how "
            "it normalises its input.",
            _ON_THE_HUB,
        )
    return defaults.statistics


def _holds_for(defaults: ModelDefaults, name: str, weights: Weights) -> bool:
    """Whether a model's own normalisation can be assumed of weights from elsewhere."""
    if name.startswith("xcit_") and defaults.mean is None:  # That default is for ImageNet alone.
        heads = [len(t) for key, t in weights.items() if key.endswith("head.weight")]
        return defaults.classes in heads
    return defaults.knows_normalization


def _choices_for(name: str) -> str:
    return _FOR_XCIT if "xcit" in name else _ON_CIFAR


def _ask(cause: str, choices: str) -> InputError:
    return InputError(
        f"{cause} Say so with --normalization (in training, --set model.normalization), as one "
        f"of: {choices}, or any MEAN/STD."
    )


def recognition_in_words(source: ModelSource, *, size_is_assumed: bool) -> str | None:
    """What the weights were recognised as, and what had to be assumed. None if they were not."""
    recognized, file = source.recognized, source.weights
    if recognized is None or file is None:
        return None
    assumed = list(recognized.assumed.values())
    if source.normalization is None and not file.has_normalization:
        name = recognized.normalization
        assumed.append("no normalisation" if name == "none" else f"the normalisation {name}")
    if size_is_assumed:
        assumed.append(f"images of {recognized.size} pixels")
    words = f"recognised as {recognized.name}"
    return f"{words}, assuming {', '.join(assumed)}" if assumed else words
