"""A setting in which random-start FGSM overfits catastrophically, and the other one-step methods.

The small CNN trains on 3,000 Fashion-MNIST images at the large radius 0.3. Every method takes the
same number of steps, with its default options. The last weights are then evaluated on test images.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from _harness import Row, arguments

import fnrobust

EPOCHS = 8
SETTING = {
    "data.source": "fashion-mnist-sample",
    "data.limit": 3000,
    "model.name": "small-cnn",
    "threat.eps": 0.3,
    "train.epochs": EPOCHS,
    "train.batch_size": 64,
    "optimizer.name": "muon",
    "optimizer.lr": 0.01,
    "optimizer.weight_decay": 0.01,
    "objective.smoothing": 0,
    "ema.decay": "none",
    "validation.every": 0,
}
FGSM = {"attack.name": "fgsm", "attack.training_mode": True}
METHODS = {
    "Random-start FGSM": FGSM | {"attack.step_ratio": 1.25},
    "N-FGSM": FGSM | {"attack.name": "n-fgsm"},
    "FGSM-PGI": FGSM | {"objective.name": "fgsm-pgi"},
    "NuAT": FGSM | {"objective.name": "nuat"},
    "Free training": {"attack.name": "fgsm", "objective.name": "free", "train.epochs": EPOCHS // 4},
}


def measured(method: str, seed: int, device: str, images: int) -> Row:
    settings = {**SETTING, **METHODS[method], "execution.device": device}
    with tempfile.TemporaryDirectory() as scratch:
        began = time.process_time()
        run = fnrobust.train(set=settings, seed=seed, out=Path(scratch, "run"), quiet=True)
        seconds = time.process_time() - began
        report = fnrobust.evaluate(run, checkpoint="last", suite="fast", limit=images, quiet=True)
    return {
        "method": method,
        "seed": seed,
        "under_training_attack": run.history[-1]["train_robust_accuracy"],
        "clean": report.clean_correct / report.n,
        "robust": report.robust_correct / report.n,
        "cpu_seconds": seconds,
    }


def cell(rows: list[Row], name: str) -> str:
    values = [100 * row[name] for row in rows]
    return f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    seeds, images = (1, 200) if options.quick else (3, 500)
    rows: list[Row] = []
    print("| Method | Under its training attack, % | Clean, % | Robust, % |\n|---|---|---|---|")
    for method in METHODS:
        own = [measured(method, seed, str(options.device), images) for seed in range(seeds)]
        cells = [cell(own, name) for name in ("under_training_attack", "clean", "robust")]
        print(f"| {method} | {' | '.join(cells)} |", flush=True)
        rows += own
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
