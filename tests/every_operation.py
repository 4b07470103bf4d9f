"""Small random networks that between them use every operation that has bounds."""

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

SHAPE = (2, 7, 6)
CLASSES = 4

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": lambda x: F.relu6(4 * x),
    "hardtanh": lambda x: F.hardtanh(x, -0.3, 0.1),
    "clamp": lambda x: x.clamp(-0.2, 0.7),
    "clip": lambda x: x.clip(max=0.1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0.2),
    "threshold": lambda x: F.threshold(x, 0.1, 0.1),
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "elu": lambda x: F.elu(x, 2.0),
    "celu": lambda x: F.celu(x, 0.3),
    "selu": F.selu,
    "softplus": lambda x: F.softplus(x, 3),
    "log_sigmoid": F.logsigmoid,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "swish": lambda x: x.sigmoid() * x,
}


def _in_place(x):
    x = x.clone()
    view = x[:, 1]
    x[:, 1, 0] = 2
    x[:, :2] *= -2
    x.add_(1).relu_()
    return view


POOLS = [
    lambda x: F.max_pool2d(x, 2),
    lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (1, 2), ceil_mode=True),
    lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[0],
    lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    lambda x: x.amax((2, 3)),
    lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    lambda x: F.avg_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True, count_include_pad=False),
    lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    lambda x: x.mean((-1, 1)),
    lambda x: x.sum(2, keepdim=True),
    lambda x: x - x.mean((2, 3), keepdim=True),
    lambda x: torch.add(1 - x, x.flip(1), alpha=-0.5) / -3,
    lambda x: -x + torch.ones_like(x),
    lambda x: torch.linspace(-1, 1, 14, dtype=x.dtype, device=x.device).view(2, 7) @ x,
]

MOVES = [
    lambda x: x.permute(0, 3, 1, 2)[:, 1::2].transpose(1, 2),
    lambda x: F.pad(x, (1, 0, -1, 2), value=0.3),
    lambda x: F.pad(x, (1, 2, 0, 1), "reflect")[:, [2, 0, 0]],
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 3).roll(1, 2),
    lambda x: torch.stack([x[:, 0], x[:, 0]], 1).repeat(1, 2, 1, 1),
    lambda x: F.pixel_shuffle(x, 2).unsqueeze(1).squeeze(2),
    lambda x: F.dropout(x, 0.5, training=False).contiguous().to(x.dtype),
    _in_place,
]


class SideBySide(nn.Module):
    """Each of some functions acts on one hidden map, so that bounds stay tight."""

    def __init__(self, functions):
        super().__init__()
        self.first, self.functions = nn.Conv2d(SHAPE[0], 4, 3, padding=1), list(functions)
        with torch.no_grad():
            width = self.features(torch.zeros(1, *SHAPE)).shape[1]
        self.last = nn.Linear(width, CLASSES)

    def features(self, x):
        hidden = self.first(4 * x - 2)
        return torch.cat([function(hidden).flatten(1) for function in self.functions], 1)

    def forward(self, x):
        return self.last(self.features(x))


class Deep(nn.Module):
    """Layers with weights, in all their forms, one after another."""

    def __init__(self):
        super().__init__()
        self.normalize = torchvision.transforms.Normalize([0.1, 0.0], [1.0, 2.0])
        self.register_buffer("deviation", torch.tensor([0.2, 0.4]).view(1, 2, 1, 1))
        self.stem = nn.Conv2d(2, 4, (3, 2), (2, 1), (2, 1), padding_mode="circular", bias=False)
        self.norm, self.prelu = nn.BatchNorm2d(4), nn.PReLU(4)
        self.grouped = nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2), groups=2)
        self.strided = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 2, 2))
        self.hidden, self.flat_norm = nn.Linear(18, 8), nn.BatchNorm1d(8, affine=False)
        self.head = nn.Parameter(torch.randn(8, CLASSES))
        self.hidden.register_forward_hook(lambda layer, inputs, output: 2 * output)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.prelu.weight):
            nn.init.normal_(tensor)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, x):
        x -= torch.tensor([0.4, 0.6], dtype=torch.float64).type_as(x).view(2, 1, 1).expand_as(x)
        x = F.relu(self.norm(self.stem(self.normalize(x) / self.deviation)), inplace=True)
        x = self.prelu(x + self.grouped(x))
        x = F.silu(self.strided(x)).view(x.size(0), -1)
        return self.flat_norm(self.hidden(x)).relu() @ self.head


NETWORKS = {
    "activations": lambda: SideBySide(ACTIVATIONS.values()),
    "pools": lambda: SideBySide(POOLS),
    "moves": lambda: SideBySide(MOVES),
    "deep": Deep,
}
