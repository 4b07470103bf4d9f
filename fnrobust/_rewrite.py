"""Quicker CPU kernels for two operations, put into the graphs that inductor compiles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

aten = torch.ops.aten

_LARGE_PRODUCT = 2**24  # Multiply-accumulates, below which oneDNN's set-up outweighs its gain.


@torch.library.custom_op("fnrobust::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a·b + bias by oneDNN. MKL, which torch would use, does not use AVX-512 on AMD's CPUs."""
    if a.is_contiguous() and a.numel() * b.shape[1] >= _LARGE_PRODUCT:
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return a @ b if bias is None else torch.addmm(bias, a, b)


@matmul.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


@torch.library.custom_op("fnrobust::image_gradient", mutates_args=())
def image_gradient(
    grad: Tensor, weight: Tensor, size: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    """A first convolution's input gradient. oneDNN would pad the channels to a whole vector."""
    patches = weight.flatten(1).T @ grad.flatten(2)
    return F.fold(patches, size, weight.shape[2:], padding=padding, stride=stride)  # type: ignore[arg-type]


@image_gradient.register_fake
def _(grad: Tensor, weight: Tensor, size: list[int], *_: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], weight.shape[1], *size)


class Rewrite(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if node.target in (aten.mm.default, aten.addmm.default) and _is_amd():
                _rewrite_product(node)
            elif node.target is aten.convolution_backward.default:
                _rewrite_gradient(node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), str(_is_amd()))


def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _is_plain(node: Any) -> bool:
    return node.meta["val"].is_cpu and node.meta["val"].dtype == torch.float32


def _rewrite_product(node: Any) -> None:
    *bias, a, b = node.args
    is_row = all(each.meta["val"].shape == b.meta["val"].shape[1:] for each in bias)
    if _is_plain(a) and is_row and not node.kwargs and b.meta["val"].numel() >= 2**14:
        node.target, node.args = torch.ops.fnrobust.matmul.default, (a, b, *(bias or [None]))


def _rewrite_gradient(node: Any) -> None:
    grad, x, weight, _, stride, padding, dilation, transposed, _, groups, wanted = node.args
    shape = x.meta["val"].shape
    usual = len(shape) == 4 and groups == 1 and not transposed and set(dilation) == {1}
    if not (usual and _is_plain(grad) and shape[1] <= 3 and list(wanted) == [True, False, False]):
        return
    for user in [user for user in node.users if user.args[1] == 0]:
        user.target = torch.ops.fnrobust.image_gradient.default
        user.args = (grad, weight, [int(side) for side in shape[2:]], stride, padding)
        user.meta["val"] = user.meta["val"].contiguous()
    if not node.users:
        node.graph.erase_node(node)
