"""The networks of training for proofs: a chain of layers, through which intervals grow slowly."""

from collections.abc import Sequence

from torch import nn

from ...errors import InputError
from .registry import CIFAR, register


class PlainCNN(nn.Sequential):
    """Convolutions and a hidden layer, each with a ReLU, and by default with batch norm.

    By default it is the CNN7 of Shi et al. (2021).

    Args:
        convs: The channels, the kernel's side and the stride of each convolution.
    """

    def __init__(
        self,
        *,
        in_chans: int,
        num_classes: int,
        img_size: int | tuple[int, int],
        convs: Sequence[Sequence[int]] = ((64, 3, 1), (64, 3, 1), (128, 3, 2), *[(128, 3, 1)] * 2),
        hidden: int = 512,
        batch_norm: bool = True,
    ) -> None:
        if hidden < 1 or any(len(conv) != 3 or min(conv) < 1 for conv in convs):
            raise InputError(
                "cnn7 needs [channels, kernel, stride] for each convolution and a hidden layer, "
                f"all above 0, but has convs = {list(convs)} and hidden = {hidden}."
            )
        height, width = (img_size, img_size) if isinstance(img_size, int) else img_size
        channels = in_chans
        layers: list[nn.Module] = []
        for outputs, kernel, stride in convs:
            padding = (kernel - 1) // 2
            conv = nn.Conv2d(channels, outputs, kernel, stride, padding)
            layers += [conv, nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(), nn.ReLU()]
            channels = outputs
            height, width = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
            if min(height, width) < 1:
                raise InputError(f"The images are too small for cnn7 with convs = {list(convs)}.")
        linear = nn.Linear(channels * height * width, hidden)
        norm = nn.BatchNorm1d(hidden) if batch_norm else nn.Identity()
        super().__init__(
            *layers, nn.Flatten(), linear, norm, nn.ReLU(), nn.Linear(hidden, num_classes)
        )


register("cnn7", PlainCNN, {**CIFAR, "fixed_input_size": True})
