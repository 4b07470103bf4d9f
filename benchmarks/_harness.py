"""What the benchmarks share: interleaved timing, and rows of ratios."""

import argparse
import itertools
import json
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]
T = TypeVar("T")


def arguments(description: str | None) -> argparse.ArgumentParser:
    """A parser with `--quick`, `--json FILE` and `--device`, to which a benchmark adds its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run a representative subset")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows here")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    return parser


def timed(work: Callable[[], object], device: torch.device) -> float:
    """The seconds that `work` takes, with whatever it leaves queued on the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def in_turns(contenders: Mapping[str, Callable[[], T]], *, rounds: int) -> dict[str, list[T]]:
    """Call each contender once in every round. The order rotates, so that none is always first."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def interleave(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int, device: torch.device
) -> dict[str, list[float]]:
    """The seconds that each contender takes in each round."""
    timings = {name: partial(timed, work, device) for name, work in contenders.items()}
    return in_turns(timings, rounds=rounds)


def peak_memory(work: Callable[[], object], device: torch.device, *, graphs: bool) -> int:
    """The most bytes that `work` holds beyond what was there. `graphs` adds CUDA graphs' pools."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        pools = [s["total_size"] for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])]
        return torch.cuda.max_memory_allocated() - before + graphs * sum(pools)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


Job = Callable[[], Callable[[], list[Row]]]
"""Prepares a workload, and returns the function that times it."""


def side_by_side(jobs: Sequence[Job], device: torch.device) -> list[Row]:
    """The rows of all jobs. For a GPU they compile at once, and are then timed one at a time."""
    if device.type != "cuda":
        rows = []
        for job in jobs:
            torch.compiler.reset()
            rows += job()()
        return rows
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(jobs), spawn) as pool:
        turns = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(_in_turn, job, *turns) for job in jobs]
        return [each for future in futures for each in future.result()]


def _in_turn(job: Job, ready: Any, alone: Any) -> list[Row]:
    try:
        measure = job()
    finally:
        ready.wait()
    with alone:
        rows = measure()
        print(json.dumps(rows), flush=True)  # So that a later failure loses nothing.
    return rows


def row(
    workload: str, baseline: str, *, ours: Sequence[float], theirs: Sequence[float], **more: Any
) -> Row:
    """The median and the range of the ratios of times within each round."""
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    return {
        "workload": workload,
        "baseline": baseline,
        "speedup": statistics.median(ratios),
        "speedup_min": min(ratios),
        "speedup_max": max(ratios),
        "seconds": statistics.median(ours),
        "baseline_seconds": statistics.median(theirs),
        "rounds": len(ratios),
        **more,
    }


def report(rows: Sequence[Row], path: Path | None, device: torch.device) -> None:
    """Print the rows and each baseline's geometric mean, and write them with the hardware."""
    cores = f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} cores"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cores
    if path:
        stamped = [{**r, "hardware": hardware, "torch": torch.__version__} for r in rows]
        path.write_text(json.dumps(stamped, indent=1) + "\n", encoding="utf-8")
    columns = list(dict.fromkeys(key for r in rows for key in r if not isinstance(r[key], list)))
    table = Table(*columns, title=f"{hardware}, torch {torch.__version__}", box=None)
    for r in rows:
        cells = [r.get(column, "") for column in columns]
        table.add_row(*[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells])
    console = Console(markup=False, highlight=False, width=400)
    console.print(table)
    for baseline in dict.fromkeys(r["baseline"] for r in rows):
        mean = statistics.geometric_mean(r["speedup"] for r in rows if r["baseline"] == baseline)
        console.print(f"Geometric mean against {baseline}: {mean:.2f}×")
