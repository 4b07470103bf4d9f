"""The `standard` and `fast` suites beside pyautoattack, on adversarially trained models.

Each evaluation runs in a new process with empty caches, so its time includes its library's imports,
our checks of the model, building the tuned convolution and any compilation. Each library takes its
own default batch size, in float32.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from _harness import Row, arguments, in_turns, report, row, timed
from _trained import RADII, Subject, reference, subject

from fnrobust import attacks

IMAGES = {
    "cpu": {"wrn-16-2-linf": 12, "preactresnet18-linf": 8, "cnn-l2-l2": 100, "cnn-trades-l1": 50},
    "cuda": {"preactresnet18-linf": 250, "cnn-l2-l2": 300},
}
"""On two cores, pyautoattack spends over two minutes on each image that PreActResNet-18 keeps."""
STANDING = "preactresnet18-apgd100"
"""100 iterations of APGD on 32 images, at a radius so small that none of them falls."""

Evaluation = Callable[[Subject, attacks.ThreatModel], int]


def ours(suite: str, compile: bool | None, case: Subject, threat: attacks.ThreatModel) -> int:
    from fnrobust import evaluation

    stages = [evaluation.Stage(suite, restarts=1)] if suite == "apgd-ce" else suite
    return evaluation.evaluate(*case, threat, stages, compile=compile).robust_correct


def cold(evaluate: Evaluation, *given: object) -> tuple[float, int]:
    """The seconds that an evaluation takes in a new process, and the images that it leaves."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_measured, cache, evaluate, *given).result()


def _measured(
    cache: str, evaluate: Evaluation, case: Subject, threat: attacks.ThreatModel
) -> tuple[float, int]:
    os.environ.update(XDG_CACHE_HOME=cache, TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    counts: list[int] = []
    return timed(lambda: counts.append(evaluate(case, threat)), case.x.device), counts[0]


def measure(workload: str, options: argparse.Namespace) -> list[Row]:
    name, _, norm = workload.rpartition("-")
    if workload == STANDING:
        case, threat = subject(name, 32, options.device), attacks.linf(1e-5)
        with torch.no_grad():
            case = case._replace(y=case.module(case.x).argmax(1))
        suites, theirs = {"apgd-ce": "autoattack-for-apgd"}, partial(reference, only="apgd-ce")
    else:
        count = options.limit or IMAGES[options.device.type].get(workload, 100)
        case, threat = subject(name, count, options.device), attacks.threat_model(norm, RADII[norm])
        suites, theirs = {"standard": "autoattack", "fast": "autoattack-for-fast"}, reference

    contenders = {suite: partial(ours, suite, options.compile) for suite in suites}
    results = in_turns(
        {k: partial(cold, f, case, threat) for k, f in {**contenders, "theirs": theirs}.items()},
        rounds=options.rounds,
    )
    seconds = {kind: [taken for taken, _ in each] for kind, each in results.items()}
    return [
        row(
            workload,
            baseline,
            ours=seconds[suite],
            theirs=seconds["theirs"],
            images=len(case.x),
            robust_accuracy=results[suite][0][1] / len(case.x),
            baseline_robust_accuracy=results["theirs"][0][1] / len(case.x),
        )
        for suite, baseline in suites.items()
    ]


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--workload", action="append", choices=[STANDING, *IMAGES["cpu"]])
    parser.add_argument("--limit", type=int, help="images for each suite")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="default: automatic"
    )
    given = parser.parse_args()
    names = given.workload or [STANDING, *IMAGES[given.device.type]][: 2 if given.quick else None]
    rows = [each for name in names for each in measure(name, given)]
    report(rows, given.json, given.device)
    for each in rows:
        more = (each["robust_accuracy"] - each["baseline_robust_accuracy"]) * each["images"]
        if round(more) > max(1, 0.03 * each["images"]):
            raise SystemExit("A suite found far fewer adversarial examples than AutoAttack did.")
