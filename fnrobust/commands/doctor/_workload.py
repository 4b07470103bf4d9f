"""Two steps of adversarial training, taken by this library and by plain PyTorch."""

import copy
import statistics
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import attacks, models, optim, random, training
from ...parallel import World

_RADIUS, _STEP_SIZE, _ATTACK_STEPS = 0.5, 0.2, 2
_RATE, _MOMENTUM = 0.01, 0.9
_IMAGES, _CLASSES = 16, 10
_ROUNDS, _ROUND_SECONDS = 3, 0.3


def small_network() -> nn.Module:
    """Smooth, like the L2 attack on it, so that a difference in rounding stays that small."""
    layers: list[nn.Module] = []
    with random.forked(random.key(0)):
        for inputs, outputs in ((3, 16), (16, 32)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.SiLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 8 * 8, _CLASSES))


def residual_network() -> nn.Module:
    return models.create_model(models.ModelSpec("preact_resnet18", _CLASSES), seed=0)


def _batches() -> list[tuple[Tensor, Tensor]]:
    return [
        (random.uniform(key, (_IMAGES, 3, 32, 32)), random.randint(key, _CLASSES, (_IMAGES,)))
        for key in random.split(random.key(1))
    ]


class Steps:
    """The library's training step, with these options of `training.Execution`.

    Attributes:
        change: What the first two steps added to the weights, as one vector on the CPU.
    """

    def __init__(self, module: nn.Module, world: World, **execution: Any) -> None:
        attack = attacks.pgd(
            attacks.l2(_RADIUS), steps=_ATTACK_STEPS, step_size=_STEP_SIZE, start="none"
        )
        self.trainer = training.make_trainer(
            models.functional(module),
            training.Method(training.adversarial(attack), optim.sgd(_RATE, momentum=_MOMENTUM)),
            training.Execution(**{"channels_last": True, "tuned": False, **execution}),
            world=world,
            donate=True,
        )
        self.state = self.trainer.init(random.key(0, world.device))
        for pair in _batches():
            x, y = (t.chunk(world.size)[world.rank].to(world.device) for t in pair)
            self.batch = training.Batch(x, y)
            self.state, _ = self.trainer.step(self.state, self.batch)
        self.change = _change(module, self.state.params)

    def seconds(self, steps: int) -> float:
        """The mean time of further steps."""
        began = time.perf_counter()
        for _ in range(steps):
            self.state, metrics = self.trainer.step(self.state, self.batch)
        metrics["loss"].item()  # Waits for the device.
        return (time.perf_counter() - began) / steps


def plain_change(module: nn.Module) -> Tensor:
    """`Steps.change` from an ordinary loop on the CPU, in float64."""
    trained = copy.deepcopy(module).double()
    optimizer = torch.optim.SGD(trained.parameters(), _RATE, _MOMENTUM)
    for images, y in _batches():
        z = images.double()
        for _ in range(_ATTACK_STEPS):
            z = z.detach().requires_grad_()
            (grad,) = torch.autograd.grad(F.cross_entropy(trained.eval()(z), y), z)
            direction = F.normalize(grad.flatten(1), eps=1e-30).view_as(z)
            # The steps are too short to leave the ball, so only the box needs a projection.
            z = (z + _STEP_SIZE * direction).clamp(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(trained.train()(z.detach()), y).backward()
        optimizer.step()
    return _change(module, dict(trained.named_parameters()))


def _change(module: nn.Module, after: dict[str, Tensor]) -> Tensor:
    changes = [after[name].cpu().double() - before for name, before in module.named_parameters()]
    return torch.cat([change.detach().flatten() for change in changes])


def speedup(quick: Steps, usual: Steps) -> float:
    """The median ratio of their times, over rounds in which they take turns."""
    count = max(int(_ROUND_SECONDS / usual.seconds(1)), 1)
    return statistics.median(usual.seconds(count) / quick.seconds(count) for _ in range(_ROUNDS))
