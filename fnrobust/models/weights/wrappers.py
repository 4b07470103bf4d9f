"""Undoing what wrappers add to a state dictionary: prefixes, a normalisation, and other tensors."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ...tree.types import Weights
from ..normalize import Statistics

_STATISTICS = {"mean": "std", "new_mean": "new_std", "mu": "sigma"}
"""The names that a normalisation's mean may have, each with that of its standard deviation."""

_UNUSED = re.compile(
    r"n_averaged$|attacker\.|sub_block1\.|"
    r"([a-z]+_)?(criterion|loss|metrics?|acc|accuracy)(_[a-z0-9]+)?\."
)
"""Tensors that no logits depend on: the count of torch's AveragedModel, the `robustness` package's
second copy of the network, the unused blocks in the Wide ResNet of TRADES, a loss, or a metric."""


class Unwrapped(NamedTuple):
    """A network's own weights, and the normalisation that was saved beside them, if any."""

    weights: Weights
    statistics: Statistics | None


def unwrap(weights: Mapping[str, Tensor], network: nn.Module) -> Unwrapped:
    """The weights under the names that `network` has for them."""
    wanted = network.state_dict().keys()

    def fit(candidate: Unwrapped) -> tuple[int, int]:
        return len(wanted & candidate.weights.keys()), -len(candidate.weights)

    # A network may itself have a part called `model` or `normalize`, so stop where it fits best.
    return max(_unwrap_stepwise(weights, wanted), key=fit)


def statistics_in(weights: Mapping[str, Tensor]) -> Statistics | None:
    """The normalisation that is saved with some weights, whatever their network."""
    return _unwrap_stepwise(weights, ())[-1].statistics


def _unwrap_stepwise(weights: Mapping[str, Tensor], wanted: Collection[str]) -> list[Unwrapped]:
    """The weights as they are, and after taking off each wrapper in turn."""
    steps = [Unwrapped(dict(weights), None)]
    while (step := _without_one_wrapper(*steps[-1], wanted)) is not None:
        steps.append(step)
    return steps


def _without_one_wrapper(
    weights: Weights, statistics: Statistics | None, wanted: Collection[str]
) -> Unwrapped | None:
    prefixes = {name.partition(".")[0] for name in weights}
    if len(prefixes) == 1 and all("." in name for name in weights):
        return Unwrapped({name.partition(".")[2]: t for name, t in weights.items()}, statistics)

    unused = {name for name in weights if _UNUSED.match(name) and name not in wanted}
    if unused:
        return Unwrapped({name: t for name, t in weights.items() if name not in unused}, statistics)

    pair = _find_normalization(weights) if statistics is None else None
    if pair is not None:
        mean, std = (tuple(weights[name].flatten().tolist()) for name in pair)
        return Unwrapped({name: t for name, t in weights.items() if name not in pair}, (mean, std))

    if any("_orig_mod." in name for name in weights):  # A part was compiled.
        renamed = {name.replace("_orig_mod.", ""): t for name, t in weights.items()}
        return Unwrapped(renamed, statistics)
    return None


def _find_normalization(weights: Weights) -> tuple[str, str] | None:
    """The names of the outermost mean and standard deviation, with a value for each channel."""
    outer_names = [name for name in weights if name.count(".") < 2]
    for mean in sorted(outer_names, key=lambda name: name.count(".")):
        layer, dot, leaf = mean.rpartition(".")
        if leaf not in _STATISTICS:
            continue
        std = layer + dot + _STATISTICS[leaf]
        if std in weights and {weights[mean].numel(), weights[std].numel()} <= {1, 3}:
            return mean, std
    return None
