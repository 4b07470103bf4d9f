"""The `standard` and `fast` suites beside pyautoattack, on trained robust models.

Each runs with its own default batch size, in float32. Our times include everything but the
first, shorter evaluation of each suite, in which the kernels are compiled.
"""

import argparse
from collections.abc import Callable
from functools import partial

from _harness import Row, arguments, interleave, report, row, side_by_side, timed
from _trained import RADII, reference, subject

from fnrobust import attacks, evaluation

WORKLOADS = {
    "cpu": [("cnn-apgd", "linf", 100), ("cnn-l2", "l2", 100), ("cnn-trades", "l1", 50)],
    "cuda": [("resnet18-apgd", "linf", 250), ("cnn-l2", "l2", 300)],
}


def prepare(
    name: str, norm: str, count: int, options: argparse.Namespace
) -> Callable[[], list[Row]]:
    case = subject(name, options.limit or count, options.device)
    threat, count = attacks.threat_model(norm, RADII[norm]), len(case.x)
    correct: dict[str, int] = {}

    def ours(suite: object) -> None:
        result = evaluation.evaluate(*case, threat, suite, compile=options.compile)
        correct[str(suite)] = result.robust_correct

    def theirs() -> None:
        correct["autoattack"] = reference(case, threat)

    short = [
        evaluation.Stage("apgd-ce", restarts=1, large_radii=norm == "l1"),
        evaluation.Stage("fab-t", steps=10, targets=1),
        evaluation.Stage("square", steps=40),
    ]
    first = timed(partial(ours, short), options.device)

    def measure() -> list[Row]:
        contenders = {suite: partial(ours, suite) for suite in ("standard", "fast")}
        seconds = interleave(
            {**contenders, "autoattack": theirs}, rounds=options.rounds, device=options.device
        )
        return [
            row(
                f"{name}-{norm}",
                baseline,
                ours=seconds[suite],
                theirs=seconds["autoattack"],
                images=count,
                robust_accuracy=correct[suite] / count,
                baseline_robust_accuracy=correct["autoattack"] / count,
                warm_up_seconds=first,
            )
            for suite, baseline in (("standard", "autoattack"), ("fast", "autoattack-for-fast"))
        ]

    return measure


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--limit", type=int, help="images for each workload")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    workloads = WORKLOADS[given.device.type][: 1 if given.quick else None]
    rows = side_by_side([partial(prepare, *each, given) for each in workloads], given.device)
    report(rows, given.json, given.device)
    if any(r["robust_accuracy"] > r["baseline_robust_accuracy"] + 0.03 for r in rows):
        raise SystemExit("A suite found far fewer adversarial examples than AutoAttack did.")
