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


@torch.no_grad()
def extremes(model, x, eps):
    """The lowest and the highest value of each output within the Linf ball."""
    low, high = (x - eps).clamp(0, 1).flatten(1), (x + eps).clamp(0, 1).flatten(1)
    centre, reach = model((low + high) / 2), (high - low) / 2 @ model[1].weight.abs().T
    return centre - reach, centre + reach


def truly_robust(model, x, y, eps, low=0.0, high=1.0):
    return (worst_margins(model, x, y, eps, low, high) <= 0).all(1)


@torch.no_grad()
def withstands(model, x, y, norm, eps):
    """Who is robust under "linf", "l2", "l0" or "patch". Under L2 the box must be out of reach."""
    if norm == "linf":
        return truly_robust(model, x, y, eps)
    clean = worst_margins(model, x, y, 0.0)
    slope = (model[1].weight - model[1].weight[y, None]).double().view(*clean.shape, *x.shape[1:])
    gains = (slope * ((slope > 0).double() - x[:, None])).sum(2)  # Of each position, at its best.
    if norm == "l2":
        rise = eps * slope.flatten(2).norm(dim=2)
    elif norm == "l0":
        rise = gains.flatten(2).topk(eps).values.sum(2)
    else:
        rise = gains.unfold(2, eps, 1).unfold(3, eps, 1).sum((4, 5)).amax((2, 3))
    return (clean + rise <= 0).all(1)


def spread_out(classes=5, count=40, side=8, low=0.0, high=1.0):
    """A linear model with wide margins, of which a few pixels overturn some and not others."""
    patterns = random.uniform(random.key(2), (classes, 3, side, side), -1, 1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * side**2, classes))
    model[1].weight.data, model[1].bias.data = patterns.flatten(1), -patterns.sum((1, 2, 3)) / 2
    y = torch.arange(count) % classes
    strength = torch.linspace(0, 0.4, count).view(-1, 1, 1, 1)
    noise = random.uniform(random.key(3), (count, 3, side, side), -0.3, 0.3)
    return model, (0.5 + strength * patterns[y] + noise).clamp(low, high), y


def idle(score, x, key):
    return x
