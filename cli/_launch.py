"""`--devices N`: run the same command line again in N processes on this machine."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fnrobust import InputError, RunError

Devices = Annotated[
    int | None,
    typer.Option(min=1, help="Processes to use: one for each GPU, or CPU processes without one."),
]

GRACE_SECONDS = 10
"""How long the other processes get to stop by themselves, once one has failed."""


def spread(context: typer.Context, devices: int | None, device: str | None) -> None:
    """Return if this process is to do the work. Otherwise start the workers, wait, and exit."""
    if "WORLD_SIZE" in os.environ:
        started = int(os.environ["WORLD_SIZE"])
        if devices not in (None, started):
            raise InputError(f"--devices is {devices}, but {started} processes were started.")
    elif devices is not None and devices > 1:
        from fnrobust.parallel import pick_device

        pick_device(device, devices - 1)
        _supervise(context.obj, devices)


def _supervise(args: list[str], count: int) -> NoReturn:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store").as_uri()
        workers = [spawn.Process(target=_work, args=(args, r, count, store)) for r in range(count)]

        def forward(number: int, frame: object) -> None:
            for worker in workers:
                if worker.pid and worker.is_alive():
                    os.kill(worker.pid, number)

        previous = {n: signal.signal(n, forward) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            for worker in workers:
                worker.start()
            failed = _first_failure(list(workers))
            deadline = time.monotonic() + GRACE_SECONDS
            for worker in workers:
                worker.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in workers:
                if worker.is_alive():
                    worker.kill()
                    worker.join()
            for number, handler in previous.items():
                signal.signal(number, handler)
    status = failed.exitcode or 0 if failed else 0
    if status < 0:
        raise RunError(
            f"Process {workers.index(failed)} of {count} was ended by "  # type: ignore[arg-type]
            f"{signal.Signals(-status).name}, so the others were stopped."
        )
    raise SystemExit(status)


def _first_failure(running: list[BaseProcess]) -> BaseProcess | None:
    while running:
        ended = wait([worker.sentinel for worker in running])
        for worker in [worker for worker in running if worker.sentinel in ended]:
            worker.join()
            if worker.exitcode:
                return worker
            running.remove(worker)
    return None


def _work(args: list[str], rank: int, count: int, store: str) -> None:
    from . import main

    os.setsid()  # So that Ctrl-C arrives once, through the supervisor.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for prefix in ("", "LOCAL_"):
        os.environ.update({f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(count)})
    os.environ["FNROBUST_STORE"] = f"{store}?rank={rank}&world_size={count}"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // count, 1)))
    main(args)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)  # This worker leads its own group, with its loaders in it.
