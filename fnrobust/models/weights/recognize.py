"""Which published architecture a file of weights belongs to, from its names and shapes."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import InputError
from ..normalize import DEEPMIND
from ..published.hub import is_hub
from ..published.libraries import ModelDefaults
from .files import is_checkpoint, read_weights
from .loading import statistics_in

Shapes = dict[str, tuple[int, ...]]

_ON_CIFAR = (
    "none (TRADES, Carmon2019 and others), cifar10 (Rice2020, Wong2020), half (Hendrycks2019), "
    "0.491,0.482,0.447/0.247,0.243,0.262 (Rony2019), cifar-li (Engstrom2019), cifar100"
)
_FOR_XCIT = (
    "none (Debenedetti2022 on ImageNet), half (on Flowers and Caltech), cifar10, cifar100, "
    "imagenet (timm's and Facebook's weights)"
)
_ON_THE_HUB = "imagenet, half, none"


class Recognized(NamedTuple):
    """An architecture, with guesses at what its tensors cannot show.

    Attributes:
        options: For its constructor.
        normalization: As `--normalization` takes it, or None if published weights differ in it.
        size: The side of the images.
        assumed: What else was guessed, in words, each with the option that overrides it.
    """

    name: str
    options: dict[str, Any]
    normalization: str | None
    size: int
    assumed: dict[str, str]

    def assumptions(self, given: Mapping[str, Any]) -> str:
        """In words, those guesses that `given` leaves open: options, normalization and size.

        Raises:
            InputError: If it leaves open a normalisation for which there is no guess.
        """
        if self.normalization is None and given.get("normalization") is None:
            raise _unstated(self.name)
        plain = self.normalization == "none"
        guesses = {
            **self.assumed,
            "normalization": "no normalisation"
            if plain
            else f"the normalisation {self.normalization}",
            "size": f"images of {self.size} pixels",
        }
        left = [words for key, words in guesses.items() if given.get(key) is None]
        recognised = f"recognised as {self.name}"
        return f"{recognised}, assuming {', '.join(left)}" if left else recognised


def check_normalization(name: str, own: ModelDefaults | None, weights: Path | None) -> None:
    """Ask for the normalisation of trained weights, where neither they nor their model tell it.

    Args:
        own: The defaults of the model that has this name.
        weights: Their file, or None for the named model's own.
    """
    if own is None:
        return
    if weights is None:
        if is_hub(name) and not own.knows_normalization:
            raise InputError(
                f"{name} has no image processor (preprocessor_config.json), so nothing says how "
                f"it normalises its input. {_how_to_give(_ON_THE_HUB)}"
            )
        return
    is_xcit = name.startswith("xcit_") and own.mean is None  # That default is for ImageNet alone.
    if (own.knows_normalization and not is_xcit) or is_checkpoint(weights):
        return
    tensors = read_weights(weights)
    heads = [len(t) for key, t in tensors.items() if key.endswith("head.weight")]
    if statistics_in(tensors) is None and not (is_xcit and own.classes in heads):
        raise _unstated(name)


def _unstated(name: str) -> InputError:
    choices = _ON_THE_HUB if is_hub(name) else _FOR_XCIT if "xcit" in name else _ON_CIFAR
    return InputError(
        f"These weights do not say how their input was normalised, and those published for {name} "
        f"differ in that. {_how_to_give(choices)}"
    )


def _how_to_give(choices: str) -> str:
    return (
        "Say so with --normalization (in training, --set model.normalization), as one of: "
        f"{choices}, or any MEAN/STD."
    )


def recognize(weights: Mapping[str, Tensor]) -> Recognized | None:
    """The architecture, under any prefix that wrappers add. Loading it then checks every tensor."""
    for mark, identify in _LAYOUTS.items():
        found = [name for name in weights if name == mark or name.endswith(f".{mark}")]
        if not found:
            continue
        prefix = min(found, key=len).removesuffix(mark)
        shapes = {n[len(prefix) :]: (*t.shape,) for n, t in weights.items() if n.startswith(prefix)}
        try:
            return identify(shapes)
        except (LookupError, ValueError):  # Another layout has a tensor of this name.
            continue
    return None


def _count(shapes: Shapes, prefix: str) -> int:
    """How many numbered layers follow a prefix."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({found[1] for name in shapes if (found := pattern.match(name))})


def _wide(shapes: Shapes, blocks: str, head: str) -> str:
    _, features = shapes[head]
    return f"wrn_{6 * _count(shapes, blocks) + 4}_{features // 64}"


def _deepmind(name: str, shapes: Shapes) -> Recognized:
    statistics = DEEPMIND.get(shapes["logits.weight"][0], ())
    written = "/".join(",".join(map(str, values)) for values in statistics)
    return Recognized(f"dm_{name}", {}, written or None, 32, {"act_layer": "SiLU"})


def _deepmind_wide(shapes: Shapes) -> Recognized:
    return _deepmind(_wide(shapes, "layer.0.block", "logits.weight"), shapes)


def _deepmind_preact(shapes: Shapes) -> Recognized:
    return _deepmind(f"preact_resnet{ {2: 18, 3: 34}[_count(shapes, 'layer_0')] }", shapes)


def _trades(shapes: Shapes) -> Recognized:
    name = _wide(shapes, "block1.layer", "fc.weight")
    return Recognized(name, {}, None, 32, {"act_layer": "ReLU"})


def _convnext(shapes: Shapes) -> Recognized:
    sizes = {(768, 9): "tiny", (768, 27): "small", (1024, 27): "base", (1536, 27): "large"}
    size = sizes[shapes["head.fc.weight"][1], _count(shapes, "stages.2.blocks")]
    return Recognized(f"convnext_{size}_convstem", {}, "none", 224, {"act_layer": "GELU"})


def _isotropic(shapes: Shapes) -> Recognized:
    size = {384: "small", 432: "wide", 768: "base", 1024: "large"}[shapes["head.weight"][1]]
    return Recognized(f"convnext_iso_{size}_convstem", {}, "none", 224, {"act_layer": "GELU"})


def _vit(shapes: Shapes) -> Recognized:
    _, positions, width = shapes["pos_embed"]
    size = {384: "small", 512: "medium", 768: "base"}[width]
    normalization, side = "imagenet" if size == "small" else "none", 16 * int(positions**0.5)
    return Recognized(f"vit_{size}_convstem", {}, normalization, side, {"act_layer": "GELU"})


def _xcit(shapes: Shapes) -> Recognized:
    (classes, width), heads = shapes["head.weight"], shapes["blocks.0.attn.temperature"][0]
    sizes = {(128, 4): "n12", (384, 8): "s12", (512, 8): "m12", (768, 16): "l12"}
    name = {12: "xcit_"}[_count(shapes, "blocks")] + {**sizes, (768, 8): "l12_h8"}[width, heads]
    if classes in (10, 100):
        assumed = {"patch_size": "patches of 4 pixels"}
        return Recognized(name, {"patch_size": 4}, f"cifar{classes}", 32, assumed)
    return Recognized(name, {}, None, 224, {"patch_size": "patches of 16 pixels"})


_LAYOUTS: dict[str, Callable[[Shapes], Recognized]] = {
    "init_conv.weight": _deepmind_wide,
    "layer_0.0.conv_2d_1.weight": _deepmind_preact,
    "block2.layer.0.convShortcut.weight": _trades,
    "stem.stem.12.weight": _isotropic,
    "stem.stem.3.weight": _convnext,
    "patch_embed.proj.stem.12.weight": _vit,
    "patch_embed.proj.6.0.weight": _xcit,
}
"""A tensor that marks each layout, and how to tell its members apart."""
