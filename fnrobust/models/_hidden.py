"""Which of a model's weights lie between its first layer and its classifier."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .. import random, tree
from ._counts import blank_images
from .stateless.copies import named_tensors
from .stateless.functional import Run

_NO_PRODUCTS = (F.embedding, F.layer_norm, F.rms_norm)


def hidden_weights(module: nn.Module, shape: tuple[int, ...]) -> list[str]:
    """The names of the trainable matrices and kernels of the hidden layers, for `optim.muon`.

    A pass over images of shape C×H×W shows which weights are used first and last. Those are left
    out, and so are other heads of the classifier's shape, embeddings, norms, depthwise kernels,
    weights that inference does not use, and parameters without "weight" in their names. In
    TorchScript, the order of the parameters stands in for the order of their use.
    """
    params = dict(module.named_parameters())
    tensors = {name: t.detach() for name, t in named_tensors(module)}
    matrices = [k for k, p in params.items() if "weight" in k and p.shape[1:].numel() > 1]
    uses = _Uses({id(tensors[name]): name for name in matrices})
    apply, x = Run(module), blank_images(module, 2, shape)
    with torch.no_grad(), random.forked(random.key(0), x.device), uses:
        apply(tensors, {}, x)
    order = uses.order or matrices
    return [
        name
        for name in dict.fromkeys(order)
        if name != order[0]
        and params[name].shape != params[order[-1]].shape
        and params[name].shape[1] > 1
        and params[name].requires_grad
    ]


class _Uses(TorchFunctionMode):
    """Notes the name of a watched tensor whenever something is computed from it.

    Hooks on the layers would miss a weight that its owner reads without calling the layer.
    """

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names
        self.order: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _NO_PRODUCTS and any(isinstance(t, Tensor) for t in tree.leaves(result)):
            given = map(id, tree.leaves((args, kwargs)))
            self.order += [self.names[each] for each in given if each in self.names]
        return result
