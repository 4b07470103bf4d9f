"""An ordinary eager loop with the recipe of Wong et al. 2020. fnrobust gives it only its inputs.

python _wong.py SOURCE MODEL EPOCHS SEED DEVICE FOLDER leaves the weights of each epoch in FOLDER.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from fnrobust import data, models

EPS, STEP, BATCH, PAD = 8 / 255, 10 / 255, 128, 4


def network(name: str, classes: int, seed: int = 0) -> nn.Module:
    own = models.model_defaults(name)
    spec = models.ModelSpec(name, classes, mean=own.mean, std=own.std)
    return models.create_model(spec, seed=seed)


def augmented(padded: Tensor, rows: Tensor) -> Tensor:
    """A random crop and flip of each image, from bytes in N×H×W×C to floats in channels-last."""
    count, device = len(rows), padded.device
    down, across = (
        torch.arange(side - 2 * PAD, device=device)
        + torch.randint(2 * PAD + 1, (count, 1), device=device)
        for side in padded.shape[1:3]
    )
    across = torch.where(torch.rand(count, 1, device=device) < 0.5, across.flip(1), across)
    return padded[rows[:, None, None], down[:, :, None], across[:, None]].permute(0, 3, 1, 2) / 255


def train(module: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> Iterator[int]:
    """Yields each epoch's number when it ends."""
    device, steps = images.device, len(images) // BATCH
    padded = F.pad(images, (0, 0, PAD, PAD, PAD, PAD))
    optimizer = torch.optim.SGD(module.parameters(), 0.2, 0.9, weight_decay=5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: 1 - abs(2 * step / (epochs * steps) - 1)
    )

    def loss(z: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return F.cross_entropy(module(z), y)

    for epoch in range(1, epochs + 1):
        for rows in torch.randperm(len(images), device=device)[: steps * BATCH].view(steps, -1):
            x, y = augmented(padded, rows), labels[rows]
            z = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp_(0, 1).requires_grad_()
            (grad,) = torch.autograd.grad(loss(z, y), z)
            z = (z.detach() + STEP * grad.sign()).clamp_(x - EPS, x + EPS).clamp_(0, 1)
            optimizer.zero_grad()
            loss(z, y).backward()
            optimizer.step()
            schedule.step()
        yield epoch


if __name__ == "__main__":
    location, name, epochs, seed, device, folder = sys.argv[1:]
    torch.manual_seed(int(seed))
    torch.backends.cudnn.benchmark = True
    source = data.open_data(location, stratified=True).train
    images = torch.tensor(source.take(np.arange(len(source))), device=device)
    labels = torch.tensor(source.labels, dtype=torch.long, device=device)
    module = network(name, len(source.classes), int(seed))
    module.to(device, memory_format=torch.channels_last).train()
    Path(folder).mkdir(parents=True)
    for epoch in train(module, images, labels, int(epochs)):
        weights = {key: t.contiguous() for key, t in module.state_dict().items()}
        save_file(weights, Path(folder, f"{epoch}.safetensors"))
