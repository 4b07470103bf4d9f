"""Which published architecture a file of weights belongs to, from its names and shapes."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..models.normalize import DEEPMIND, statistics_as_text

Shapes = dict[str, tuple[int, ...]]


class Recognized(NamedTuple):
    """An architecture, with guesses at what its tensors cannot show.

    Attributes:
        options: For its constructor.
        normalization: As `--normalization` takes it, or None if published weights differ in it.
        size: The side of the images.
        assumed: What else was guessed, in words, by the option that overrides each.
    """

    name: str
    options: dict[str, Any]
    normalization: str | None
    size: int
    assumed: dict[str, str]

    def without(self, options: Collection[str]) -> "Recognized":
        """The same, less the assumptions that these options override."""
        assumed = {key: words for key, words in self.assumed.items() if key not in options}
        return self._replace(assumed=assumed)


def needs_recognition(name: str) -> bool:
    """Whether a model's normalisation depends on its weights, as DeepMind's does on the classes."""
    return name.lower().startswith("dm_")


def recognize(weights: Mapping[str, Tensor]) -> Recognized | None:
    """The architecture, under any prefix that wrappers add. Loading it then checks every tensor."""
    for marker, identify in _LAYOUTS.items():
        found = [name for name in weights if name == marker or name.endswith(f".{marker}")]
        if not found:
            continue
        prefix = min(found, key=len).removesuffix(marker)
        shapes = {
            name.removeprefix(prefix): tuple(tensor.shape)
            for name, tensor in weights.items()
            if name.startswith(prefix)
        }
        try:
            return identify(shapes)
        except (LookupError, ValueError):  # Another layout has a tensor of this name.
            continue
    return None


def _count_layers(shapes: Shapes, prefix: str) -> int:
    """How many numbered layers follow a prefix."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    matches = (pattern.match(name) for name in shapes)
    return len({match[1] for match in matches if match})


def _wide_resnet_name(shapes: Shapes, blocks: str, head: str) -> str:
    _, features = shapes[head]
    depth, width = 6 * _count_layers(shapes, blocks) + 4, features // 64
    return f"wrn_{depth}_{width}"


def _deepmind(name: str, shapes: Shapes) -> Recognized:
    statistics = DEEPMIND.get(shapes["logits.weight"][0])
    normalization = statistics_as_text(statistics) if statistics else None
    return Recognized(f"dm_{name}", {}, normalization, 32, {"act_layer": "SiLU"})


def _deepmind_wide(shapes: Shapes) -> Recognized:
    return _deepmind(_wide_resnet_name(shapes, "layer.0.block", "logits.weight"), shapes)


def _deepmind_preact(shapes: Shapes) -> Recognized:
    depth = {2: 18, 3: 34}[_count_layers(shapes, "layer_0")]
    return _deepmind(f"preact_resnet{depth}", shapes)


def _trades(shapes: Shapes) -> Recognized:
    name = _wide_resnet_name(shapes, "block1.layer", "fc.weight")
    return Recognized(name, {}, None, 32, {"act_layer": "ReLU"})


def _convnext(shapes: Shapes) -> Recognized:
    width, depth = shapes["head.fc.weight"][1], _count_layers(shapes, "stages.2.blocks")
    sizes = {(768, 9): "tiny", (768, 27): "small", (1024, 27): "base", (1536, 27): "large"}
    name = f"convnext_{sizes[width, depth]}_convstem"
    return Recognized(name, {}, "none", 224, {"act_layer": "GELU"})


def _isotropic(shapes: Shapes) -> Recognized:
    size = {384: "small", 432: "wide", 768: "base", 1024: "large"}[shapes["head.weight"][1]]
    return Recognized(f"convnext_iso_{size}_convstem", {}, "none", 224, {"act_layer": "GELU"})


def _vit(shapes: Shapes) -> Recognized:
    _, positions, width = shapes["pos_embed"]
    size = {384: "small", 512: "medium", 768: "base"}[width]
    normalization = "imagenet" if size == "small" else "none"
    side = 16 * math.isqrt(positions)
    return Recognized(f"vit_{size}_convstem", {}, normalization, side, {"act_layer": "GELU"})


def _xcit(shapes: Shapes) -> Recognized:
    classes, width = shapes["head.weight"]
    heads, depth = shapes["blocks.0.attn.temperature"][0], _count_layers(shapes, "blocks")
    name = {
        (12, 128, 4): "xcit_n12",
        (12, 384, 8): "xcit_s12",
        (12, 512, 8): "xcit_m12",
        (12, 768, 16): "xcit_l12",
        (12, 768, 8): "xcit_l12_h8",
    }[depth, width, heads]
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
