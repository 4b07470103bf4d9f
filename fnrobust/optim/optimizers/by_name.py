"""Finding an optimiser of torch.optim or timm by a name such as `torch/Adagrad` or `timm/adan`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ...errors import InputError, choose, unknown

OptimizerClass = Callable[..., torch.optim.Optimizer]


def is_adapted(name: str) -> bool:
    """Whether a name has the form `torch/NAME` or `timm/NAME`. A colon would name a factory."""
    return name.lower().startswith(("torch/", "timm/")) and ":" not in name


def optimizer_class(name: str) -> OptimizerClass:
    """The class for `from_torch`. timm's come with the defaults that their name implies."""
    library, _, short_name = name.lower().partition("/")
    find = choose("library of optimisers", library, {"torch": _in_torch, "timm": _in_timm})
    return find(short_name)


def defaults_of(optimizer: OptimizerClass) -> dict[str, Any]:
    """The keywords of an optimiser's constructor, each with its default value or else None."""
    _params, *keywords = inspect.signature(optimizer).parameters.values()
    return {
        keyword.name: None if keyword.default is keyword.empty else keyword.default
        for keyword in keywords
        if keyword.kind not in (keyword.VAR_POSITIONAL, keyword.VAR_KEYWORD)
    }


def _in_torch(name: str) -> OptimizerClass:
    base = torch.optim.Optimizer
    classes = {
        key.lower(): value
        for key, value in vars(torch.optim).items()
        if inspect.isclass(value) and issubclass(value, base) and value is not base
    }
    return choose("optimiser of torch.optim", name, classes)


def _in_timm(name: str) -> OptimizerClass:
    import timm.optim  # It takes seconds to import.

    names: Any = timm.optim.list_optimizers()
    if name not in names:
        raise unknown("optimiser of timm", name, names)
    try:
        return timm.optim.get_optimizer_class(name)
    except (ImportError, AssertionError) as error:  # It comes from apex or bitsandbytes.
        raise InputError(f"timm's optimiser {name!r} cannot be used here: {error}") from error
