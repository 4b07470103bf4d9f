"""The robust accuracy of models whose training attack ran in float32, and in bfloat16.

Nothing is timed: `step_throughput.py --attack-precision bfloat16` does that. A processor without
bfloat16 instructions emulates them, which is slow but rounds in the same places.
"""

import json
import statistics
import tempfile

from _harness import Row, arguments

import fnrobust

PRECISIONS = ["same", "bfloat16"]


def case(precision: str, seed: int, epochs: int, device: str) -> Row:
    """The default run, attacked in float32 by the fast suite on 1,000 test images."""
    settings = {"execution.attack_precision": precision, "execution.device": device}
    with tempfile.TemporaryDirectory() as out:
        how = {"set": {**settings, "validation.every": 0}, "out": out, "quiet": True}
        run = fnrobust.train(seed=seed, epochs=epochs, **how)
        report = fnrobust.evaluate(run, suite="fast", limit=1000, device=device)
    found = {"clean": report.clean_correct / report.n, "robust": report.robust_correct / report.n}
    print(json.dumps(row := {"attack_precision": precision, "seed": seed, **found}), flush=True)
    return row


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    given = parser.parse_args()
    seeds = range(1 if given.quick else given.seeds)
    rows = [case(p, seed, given.epochs, str(given.device)) for seed in seeds for p in PRECISIONS]
    for precision in PRECISIONS:
        mean = statistics.mean(r["robust"] for r in rows if r["attack_precision"] == precision)
        print(f"Mean robust accuracy with attack_precision={precision}: {mean:.1%}")
    if given.json:
        given.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
