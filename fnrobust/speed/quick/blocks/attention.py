"""Attention with no mask and no dropout."""

from typing import Any

import torch
from torch import Tensor

from ._native import are_plain, call, needs_torch

_MOST_WEIGHTS = 2**19  # Of one head. More leave the cache, and torch's blocks are then quicker.


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if attn_mask is not None or dropout_p or is_causal or not are_plain(query, key, value):
        return None
    if query.ndim != 4 or key.ndim != 4 or key.shape != value.shape:
        return None
    images, heads, queries, features = query.shape
    keys = key.shape[2]
    if key.shape != (images, heads, keys, features) or queries * keys > _MOST_WEIGHTS:
        return None
    scale = features**-0.5 if scale is None else float(scale)
    return _Attention.apply(query, key, value, scale) if scale > 0 and features > 1 else None


def _run(name: str, scale: float, *tensors: Tensor) -> None:
    described = [[each.data_ptr(), *each.stride()] for each in tensors]
    (images, heads, queries, features), keys = tensors[0].shape, tensors[1].shape[2]
    table = torch.tensor(described, dtype=torch.int64, device="cpu")
    call(name, table, scale, images, heads, queries, keys, features)


def _empty_result(like: Tensor, *others: Tensor) -> Tensor:
    """Laid out as torch's output is, which follows the query if all features are contiguous."""
    result = torch.empty_like(like)
    if all(each.stride(-1) == 1 for each in (result, like, *others)):
        return result
    return like.new_empty(like.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale = scale
        output = _empty_result(q, k, v)
        _run("attention", scale, q, k, v, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = ctx.saved_tensors
        if needs_torch(grad):
            weights = (ctx.scale * q @ k.mT).softmax(-1)
            dweights = grad @ v.mT
            dscores = ctx.scale * weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
            return dscores @ k, dscores.mT @ q, weights.mT @ grad, None
        dq, dk, dv = (_empty_result(each) for each in (q, k, v))
        _run("attention_gradients", ctx.scale, q, k, v, grad, dq, dk, dv)
        return dq, dk, dv, None
