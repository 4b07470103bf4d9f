"""Finding the logits in what a model returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import OTHER_TASKS, InputError

_ROW_OF_NUMBERS = f"{OTHER_TASKS} Wrap a detector or a segmenter, to give a row for each image."


def logits_of(output: Any, x: Tensor) -> Tensor:
    """N×K logits, from a model's output for the N images `x`."""
    return _with_two_classes(rows_of(output, x))


def rows_of(output: Any, x: Tensor) -> Tensor:
    """`tensor_of`, with axes of length 1 put back or taken away to give a row for each image."""
    found, count = tensor_of(output, x), x.shape[0]
    if found.ndim == 2 and found.shape[0] == count:
        return found
    # K logits of one image, or one logit for each of N images.
    squeezed = found.ndim <= 1 and (count == 1 or found.numel() == count)
    # N×K×1×1, as a last convolution leaves them.
    padded = found.ndim > 2 and found.shape[0] == count and found.shape[1] * count == found.numel()
    if not (squeezed or padded):
        raise InputError(
            f"For {count} images the model must give logits of {count}×classes, but gave "
            f"{tuple(found.shape)}. {_ROW_OF_NUMBERS}"
        )
    return found.reshape(count, -1)


def tensor_of(output: Any, x: Tensor) -> Tensor:
    """The output itself, its attribute or entry `logits`, or the only item of a sequence."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, np.ndarray):
        return torch.as_tensor(output, device=x.device)
    if isinstance(output, Mapping) and "logits" in output:
        return tensor_of(output["logits"], x)
    if hasattr(output, "logits"):
        return tensor_of(output.logits, x)
    if isinstance(output, list) and output and isinstance(output[0], (int, float, list)):
        return torch.tensor(output, device=x.device)  # As JSON gives it.
    if isinstance(output, (tuple, list)) and len(output) == 1:
        return tensor_of(output[0], x)
    raise InputError(
        f"The model must give logits alone, or something with an attribute or an entry `logits`, "
        f"but gave {type(output).__name__}. {_ROW_OF_NUMBERS}"
    )


def _with_two_classes(logits: Tensor) -> Tensor:
    """One logit z stands for two classes. As [0, z], its softmax is the sigmoid's."""
    return torch.cat([torch.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits
