"""Whether code is running on ordinary tensors, where quicker or stateful means are open."""

import torch


def is_plain_eager() -> bool:
    """False while torch.compile traces, and inside `vmap` or another torch.func transform."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())
