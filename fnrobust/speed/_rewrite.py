"""A pass over inductor's graphs that gives large matrix products on AMD's CPUs to oneDNN."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

aten = torch.ops.aten

_LARGE_PRODUCT = 2**24  # Multiply-accumulates, below which oneDNN's set-up outweighs its gain.


@torch.library.custom_op("fnrobust::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a·b + bias by oneDNN. MKL, which torch would use, runs at half its speed on Zen 5."""
    if a.is_contiguous() and a.numel() * b.shape[1] >= _LARGE_PRODUCT:
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return a @ b if bias is None else torch.addmm(bias, a, b)


@matmul.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


class Rewrite(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.nodes if _is_amd() else ():
            if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
                _rewrite(node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), str(_is_amd()))


def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _rewrite(node: Any) -> None:
    *bias, a, b = node.args
    matrix = b.meta["val"]
    is_row = all(each.meta["val"].shape == matrix.shape[1:] for each in bias)
    if matrix.is_cpu and matrix.dtype == torch.float32 and is_row and matrix.numel() >= 2**14:
        node.target, node.args = torch.ops.fnrobust.matmul.default, (a, b, *(bias or [None]))
