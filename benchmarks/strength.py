"""The images that withstand the strong suite, the standard suite and pyautoattack.

The two suites are timed in turns, in CPU seconds on one thread. pyautoattack is not timed, so its
counts are kept in the cache.
"""

import argparse
import json
import time
from importlib import metadata
from pathlib import Path

import torch
from _harness import Row, arguments, in_turns, report, row, timed
from _trained import Subject, reference, scaled_threat, subject

import fnrobust
from fnrobust import attacks, evaluation
from fnrobust.evaluation.inputs.model import weights_hash
from fnrobust.files import cache_folder

MODELS = ["cnn-apgd", "cnn-trades", "cnn-silu", "cnn-pgd", "vit", "cnn-rounded"]
DEAR = ["cnn-silu", "vit"]  # Their passes cost the most, so they get half of the images.
NORMS = ["linf", "l2", "l1"]
SIZE = 15


def peer(case: Subject, threat: attacks.ThreatModel) -> int:
    """The images that withstand pyautoattack."""
    facts = metadata.version("pyautoattack"), weights_hash(case.module), len(case.x), threat.norm
    name = "-".join(map(str, (*facts, threat.eps)))
    path = cache_folder() / "benchmarks" / "pyautoattack" / name
    if not path.exists():
        count = reference(case, threat)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(count))
    return int(path.read_text())


def raced(workload: str, run, options: argparse.Namespace, **more: object) -> Row:
    """Both suites in turns. `run(suite, seed)` gives a result or a report."""
    found: dict[str, list] = {"strong": [], "standard": []}

    def seconds(suite: str) -> float:
        start = time.process_time()
        wall = timed(lambda: found[suite].append(run(suite, len(found[suite]))), options.device)
        return wall if options.device.type == "cuda" else time.process_time() - start

    times = in_turns({s: lambda s=s: seconds(s) for s in found}, rounds=options.seeds)
    counts = {suite: [each.robust_correct for each in found[suite]] for suite in found}
    clean = found["strong"][0].clean_correct
    result = row(workload, "standard", ours=times["strong"], theirs=times["standard"], clean=clean)
    print(json.dumps(result := {**result, **counts, **more}), flush=True)
    return result


def trained(name: str, norm: str, options: argparse.Namespace) -> Row:
    count = options.limit // (2 if name in DEAR else 1)
    case, threat = subject(name, count, options.device, SIZE), scaled_threat(name, norm, SIZE)
    evaluation.evaluate(*case, threat, evaluation.Stage("pgd", steps=1))  # Loads what both use.

    def run(suite: str, seed: int) -> evaluation.Result:
        return evaluation.evaluate(*case, threat, suite, seed=seed, compile=False)

    return raced(f"{name} {norm} {threat.eps:.3g}", run, options, pyautoattack=peer(case, threat))


def hard(folder: Path, options: argparse.Namespace) -> Row:
    def run(suite: str, seed: int) -> evaluation.Result:
        return fnrobust.evaluate(
            model=f"{folder / 'net.py'}:build",
            weights=folder / "weights.safetensors",
            data=folder / "hard.npz",
            eps=0.3,
            suite=suite,
            seed=seed,
            compile=False,
            device=options.device,
            quiet=True,
        )

    run("pgd", 0)  # Loads what both use.
    return raced("hard cases linf 0.3", run, options)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--norm", action="append", choices=NORMS)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each suite")
    parser.add_argument(
        "--hard-cases",
        type=Path,
        metavar="DIR",
        help="in place of the trained models, a folder with net.py (whose build() gives a model), "
        "weights.safetensors and hard.npz, to attack at Linf 0.3",
    )
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.hard_cases:
        rows = [hard(given.hard_cases, given)]
    else:
        names = given.model or MODELS[: 1 if given.quick else None]
        rows = [trained(name, norm, given) for name in names for norm in given.norm or NORMS]
    report(rows, given.json, given.device)
    if not given.hard_cases:
        totals = {s: sum(r[s][0] for r in rows) for s in ("strong", "standard")}
        print("Standing:", totals | {"pyautoattack": sum(r["pyautoattack"] for r in rows)})
        print("Most beyond pyautoattack:", max(max(r["strong"]) - r["pyautoattack"] for r in rows))
        share = sum(r["seconds"] for r in rows) / sum(r["baseline_seconds"] for r in rows)
        print(f"Share of the standard suite's time: {share:.2f}")
