"""Which of a model's weights lie between its first layer and its classifier."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import random, tree
from ..torch_internals.intercept import Intercept
from ._counts import blank_images
from .stateless.copies import named_tensors
from .stateless.functional import ModuleApply

_NO_PRODUCTS = (F.embedding, F.layer_norm, F.rms_norm)


def hidden_weights(module: nn.Module, shape: tuple[int, ...]) -> list[str]:
    """The names of the trainable matrices and kernels of the hidden layers, for `optim.muon`.

    A pass over images of shape C×H×W shows which weights are used first and last. Those are left
    out, and so are other heads of the classifier's shape, embeddings, norms, depthwise kernels,
    weights that inference does not use, and parameters without "weight" in their names. In
    TorchScript, the order of the parameters stands in for the order of their use.
    """
    params = dict(module.named_parameters())
    matrices = [k for k, p in params.items() if "weight" in k and p.shape[1:].numel() > 1]
    order = _order_of_use(module, matrices, shape) or matrices
    return [
        name
        for name in dict.fromkeys(order)
        if name != order[0]
        and params[name].shape != params[order[-1]].shape
        and params[name].shape[1] > 1
        and params[name].requires_grad
    ]


def _order_of_use(module: nn.Module, names: list[str], shape: tuple[int, ...]) -> list[str]:
    """One of these names for each time that a pass computes something from its weight.

    Hooks on the layers would miss a weight that its owner reads without calling the layer.
    """
    tensors = {name: t.detach() for name, t in named_tensors(module)}
    watched = {id(tensors[name]): name for name in names}
    order: list[str] = []

    def note(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func not in _NO_PRODUCTS and any(isinstance(t, Tensor) for t in tree.leaves(result)):
            order.extend(watched[id(t)] for t in tree.leaves((args, kwargs)) if id(t) in watched)
        return result

    apply, x = ModuleApply(module), blank_images(module, 2, shape)
    with torch.no_grad(), random.forked(random.key(0), x.device), Intercept(note):
        apply(tensors, {}, x)
    return order
