"""The manual's table for a GPU: the step, the suites and a sweep, each beside its baseline.

The step is compiled, captured and in bfloat16. Its baselines are one plain loop in three forms, all
with TF32 allowed. The suites are in float32, as pyautoattack is, and their times include any
compilation. When the time is up, the table has the parts that have finished.
"""

import argparse
import gc
import importlib.util
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import evaluation
import sweep
import torch
from _baselines import Loop, Workload
from _harness import Row, interleave, row, timed
from _trained import RADII, Subject, reference, subject
from step_throughput import WORKLOADS, Ours, method_of
from torch import nn

from fnrobust import attacks, models, random
from fnrobust.speed.switches import training_kernels

Part = Callable[[torch.device], list[Row]]


def steps(
    device: torch.device, *, name: str, work: Workload, batch: int, rounds: int, repeats: int
) -> list[Row]:
    module = models.create_model(models.ModelSpec(work.model, 10, size=(work.size,) * 2), seed=0)
    x = random.uniform(random.key(0, device), (batch, 3, work.size, work.size))
    y = random.randint(random.key(1, device), 10, (batch,))
    ours = Ours(method_of(work), module, device, True)
    loops = {
        "an eager loop in float32": Loop(work, module, device),
        "an eager loop with autocast": Loop(work, module, device),
        "a loop with autocast and torch.compile": Loop(work, module, device, "compiled-module"),
    }
    loops["an eager loop in float32"].autocast = nullcontext

    def repeated(contender: Ours | Loop) -> None:
        for _ in range(repeats):
            contender.step(x, y)

    with training_kernels(deterministic=False):
        losses = {kind: float(each.step(x, y)) for kind, each in {"ours": ours, **loops}.items()}
        if not all(abs(loss / losses["ours"] - 1) < 0.1 for loss in losses.values()):
            raise RuntimeError(f"The first steps' losses disagree: {losses}")
        timings = {kind: partial(repeated, each) for kind, each in {"ours": ours, **loops}.items()}
        interleave(timings, rounds=1, device=device)  # This one warms up.
        seconds = interleave(timings, rounds=rounds, device=device)
    each_step = {kind: [s / repeats for s in taken] for kind, taken in seconds.items()}
    workload = f"A step of {name}, batch of {batch}"
    return [row(workload, kind, ours=each_step["ours"], theirs=each_step[kind]) for kind in loops]


def suites(
    device: torch.device, *, name: str, make: Callable[[torch.device], Subject], eps: float
) -> list[Row]:
    case, threat = make(device), attacks.linf(eps)
    contenders = {suite: partial(evaluation.ours, suite, None) for suite in ("standard", "fast")}
    seconds, standing = {}, {}
    for kind, evaluate in {**contenders, "theirs": reference}.items():

        def count(kind: str = kind, evaluate: evaluation.Evaluation = evaluate) -> None:
            standing[kind] = evaluate(case, threat)

        seconds[kind] = [timed(count, device)]
    return [
        row(
            f"`{suite}` on {name}, which leaves {standing[suite]} of {len(case.x)} images",
            f"pyautoattack, which leaves {standing['theirs']}",
            ours=seconds[suite],
            theirs=seconds["theirs"],
        )
        for suite in contenders
    ]


def stacks(
    device: torch.device, *, members: int, changes: dict[str, Any], rounds: int
) -> list[Row]:
    whole, _ = sweep.measure(device, changes, rounds=rounds, members=members)
    return [whole | {"workload": f"A sweep of {members} small CNNs", "baseline": "runs in turn"}]


def linear(device: torch.device) -> Subject:
    """Its images fall to the first attack, so the others take no time."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 10)).eval().to(device)
    x = random.uniform(random.key(0, device), (2, 3, 8, 8))
    return Subject(module, x, module(x).argmax(1))


def step_of(name: str, batch: int) -> Part:
    return partial(steps, name=name, work=WORKLOADS[name], batch=batch, rounds=5, repeats=10)


FULL: dict[str, Part] = {
    "resnet": step_of("preactresnet18-pgd10", 128),
    "suites": partial(
        suites,
        name="PreActResNet-18",
        make=partial(subject, "preactresnet18", 128),
        eps=RADII["linf"],
    ),
    "sweep": partial(stacks, members=8, changes={}, rounds=2),
    "vit": step_of("vit-s-convstem-apgd2", 64),  # Last, as it takes longest to compile.
}
_FEW = {"train.epochs": 1, "train.batch_size": 4, "data.limit": 8, "data.size": 8}
_FEW |= {"attack.name": "fgsm", "data.val_size": 4, "validation.steps": 1}
_FEW |= {"execution.cuda_graph": False}
TINY: dict[str, Part] = {
    "step": partial(
        steps, name="small-cnn", work=Workload("small_cnn", "fgsm", 8), batch=4, rounds=1, repeats=1
    ),
    "suites": partial(suites, name="a linear model", make=linear, eps=0.3),
    "sweep": partial(stacks, members=2, changes=_FEW, rounds=1),
}


class TimeIsUp(BaseException):
    """Not an `Exception`, which a speed-up would take for its own failure."""


class Outcome(NamedTuple):
    rows: list[Row]
    missing: list[str]


def measure(parts: dict[str, Part], device: torch.device, seconds: float) -> Outcome:
    """Run the parts until the time is up. One that fails costs only its own rows."""

    def stop(number: int, frame: object) -> None:
        raise TimeIsUp

    outcome = Outcome([], list(parts))
    former = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        for name, part in parts.items():
            print(f"Measuring {name}.", file=sys.stderr)
            try:
                outcome.rows.extend(part(device))
                outcome.missing.remove(name)
            except (Exception, SystemExit):
                traceback.print_exc()
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    except TimeIsUp:
        print("The time is up.", file=sys.stderr)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, former)
    return outcome


def table(rows: list[Row]) -> str:
    lines = [
        "| Workload | Baseline | Seconds | The baseline's | Speed-up | Range |",
        "|---" * 6 + "|",
    ]
    for r in rows:
        spread = (
            f"{r['speedup_min']:.2f} to {r['speedup_max']:.2f}" if r["rounds"] > 1 else "one run"
        )
        times = f"{r['seconds']:.3g} | {r['baseline_seconds']:.3g} | {r['speedup']:.2f}×"
        lines.append(f"| {r['workload']} | {r['baseline']} | {times} | {spread} |")
    return "\n".join(lines)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=FULL, help="default: all")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit (default: 9.5)")
    parser.add_argument("--tiny", action="store_true", help="only see that every part runs")
    given = parser.parse_args(words)
    if not 0 < given.minutes < 10**6:
        parser.error("--minutes must be above 0, and below a million.")
    if given.tiny and given.part:
        parser.error("--tiny runs every part, so it takes no --part.")
    if not torch.cuda.is_available():
        parser.error("This needs a CUDA device. The other benchmarks run on a CPU too.")
    if not importlib.util.find_spec("pyautoattack"):
        parser.error("This needs pyautoattack, which the `dev` extra installs.")

    device = torch.device("cuda", 0)
    parts = TINY if given.tiny else {name: FULL[name] for name in given.part or FULL}
    rows, missing = measure(parts, device, 60 * given.minutes)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}\n\n{table(rows)}")
    if missing:
        raise SystemExit(f"Not measured: {', '.join(missing)}. To try one alone, use --part.")


if __name__ == "__main__":
    main()
