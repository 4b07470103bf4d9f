"""Accuracy against wall time: cifar10-quick, and an eager loop with the recipe of Wong et al.

Both train the same network on the same images, each in a new process with empty caches. A point of
ours is a whole run of `fnrobust train`, since its rate falls to zero at the end. The loop's points
are epochs of its one run. The test images are attacked afterwards, which is not timed.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import _wong
from _harness import Row, arguments, report, row
from matplotlib.figure import Figure
from safetensors.torch import load_file

import fnrobust
from fnrobust import config, data
from fnrobust.files import cache_folder

RECIPE, LOOP = "cifar10-quick", "eager-wong"
SETTINGS = config.load(RECIPE)
SNAPSHOTS = 3


def launch(*command: object) -> float:
    """Run Python to its end, and return when it began."""
    with tempfile.TemporaryDirectory() as cache:
        empty = dict.fromkeys(("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"), cache)
        environment = {"FNROBUST_DATA": str(cache_folder() / "data"), **os.environ, **empty}
        began = time.time()
        subprocess.run([sys.executable, *map(str, command)], env=environment, check=True)
    return began


def point(name: str, epochs: int, seconds: float, subject: Any, options: Namespace) -> Row:
    attack = {"eps": _wong.EPS, "suite": "fast", "limit": options.images}
    found = fnrobust.evaluate(subject, options.data, **attack, device=options.device, quiet=True)
    figures = {"clean": found.clean_accuracy, "robust": found.robust_accuracy}
    result = {"name": name, "epochs": epochs, "seconds": seconds, **figures}
    print(result, flush=True)
    return result


def ours(epochs: int, folder: Path, options: Namespace) -> list[Row]:
    out = folder / f"{RECIPE}-{epochs}"
    flags = {"data": options.data, "epochs": epochs, "seed": options.seed, "out": out}
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    words.append(f"--set=execution.device={options.device}")
    began = launch("-m", "fnrobust.cli", "train", RECIPE, "--quiet", *words)
    return [point(RECIPE, epochs, time.time() - began, out, options)]


def theirs(folder: Path, options: Namespace) -> list[Row]:
    out, name, last = folder / LOOP, SETTINGS.model.name, options.loop_epochs
    began = launch(_wong.__file__, options.data, name, last, options.seed, options.device, out)
    module, points = _wong.network(name, options.classes).eval(), []
    for epoch in reversed(range(last, 0, -max(last // SNAPSHOTS, 1))):
        module.load_state_dict(load_file(file := out / f"{epoch}.safetensors"))
        points.append(point(LOOP, epoch, file.stat().st_mtime - began, module, options))
    return points


def compared(points: list[Row]) -> Row:
    """Our quickest run that is as robust as the loop. With none, the speed-up is not a number.

    FGSM may collapse, so the loop is taken at its best point, as early stopping would take it.
    """
    best = max((p for p in points if p["name"] == LOOP), key=lambda p: p["robust"])
    enough = [p["seconds"] for p in points if p["name"] == RECIPE and p["robust"] >= best["robust"]]
    times = {"ours": [min(enough, default=math.nan)], "theirs": [best["seconds"]]}
    return row(RECIPE, LOOP, **times, robust=best["robust"], points=points)


def draw(points: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 2), ("robust", "clean"), strict=True):
        for name, label in ((RECIPE, f"{RECIPE}, whole runs"), (LOOP, "Eager loop, as it trains")):
            own = sorted((p["seconds"] / 60, 100 * p[kind]) for p in points if p["name"] == name)
            axes.plot(*zip(*own, strict=True), "o-", label=label)
        axes.set(xlabel="Minutes", ylabel=f"{kind.capitalize()} accuracy, %", xlim=0)
        axes.grid(alpha=0.3)
    figure.legend(handles=list(axes.lines), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--data", default="cifar10", metavar="SOURCE", help="a copy of CIFAR-10")
    parser.add_argument("--epochs", type=int, nargs="+", help="the lengths of our runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default="time_to_robustness.png", metavar="FILE")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the runs here")
    options = parser.parse_args()
    options.classes = len(data.open_data(options.data).classes)  # A download is not timed.
    options.images, options.loop_epochs = (500, 2) if options.quick else (2000, 15)
    lengths = options.epochs or ([1] if options.quick else [SETTINGS.train.epochs, 2, 5])
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        jobs = [partial(ours, epochs, folder, options) for epochs in lengths]
        jobs.insert(1, partial(theirs, folder, options))
        points = [each for job in jobs for each in job()]
    draw(points, options.figure)
    report([compared(points)], options.json, options.device)
