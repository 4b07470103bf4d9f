"""The robust accuracy of a pretrained model, fine-tuned with its attack in float32 and with auto.

Both are then attacked in float32. Nothing is timed: `step_throughput.py` does that.
"""

import argparse
import json
import statistics
import tempfile

from _harness import Row, arguments

import fnrobust

PRECISIONS = ["same", "auto"]
SETTINGS = {
    "model.pretrained": True,
    "attack.steps": 2,
    "optimizer.name": "adamw",
    "optimizer.lr": 3e-4,
    "optimizer.weight_decay": 0.05,
    "validation.every": 0,
}


def case(precision: str, seed: int, options: argparse.Namespace) -> Row:
    device = str(options.device)
    settings = {**SETTINGS, "execution.attack_precision": precision, "execution.device": device}
    with tempfile.TemporaryDirectory() as out:
        run = fnrobust.train(
            model=options.model,
            data=options.data,
            attack="apgd",
            eps=options.eps,
            epochs=options.epochs,
            seed=seed,
            set={**settings, "data.size": options.size},
            out=out,
            quiet=True,
        )
        report = fnrobust.evaluate(run, suite=options.suite, limit=options.limit, device=device)
    return {
        "attack_precision": precision,
        "chosen": run.history[-1].get("attack_precision", "same"),
        "seed": seed,
        "clean": report.clean_correct / report.n,
        "robust": report.robust_correct / report.n,
    }


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--model", default="convnext_tiny.fb_in1k")
    parser.add_argument("--data", default="fashion-mnist-sample")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--eps", default="2/255")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--suite", default="fast")
    parser.add_argument("--limit", type=int, default=1000, help="test images")
    given = parser.parse_args()
    rows: list[Row] = []
    for seed in range(1 if given.quick else given.seeds):
        for precision in PRECISIONS:
            rows.append(case(precision, seed, given))
            print(json.dumps(rows[-1]), flush=True)
    for precision in PRECISIONS:
        mean = statistics.mean(r["robust"] for r in rows if r["attack_precision"] == precision)
        print(f"Mean robust accuracy with attack_precision={precision}: {mean:.1%}")
    if given.json:
        given.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
