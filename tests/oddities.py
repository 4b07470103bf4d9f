"""One small network, written in the many ways in which people write theirs."""

import threading
import warnings
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fnrobust import random


class Plain(nn.Module):
    """Each variant below computes just what this does, from the same tensors."""

    def __init__(self, classes=5, dropout=0.0):
        super().__init__()
        with random.forked(random.key(0)):
            self.conv, self.bn = nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4)
            self.hidden, self.head = nn.Linear(64, 16), nn.Linear(16, classes)
        self.drop = nn.Dropout(dropout)

    def early(self, x):
        return self.drop(self.bn(self.conv(x)).tanh()).flatten(1)

    def late(self, x):
        return self.drop(F.linear(x, self.hidden.weight, self.hidden.bias).tanh())

    def forward(self, x):
        return self.head(self.late(self.early(x - 0.5)))


class Checkpointed(Plain):
    reentrant = False

    def forward(self, x):
        x = x - 0.5
        for part in (self.early, self.late):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "None of the inputs")
                x = checkpoint(part, x, use_reentrant=self.reentrant)
        return self.head(x)


class Reentrant(Checkpointed):
    reentrant = True


class InPlace(Plain):
    def forward(self, x):
        x -= 0.5
        return self.head(self.late(self.early(x)))


class Keeping(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.last, self.seen = self.hidden(torch.ones(64)), []

    def late(self, x):
        self.last = super().late(x)
        self.seen.append(self.last)
        return self.seen[0]


class Caching(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.cache = {}

    def late(self, x):
        if "weight" not in self.cache:
            self.cache["weight"] = self.hidden.weight * 1
        return self.drop(F.linear(x, self.cache["weight"], self.hidden.bias).tanh())


class Closing(Plain):
    """A hook and a lambda refer to the module itself."""

    def __init__(self, **options):
        super().__init__(**options)
        self.bn.register_forward_hook(lambda m, i, output: setattr(self, "caught", output))
        self.finish = lambda x: self.head(self.late(x))

    def forward(self, x):
        self.bn(self.conv(x - 0.5))
        return self.finish(self.drop(self.caught.tanh()).flatten(1))


class Listing(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.pair = [self.hidden.weight, self.hidden.bias]

    def late(self, x):
        return self.drop(F.linear(x, *self.pair).tanh())


class Locked(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.lock = threading.Lock()


class LockedReentrant(Locked, Reentrant):
    pass


class _Scaled(nn.Linear):
    def forward(self, x, gain, *, shift):
        return super().forward(x) * gain + shift


class Arguments(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.head.__class__ = _Scaled

    def forward(self, x):
        return self.head(self.late(self.early(x - 0.5)), 1.0, shift=0.0)


class Attribute(Plain):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x), loss=None)


class Dictionary(Plain):
    def forward(self, x):
        return {"images": x, "logits": super().forward(x)}


class Squeezed(Plain):
    def forward(self, x):
        return super().forward(x).squeeze()


class Unflattened(Plain):
    def forward(self, x):
        return super().forward(x)[:, :, None, None]


class Island(Plain):
    def forward(self, x):
        x = self.late(self.early(x - 0.5))
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float())


def scripted(**options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(Plain(**options))


SAME = [
    Checkpointed,
    Reentrant,
    InPlace,
    Keeping,
    Caching,
    Closing,
    Listing,
    Locked,
    LockedReentrant,
    Arguments,
    Attribute,
    Dictionary,
    Squeezed,
    Unflattened,
    Island,
    scripted,
]


class NoGrad(Plain):
    def early(self, x):
        with torch.no_grad():
            return super().early(x)


class Detached(Plain):
    def forward(self, x):
        return super().forward(x.detach())


class Rounding(Plain):
    def forward(self, x):
        return super().forward((x * 255).round() / 255)


class ThroughNumpy(Plain):
    def forward(self, x):
        return super().forward(torch.from_numpy(x.numpy().copy()))


CUT = {NoGrad: "no_grad", Detached: "detached", Rounding: "rounds", ThroughNumpy: "numpy"}
"""Models whose input has no gradient, and a word of the reason."""
