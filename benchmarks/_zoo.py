"""Models on which to measure the strength of attacks, trained from recipes and kept in the cache.

Constants are chosen on the half `tuning`, and figures are reported on the half `held-out`.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from _trained import Rounded, Subject
from torch import Tensor, nn

from fnrobust import attacks, config, data, models, runs
from fnrobust.files import cache_folder
from fnrobust.parallel import World
from fnrobust.plugins import call_factory


class Saturated(nn.Module):
    """Masks its gradients: the logits are a thousand times as large, and pixels are squashed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return 1000 * self.model(torch.sigmoid(40 * (x - 0.5)))


class Member(NamedTuple):
    """A recipe with its changes, the threats to attack it under, and a mask to wrap it in."""

    half: str
    recipe: str | None
    settings: dict[str, Any]
    threats: str
    mask: Callable[[nn.Module], nn.Module] | None = None


_MNIST = "linf:0.3,l2:1.5,l1:8"
_CIFAR = "linf:8/255,l2:0.5,l1:12"
_FASHION = "linf:0.1,l2:0.8,l1:2.9"

_PGD = {"attack.name": "pgd", "attack.steps": 5, "attack.step_ratio": 0.4, "train.epochs": 10}
_PGD |= {"threat.schedule": "linear", "threat.ramp": 0.6, "data.limit": 6000}
_PGD |= {"optimizer.lr": 0.003, "train.batch_size": 50}
_SMALL = {"data.size": 15, "optimizer.name": "adamw", "optimizer.weight_decay": 0.01}
_SMALL |= {"objective.smoothing": 0, "train.epochs": 3}
_VIT = {"patch_size": 5, "embed_dim": 32, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
_SMALL_VIT = {**_SMALL, "model.name": "vit_tiny_patch16_224", "model.options": _VIT}

ZOO = {
    # With the seeds 0 and 1 one-step training collapses, into networks that mask their gradients.
    "mnist-collapsed": Member("tuning", "mnist-fast-fgsm", {"train.seed": 0}, _MNIST),
    "fashion-cnn": Member("tuning", None, _SMALL, _FASHION),
    "fashion-rounded": Member("tuning", None, _SMALL, _FASHION, Rounded),
    "cifar10-quick-1": Member("tuning", "cifar10-quick", {"train.seed": 1}, _CIFAR),
    "mnist-fgsm": Member("held-out", "mnist-fast-fgsm", {"train.seed": 2}, _MNIST),
    "mnist-pgd": Member("held-out", "mnist-fast-fgsm", _PGD, _MNIST),
    "fashion-vit": Member("held-out", None, _SMALL_VIT, _FASHION),
    "fashion-saturated": Member("held-out", None, _SMALL, _FASHION, Saturated),
    "cifar10-quick": Member("held-out", "cifar10-quick", {}, _CIFAR),
}


class Case(NamedTuple):
    name: str
    subject: Subject
    threats: list[attacks.ThreatModel]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=int, default=200, help="test images of each model")
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--model", action="append", choices=ZOO, help="in place of a half")
    parser.add_argument("--norm", action="append", help="only under this norm")
    parser.add_argument("--data", type=Path, metavar="DIR", help="with mnist/ and cifar10/")
    parser.add_argument(
        "--extra",
        nargs=4,
        action="append",
        default=[],
        metavar=("FILE.py:FACTORY", "WEIGHTS", "FILE.npz", "NORM:RADIUS,..."),
        help="a model of your own, in place of a half",
    )


def cases(options: argparse.Namespace) -> Iterator[Case]:
    """The models that the options of `add_options` ask for."""
    names = options.model or []
    if not names and not options.extra:
        names = [name for name, member in ZOO.items() if member.half == options.half]
        names = names[:1] if options.quick else names
    for name in names:
        yield Case(name, _trained(ZOO[name], options), _threats(ZOO[name].threats))
    for factory, weights, images, threats in options.extra:
        module = models.load_weights(call_factory(factory), weights).eval().to(options.device)
        arrays = {
            key: torch.from_numpy(array[: options.limit]) for key, array in np.load(images).items()
        }
        x = arrays["images"].reshape(*arrays["images"].shape[:3], -1).permute(0, 3, 1, 2) / 255
        subject = Subject(
            module, x.contiguous().to(options.device), arrays["labels"].long().to(options.device)
        )
        yield Case(f"{Path(weights).parent.name}/{Path(weights).stem}", subject, _threats(threats))


def _threats(text: str) -> list[attacks.ThreatModel]:
    return [attacks.threat_model(*each.split(":")) for each in text.split(",")]


def _trained(member: Member, options: argparse.Namespace) -> Subject:
    """The last weights of the member's run. Members that differ only in their mask share one."""
    owner = next(name for name, other in ZOO.items() if other[1:3] == member[1:3])
    settings = {"validation.every": 0, "execution.compile": False, **member.settings}
    source = config.load(member.recipe).data.source
    if options.data and member.recipe:
        source = settings["data.source"] = str(options.data / source)
    world = World(device=options.device)
    out = cache_folder() / "benchmarks" / "zoo" / owner
    if not (out / "model.safetensors").exists():
        experiment = config.build(config.load(member.recipe, settings), world=world)
        runs.fit(experiment, out, resume="if-exists", world=world, progress=False)
        (out / "last.safetensors").rename(out / "model.safetensors")
    checkpoint = runs.load_checkpoint(out / "model.safetensors")
    module = checkpoint.module(ema=False)
    module = member.mask(module) if member.mask else module
    test = data.open_test(source, limit=options.limit)
    (batch,) = data.eval_batches(test, checkpoint.preprocess, options.limit, world)
    return Subject(module.eval().to(options.device), batch.x / 255, batch.y)
