"""Which published architecture a file of weights belongs to, from its names and shapes."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ._normalize import DEEPMIND

Shapes = dict[str, tuple[int, ...]]


class Recognized(NamedTuple):
    """An architecture, with guesses at what its tensors cannot show.

    Attributes:
        options: For its constructor.
        normalization: As `--normalization` takes it.
        size: The side of the images.
        assumed: What else was guessed, in words, each with the option that overrides it.
    """

    name: str
    options: dict[str, Any]
    normalization: str
    size: int
    assumed: dict[str, str]

    def assumptions(self, given: Mapping[str, Any]) -> str:
        """In words, those guesses that `given` leaves open: options, normalization and size."""
        plain = self.normalization == "none"
        guesses = {
            **self.assumed,
            "normalization": "no normalisation"
            if plain
            else f"the normalisation {self.normalization}",
            "size": f"images of {self.size} pixels",
        }
        left = [words for key, words in guesses.items() if given.get(key) is None]
        return f"recognised as {self.name}" + f", assuming {', '.join(left)}" * bool(left)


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
    statistics = DEEPMIND.get(shapes["logits.weight"][0], DEEPMIND[10])
    written = "/".join(",".join(map(str, values)) for values in statistics)
    return Recognized(f"dm_{name}", {}, written, 32, {"act_layer": "SiLU"})


def _deepmind_wide(shapes: Shapes) -> Recognized:
    return _deepmind(_wide(shapes, "layer.0.block", "logits.weight"), shapes)


def _deepmind_preact(shapes: Shapes) -> Recognized:
    return _deepmind(f"preact_resnet{ {2: 18, 3: 34}[_count(shapes, 'layer_0')] }", shapes)


def _trades(shapes: Shapes) -> Recognized:
    name = _wide(shapes, "block1.layer", "fc.weight")
    return Recognized(name, {}, "none", 32, {"act_layer": "ReLU"})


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
    normalization = "none" if classes == 1000 else "half"
    return Recognized(name, {}, normalization, 224, {"patch_size": "patches of 16 pixels"})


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
