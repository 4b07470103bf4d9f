"""The networks of training for proofs: a chain of layers, through which intervals grow slowly."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...errors import InputError, check_range
from .registry import CIFAR, register

_RISE = 0.03
"""The range of pixel values over which a threshold's map climbs."""


class Thresholds(nn.Module):
    """For each channel and threshold, a map that climbs from 0 to 1 as a pixel passes it.

    A pixel that the attacker cannot move across a threshold has an interval of no width there.
    On nearly binary images, training for proofs would otherwise spend two layers on learning this.
    """

    def __init__(self, thresholds: Sequence[float]) -> None:
        super().__init__()
        for each in thresholds:
            check_range("A threshold", each, above=0, below=1)
        self.thresholds = tuple(thresholds)

    def forward(self, x: Tensor) -> Tensor:
        rising = torch.cat([(x - each) / _RISE + 0.5 for each in self.thresholds], 1)
        return rising.clamp(0, 1)


class PlainCNN(nn.Sequential):
    """Convolutions and a hidden layer, each with batch norm and a ReLU.

    By default it is the CNN7 of Shi et al. (2021).

    Args:
        convs: The channels, the kernel's side and the stride of each convolution.
        thresholds: The first layer sees on which side of each a pixel is, and not its value.
            They are for pixels in [0, 1], so leave the images unnormalised.
    """

    def __init__(
        self,
        *,
        in_chans: int,
        num_classes: int,
        img_size: int | tuple[int, int],
        convs: Sequence[Sequence[int]] = ((64, 3, 1), (64, 3, 1), (128, 3, 2), *[(128, 3, 1)] * 2),
        hidden: int = 512,
        thresholds: Sequence[float] = (),
    ) -> None:
        if hidden < 1 or any(len(conv) != 3 or min(conv) < 1 for conv in convs):
            raise InputError(
                "cnn7 needs [channels, kernel, stride] for each convolution and a hidden layer, "
                f"all above 0, but has convs = {list(convs)} and hidden = {hidden}."
            )
        height, width = (img_size, img_size) if isinstance(img_size, int) else img_size
        channels = in_chans * max(len(thresholds), 1)
        layers: list[nn.Module] = [Thresholds(thresholds)] if thresholds else []
        for outputs, kernel, stride in convs:
            padding = (kernel - 1) // 2
            conv = nn.Conv2d(channels, outputs, kernel, stride, padding)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU()]
            channels = outputs
            height, width = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
            if min(height, width) < 1:
                raise InputError(f"The images are too small for cnn7 with convs = {list(convs)}.")
        linear = nn.Linear(channels * height * width, hidden)
        layers += [nn.Flatten(), linear, nn.BatchNorm1d(hidden), nn.ReLU()]
        super().__init__(*layers, nn.Linear(hidden, num_classes))


register("cnn7", PlainCNN, {**CIFAR, "fixed_input_size": True})
