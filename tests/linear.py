"""A linear classifier, whose robustness has a closed form."""

import torch
from torch import nn

from fnrobust import random


def linear(classes=5, count=40):
    """A linear model, with images that touch 0 and 1, and labels that it mostly gets right."""
    with random.forked(random.key(0)):
        model = nn.Sequential(nn.Flatten(), nn.Linear(48, classes))
    x = random.uniform(random.key(1), (count, 3, 4, 4), -0.2, 1.2).clamp(0, 1)
    y = model(x).argmax(1)
    y[::10] = (y[::10] + 1) % classes
    return model, x, y


@torch.no_grad()
def worst_margins(model, x, y, eps, low=0.0, high=1.0):
    """Under Linf, each pixel goes to whichever end of its range favours the rival class."""
    weight, bias = model[1].weight.double(), model[1].bias.double()
    ends = (x.double() - eps).clamp(min=low), (x.double() + eps).clamp(max=high)
    slope = weight - weight[y, None]
    worst = torch.where(slope < 0, *(end.flatten(1)[:, None] for end in ends))
    return (slope * worst).sum(2) + bias - bias[y, None]


def truly_robust(model, x, y, eps, low=0.0, high=1.0):
    return (worst_margins(model, x, y, eps, low, high) <= 0).all(1)
