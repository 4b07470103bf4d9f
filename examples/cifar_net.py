"""A CIFAR-10 network that a CPU can train adversarially in half an hour."""

from torch import Tensor, nn


def _layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_layer(3, 32, 4, 2), _layer(32, 64, stride=2))
        self.down = _layer(64, 96, stride=2)
        self.block = _layer(96, 96)
        self.head = nn.Sequential(nn.Linear(96 * 16, 256), nn.SiLU(), nn.Linear(256, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(self.stem(4 * (x - 0.5)))
        return self.head((x + self.block(x)).flatten(1))


def make() -> nn.Module:
    return Net()
