"""A linear classifier of the toy images, whose robustness under Linf has a closed form."""

import torch
import toys
from torch import nn

SOURCE = """import torch
from torch import nn


def make():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    with torch.no_grad():
        model[1].weight.copy_(torch.eye(3).repeat_interleave(64, 1) / 4)
        model[1].bias.zero_()
    return model
"""


def model():
    """Each logit is the brightness of one channel."""
    scope = {}
    exec(SOURCE, scope)
    return scope["make"]()


def tensors(count=40, seed=3):
    pixels, labels = toys.images(count, seed)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels)


def robust(x, y, eps):
    """The worst image has the label's channel as dark, and the others as bright, as allowed."""
    own = nn.functional.one_hot(y, 3).bool()[:, :, None, None]
    worst = torch.where(own, x - eps, x + eps).clamp(0, 1)
    return worst.sum((2, 3)).argmax(1) == y
