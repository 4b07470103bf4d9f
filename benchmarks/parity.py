"""Examples that withstand our attacks and pyautoattack's, on the same models and budgets.

Nothing is timed, so the cases run in as many processes as there are cores.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from _harness import Row, arguments
from _trained import RADII, reference, scaled_threat, subject

from fnrobust import evaluation

MODELS = ["cnn-apgd", "cnn-trades", "cnn-rounded"]
ATTACKS = ["apgd-ce", "apgd-t", "fab-t", "square"]


def case(name: str, norm: str, only: str | None, seed: int, options: argparse.Namespace) -> Row:
    """The whole standard suite, or one of its attacks alone."""
    torch.set_num_threads(1)
    model = subject(name, options.limit, options.device, options.size)
    threat = scaled_threat(norm, options.size)
    stages = evaluation.SUITES["standard"].stages(threat)
    suite = "standard" if only is None else [s for s in stages if s.attack == only]
    result = evaluation.evaluate(*model, threat, suite, seed=seed, compile=False)
    found = {
        "model": name,
        "norm": norm,
        "attack": only or "standard",
        "seed": seed,
        "eps": threat.eps,
        "n": options.limit,
        "clean": result.clean_correct,
        "ours": result.robust_correct,
        "pyautoattack": reference(model, threat, only, seed),
        "stages": [stage.robust_correct for stage in result.stages],
    }
    if only is None:
        fast = evaluation.evaluate(*model, threat, "fast", seed=seed, compile=False)
        found["fast"] = fast.robust_correct
        found["fast_fell_back"] = any("whole budget" in warning for warning in fast.warnings)
    print(json.dumps(found), flush=True)
    return found


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--size", type=int, default=15, help="side of the images")
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--norm", action="append", choices=RADII)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="each attack by itself, not the suite")
    given = parser.parse_args()
    names = given.model or MODELS[: 1 if given.quick else None]
    cases = [
        (name, norm, only, seed, given)
        for name in names
        for norm in given.norm or RADII
        for only in (ATTACKS if given.alone else [None])
        for seed in range(given.seeds)
    ]
    for name in names:
        subject(name, 1, given.device, given.size)  # Trains it, once.
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(case, *zip(*cases, strict=True)))
    if given.json:
        given.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
