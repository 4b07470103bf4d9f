"""Cropping the network around a tile changes no bound."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fnrobust import bounds, threats
from fnrobust.bounds._tiles import tiles

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Sliding(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, 2, (3, 2)), nn.BatchNorm2d(2)
        self.same = nn.Conv2d(2, 2, (2, 3), padding="same", dilation=(1, 2))
        self.strided, self.shortcut = nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(2, 2, 1, 2)
        self.last = nn.Conv2d(2, 1, 3, padding=1)
        self.register_buffer("by_place", torch.randn(11, 9))

    def forward(self, x):
        x = self.norm(self.first(4 * x - 2)).relu()
        x = F.max_pool2d(self.same(x).relu(), 3, 1, 1)
        x = F.silu(self.strided(x) + self.shortcut(x))
        return (self.last(x) * self.by_place).tanh().flatten(1)


@pytest.mark.parametrize("threat", [threats.linf(0.03), threats.l2(0.2)], ids=["linf", "l2"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tiles_give_the_bounds_of_the_whole_map(device, threat, monkeypatch):
    torch.manual_seed(0)
    module, x = Sliding().to(device), torch.rand(2, 1, 23, 19).to(device)
    network = bounds.trace(module, x).bind(dtype=torch.float64)
    region = bounds.region_of(threat, x.double())
    tiled = bounds.crown(network, region, rounding=True)
    sources = [network[index].inputs[0] for index in tiled.steps]
    assert [len(list(tiles(tiled, index))) for index in sources] == [30, 30, 30, 9, 1]

    monkeypatch.setattr("fnrobust.bounds._tiles._SIDE", 99)
    whole = bounds.crown(network, region, rounding=True)
    torch.testing.assert_close(tiled.values, whole.values, rtol=0, atol=1e-9)
