"""Eight small models trained in one stack, beside the same eight trained in turn.

Each side is a whole call of `runs.sweep` with AdamW and validation by PGD: the same epochs,
validation and checkpoints. The closing attack, which each member makes alone, is left out. The
rows named `steps` count only the time of the training steps.
"""

import itertools
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from _harness import Row, arguments, interleave, report, row

from fnrobust import config, runs
from fnrobust.config.building.experiment import settle
from fnrobust.config.building.shared import Shared
from fnrobust.parallel import World


def measure(
    device: torch.device, changes: dict[str, Any], *, rounds: int, members: int = 8
) -> list[Row]:
    """The rows of so many rounds, after one that warms up. `changes` are to the runs' settings."""
    world, shared, counter = World(device=device), Shared(), itertools.count()
    on_gpu = device.type == "cuda"
    settings = {
        "train.epochs": 2 if on_gpu else 1,
        "train.batch_size": 64,
        "data.limit": 6000 if on_gpu else 1920,
        "data.val_size": 128,
        "optimizer.name": "adamw",
        "validation.attack": "pgd",
        "validation.closing_images": 0,
        **changes,
    }
    stepping: dict[int, list[float]] = {members: [], 1: []}
    losses = {}

    def make(point: dict) -> runs.Experiment:
        return settle(config.load(None, {**settings, **point}), world, shared)[1]

    def sweep(scratch: str, stack: int) -> None:
        out = Path(scratch, str(next(counter)))
        grid = {"train.seed": range(members)}
        done = runs.sweep(make, grid, out, max_stack=stack, world=world, progress=False).values()
        seconds = [
            sum(settings["data.limit"] / r["images_per_second"] for r in run.history)
            for run in done
        ]
        stepping[stack].append(sum(seconds) / stack)
        losses[stack] = [run.history[-1]["train_loss"] for run in done]

    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            "stacked": partial(sweep, scratch, members),
            "in-turn": partial(sweep, scratch, 1),
        }
        times = interleave(contenders, rounds=1 + rounds, device=device)
    gap = max(abs(a / b - 1) for a, b in zip(losses[members], losses[1], strict=True))
    if gap > 0.05:
        raise SystemExit(f"The two ways of training disagree: {losses}")
    name = f"{members}-small-cnn"
    return [
        row(name, "in-turn", ours=times["stacked"][1:], theirs=times["in-turn"][1:], loss_gap=gap),
        row(name, "in-turn-steps", ours=stepping[members][1:], theirs=stepping[1][1:]),
    ]


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--batch-size", type=int, default=64)
    given = parser.parse_args()
    changes = {"train.batch_size": given.batch_size}
    report(measure(given.device, changes, rounds=2 if given.quick else 3), given.json, given.device)
