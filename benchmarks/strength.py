"""The images that withstand the strong suite, the standard suite and pyautoattack.

The two suites are timed in turns, in CPU seconds on one thread. pyautoattack is not timed, so its
counts are kept in the cache.
"""

import argparse
import json
import time
from importlib import metadata

import _zoo
import torch
from _harness import Row, arguments, in_turns, report, row, timed
from _trained import Subject, reference

from fnrobust import attacks, evaluation
from fnrobust.evaluation.inputs.examples import digest
from fnrobust.files import cache_folder


def peer(name: str, subject: Subject, threat: attacks.ThreatModel) -> int:
    """The images that withstand pyautoattack."""
    facts = f"{metadata.version('pyautoattack')} {name} {threat.norm} {threat.eps}"
    key = digest(facts, [*subject.module.state_dict().values(), subject.x, subject.y])
    path = cache_folder() / "benchmarks" / "pyautoattack" / key
    if not path.exists():
        count = reference(subject, threat)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(count))
    return int(path.read_text())


def raced(case: _zoo.Case, threat: attacks.ThreatModel, options: argparse.Namespace) -> Row:
    """Both suites in turns, with another seed in each round."""
    counts: dict[str, list[int]] = {"strong": [], "standard": []}

    def run(suite: str) -> None:
        seed = len(counts[suite])
        result = evaluation.evaluate(*case.subject, threat, suite, seed=seed, compile=False)
        counts[suite].append(result.robust_correct)

    def seconds(suite: str) -> float:
        start = time.process_time()
        wall = timed(lambda: run(suite), options.device)
        return wall if options.device.type == "cuda" else time.process_time() - start

    # This loads what both use.
    first = evaluation.evaluate(*case.subject, threat, evaluation.Stage("apgd-ce", steps=1))
    times = in_turns({s: lambda s=s: seconds(s) for s in counts}, rounds=options.seeds)
    result = row(
        f"{case.name} {threat.norm} {threat.eps:.3g}",
        "standard",
        ours=times["strong"],
        theirs=times["standard"],
        n=first.n,
        clean=first.clean_correct,
        pyautoattack=peer(case.name, case.subject, threat),
        **counts,
    )
    print(json.dumps(result), flush=True)
    return result


if __name__ == "__main__":
    parser = arguments(__doc__)
    _zoo.add_options(parser)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each suite")
    given = parser.parse_args()
    torch.set_num_threads(1)
    rows = [
        raced(case, threat, given)
        for case in _zoo.cases(given)
        for threat in case.threats
        if not given.norm or threat.norm in given.norm
    ]
    report(rows, given.json, given.device)
    totals = {suite: sum(r[suite][0] for r in rows) for suite in ("strong", "standard")}
    print("Standing:", totals | {"pyautoattack": sum(r["pyautoattack"] for r in rows)})
    print("Most beyond pyautoattack:", max(max(r["strong"]) - r["pyautoattack"] for r in rows))
    share = sum(r["seconds"] for r in rows) / sum(r["baseline_seconds"] for r in rows)
    print(f"Share of the standard suite's time: {share:.2f}")
