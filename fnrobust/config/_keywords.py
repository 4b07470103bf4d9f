"""The keywords that each named part takes, as the library's tables say."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..attacks import THREAT_MODELS
from ..errors import InputError
from ..optim.table import OPTIMIZERS
from ..training.objectives.table import OBJECTIVES
from ._schema import ANNEAL, TRAINING_ATTACKS, VALIDATION_ATTACKS

_ATTACKS = {name: frozenset(row.options) for name, row in TRAINING_ATTACKS.items()}

KEYWORDS: dict[str, dict[str, frozenset[str]]] = {
    "threat.norm": {
        name: frozenset(list(inspect.signature(row.build).parameters)[1:])
        for name, row in THREAT_MODELS.items()
    },
    "attack.name": _ATTACKS,
    "validation.attack": {
        ANNEAL: frozenset({"steps"}),
        **{name: _ATTACKS[name] for name in VALIDATION_ATTACKS},
    },
    "objective.name": {name: row.keywords for name, row in OBJECTIVES.items()},
    "optimizer.name": {name: row.keywords for name, row in OPTIMIZERS.items()},
}
"""By the option that selects the part, and by the part's name."""

_SPOKEN_FOR = frozenset(
    {"box"}  # A run's images lie in [0, 1]. The other keywords have options of their own.
    | {"steps", "step_size", "start", "noise", "project"}
    | {"beta", "criterion", "smoothing", "attack_loss", "soft_labels", "targeted", "clean_pass"}
    | {"attack_in_training_mode", "weight_decay", "mask", "momentum", "nesterov", "betas", "eps"}
    | {"smoothed_attack"}
    | {"hidden", "progress", "world"}  # A run works these out.
)

_KINDS: dict[type, tuple[tuple[type, ...], str]] = {
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    str: ((str,), "text"),
}


def check_kinds(table: str, options: Mapping[str, Any], factory: Callable[..., Any]) -> None:
    """Refuse an entry of a named part's table that is of another kind than its default."""
    for name, value in options.items():
        default = inspect.signature(factory).parameters[name].default
        types, wanted = _KINDS.get(type(default), ((type(value),), ""))
        if type(value) not in types:
            raise InputError(f"{table}.{name} must be {wanted}, but is {value!r}.")


def spare_keywords(key: str, name: str) -> frozenset[str]:
    """Those that a named part takes from its section's `options` table."""
    return KEYWORDS[key].get(name, frozenset()) - _SPOKEN_FOR
