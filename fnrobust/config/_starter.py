"""The recipe that a command follows when it leaves the method to us.

It is a layer, and not a change of the options' defaults, because files leave options to those.
"""

from collections.abc import Iterable

from ..models._spec import SMALL_CNN
from ._load import Layer, read, recipe

STARTER = "starter"

_NETWORKS = (SMALL_CNN, "quick-cnn")
_METHOD = ("attack.", "objective.", "optimizer.", "schedule.", "perturbation.", "preconditioner.")


def starter_for(layers: Iterable[Layer]) -> list[Layer]:
    """Its layer, or nothing if a layer names weights, another network or a part of the method."""
    for values in (layer.values for layer in layers):
        name = values.get("model.name", SMALL_CNN).lower().replace("_", "-")
        chooses = any(key.startswith(_METHOD) for key in values)
        if chooses or values.get("model.weights") or name not in _NETWORKS:
            return []
    return read(recipe(STARTER).encode(), STARTER, is_recipe=True)
