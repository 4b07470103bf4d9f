"""Our options for inductor, the default backend of torch.compile, and two passes over its graphs.

Importing this module imports the compiler, which takes seconds.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

aten = torch.ops.aten

_LARGE_PRODUCT = 2**24  # Multiply-accumulates, below which oneDNN's set-up outweighs its gain.
_LARGE_MATRIX = 2**14


def options() -> dict[str, Any]:
    return {
        # Every leaf's update reads the rate, and trying to fuse all such pairs takes minutes.
        "max_fusion_buffer_group_pairwise_attempts": 16,
        "post_grad_custom_pre_pass": SpellOutAlpha(),
        "post_grad_custom_post_pass": ProductsByOneDNN(),
    }


class SpellOutAlpha(CustomGraphPass):
    """Writes add(a, b, alpha=k) as a + k·b.

    Inductor fuses a matrix product and a sum into addmm without looking at alpha. The gradient of
    a linear layer is such a product, so its momentum would be 1.
    """

    def __call__(self, graph: Any) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
            a, b = node.args
            alpha = node.kwargs.get("alpha", 1)
            if isinstance(alpha, int | float) and alpha != 1 and isinstance(b, fx.Node):
                with graph.inserting_before(node):
                    scaled = graph.call_function(aten.mul.Tensor, (b, alpha))
                scaled.meta["val"] = b.meta["val"] * alpha
                node.args, node.kwargs = (a, scaled), {}

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))  # Part of the key of inductor's cache.


class ProductsByOneDNN(CustomGraphPass):
    """On AMD's CPUs, gives large matrix products to oneDNN. MKL runs at half its speed on Zen 5."""

    def __call__(self, graph: Any) -> None:
        if not _is_amd():
            return
        for node in graph.nodes:
            if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
                _replace_product(node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), str(_is_amd()))


def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _replace_product(node: Any) -> None:
    a, b = node.args[-2:]
    bias = node.args[0] if node.target is aten.addmm.default else None
    matrix = b.meta["val"]
    if bias is not None and bias.meta["val"].shape != matrix.shape[1:]:
        return  # oneDNN adds only a row.
    if matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() >= _LARGE_MATRIX:
        node.target, node.args = torch.ops.fnrobust.matmul.default, (a, b, bias)


@torch.library.custom_op("fnrobust::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a·b + bias."""
    if a.is_contiguous() and a.numel() * b.shape[1] >= _LARGE_PRODUCT:
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return a @ b if bias is None else torch.addmm(bias, a, b)


@matmul.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])
