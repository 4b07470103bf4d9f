"""Robust models to evaluate, trained on the packaged sample and kept in the cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fnrobust import attacks, config, data, runs
from fnrobust.files import cache_folder
from fnrobust.parallel import World

RADII = {"linf": 0.1, "l2": 1.5, "l1": 10.0}
"""At 28 pixels."""

_RESNET = {
    "data.size": 32,
    "data.channels": 3,
    "data.limit": 3200,
    "train.epochs": 1,
    "train.batch_size": 32,
    "threat.eps": 0.1,
    "attack.name": "fgsm",
    "optimizer.lr": 1e-3,
}
MODELS = {
    "cnn-apgd": {"train.epochs": 3},
    "cnn-trades": {"train.epochs": 2, "train.seed": 1, "objective.name": "trades"},
    "cnn-l2": {"train.epochs": 3, "train.seed": 2, "threat.norm": "l2", "threat.eps": 1.5},
    "cnn-rounded": {"train.epochs": 3, "train.seed": 3},
    "preactresnet18": {"model.name": "preact_resnet18", **_RESNET},
    "wrn-16-2": {"model.name": "wrn_16_4", "model.options.width": 2, **_RESNET, "train.epochs": 3},
}


class Rounded(nn.Module):
    """Masks its gradients: the input is rounded to 8 levels, by a steep but smooth staircase."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        steps = (7 * x).floor()
        return self.model((steps + torch.sigmoid(80 * (7 * x - steps - 0.5))) / 7)


class Subject(NamedTuple):
    module: nn.Module
    x: Tensor
    y: Tensor


def subject(name: str, count: int, device: torch.device, size: int = 28) -> Subject:
    """A trained model and the first test images, all on the device."""
    world = World(device=device)
    settings = {"validation.every": 0, "execution.compile": False, "data.size": size}
    settings |= {"optimizer.name": "adamw", "optimizer.weight_decay": 0.01}
    settings |= {"objective.smoothing": 0, **MODELS[name]}
    experiment = config.build(config.load(None, settings), world=world)
    out = cache_folder() / "benchmarks" / f"{name}-{size}-{device.type}"
    if not (out / "model.safetensors").exists():
        runs.fit(experiment, out, resume="if-exists", world=world, progress=False)
        (out / "best.safetensors").rename(out / "model.safetensors")
    module = runs.load_checkpoint(out / "model.safetensors").module(ema=False)
    source = data.open_test("fashion-mnist-sample", limit=count)
    (batch,) = data.eval_batches(source, experiment.loader.preprocess, count, world)
    module = Rounded(module) if name.endswith("rounded") else module
    return Subject(module.eval().to(device), batch.x / 255, batch.y)


def scaled_threat(norm: str, size: int) -> attacks.ThreatModel:
    """The radius of the same change to each pixel."""
    eps = RADII[norm] * (size / 28) ** {"linf": 0, "l2": 1, "l1": 2}[norm]
    return attacks.threat_model(norm, eps)


def reference(
    case: Subject, threat: attacks.ThreatModel, only: str | None = None, seed: int = 0
) -> int:
    """The examples that withstand pyautoattack's standard version, or one attack of it."""
    from pyautoattack import AutoAttack

    norm = threat.norm.capitalize()
    attack = AutoAttack(case.module, norm=norm, eps=threat.eps, seed=seed, device=case.x.device)
    if only is not None:
        attack.attacks_to_run = [only]
    attacked = attack.run_standard_evaluation(case.x, case.y)[0]
    with torch.no_grad():
        return int((case.module(attacked).argmax(1) == case.y).sum())
