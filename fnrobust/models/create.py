"""From a `ModelSpec` to a module."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .. import random
from ..errors import InputError, RunError
from ..tree.types import Weights
from .lora import add_lora
from .normalize import Normalized
from .origins import ModelDefaults, parse_origin
from .spec import ModelSpec
from .surgery import add_blurpool, set_batch_norm, split_batch_norm


def create_model(
    spec: ModelSpec, *, pretrained: bool = False, seed: int | None = None
) -> nn.Module:
    """A module from [0, 1] images to logits.

    Args:
        pretrained: Download the named model's weights. With another number of classes, the
            classifier is new.
        seed: Decides the initial weights, and leaves torch's generator as it was. With none, they
            are drawn from that generator, as a module's usually are.
    """
    with nullcontext() if seed is None else random.forked(random.key(seed, "cpu")):
        network = _build_network(spec, pretrained)
    if spec.bn_momentum is not None:
        set_batch_norm(network, "momentum", spec.bn_momentum)
    if spec.bn_eps is not None:
        set_batch_norm(network, "eps", spec.bn_eps)
    if spec.blurpool:
        add_blurpool(network)
    if spec.bn_splits > 1:
        split_batch_norm(network, spec.bn_splits)
    if spec.lora:
        add_lora(network, spec.lora, spec.lora_on, seed)
    if spec.statistics is None:
        return network
    return Normalized(network, *spec.statistics)


def model_defaults(name: str) -> ModelDefaults | None:
    """A named model's own preprocessing and normalisation. An unknown name is an error.

    `small-cnn` and factories have none: they take images as they come.
    """
    return parse_origin(name).defaults()


def create_for_weights(spec: ModelSpec, weights: Weights) -> nn.Module:
    """`create_model` for a stored spec, which must not exhaust the memory whatever it claims.

    The model is refused as soon as it is far larger than the weights that are to fill it.
    """
    if parse_origin(spec.name).is_users_own:
        return create_model(spec, seed=0)
    too_large = InputError(
        f"The weights do not fit the model. The checkpoint describes a {spec.name} with "
        f"{spec.classes:,} classes that is far larger than the tensors which it holds."
    )
    longest_side = max((side for t in weights.values() for side in t.shape), default=0)
    if spec.classes > longest_side:
        raise too_large
    # Constructors replace some layers as they go, so they may register more than they keep.
    most_tensors = 8 * len(weights) + 1000
    most_values = 4 * sum(t.numel() for t in weights.values()) + 2**23
    with _limiting_parameters(most_tensors, most_values, too_large):
        return create_model(spec, seed=0)


def _build_network(spec: ModelSpec, pretrained: bool) -> nn.Module:
    origin = parse_origin(spec.name)
    try:
        return origin.build(spec, pretrained=pretrained)
    except InputError:
        raise
    except OSError as error:
        raise RunError(f"Could not fetch the weights of {spec.name}: {error}") from error
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        options = f" with {spec.options}" if spec.options else ""
        raise InputError(
            f"Cannot build {spec.name} for {spec.size[0]}×{spec.size[1]} images{options}: "
            f"{type(error).__name__}: {error}"
        ) from error


@contextmanager
def _limiting_parameters(tensors: int, values: int, error: Exception) -> Iterator[None]:
    """Raise once this thread has made more parameters. Layers fill theirs in only afterwards."""
    thread = threading.get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal tensors, values
        if threading.get_ident() == thread and not nn.parameter.is_lazy(parameter):
            tensors -= 1
            values -= parameter.numel()
            if tensors < 0 or values < 0:
                raise error

    with register_module_parameter_registration_hook(count):
        yield
