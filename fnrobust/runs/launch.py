"""`devices=N`: make the same call in N processes on this machine."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from ..errors import InputError, RunError, check_range
from ..parallel import pick_device

T = TypeVar("T")

log = logging.getLogger("fnrobust")

GRACE_SECONDS = 10
"""How long the other processes get to stop by themselves, once one has failed."""

_PORTABLE = (
    "Each process gets a copy of the arguments, so their classes and functions must be defined at "
    "the top level of a file. Or start the program with torchrun, and leave out `devices`."
)


def must_spread(devices: int | None) -> bool:
    """Whether to call `spread`, which is not so in its workers or in those of torchrun."""
    check_range("--devices", devices, at_least=1)
    if "WORLD_SIZE" not in os.environ:
        return devices is not None and devices > 1
    if devices not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise InputError(f"--devices is {devices}, but the launcher started {started}.")
    return False


def spread(
    function: Callable[..., T], kwargs: Mapping[str, Any], devices: int | None, device: str | None
) -> T:
    """Call `function(**kwargs)` in so many processes, and return what rank 0 returns.

    The first error is raised here, and the workers' warnings are logged here.
    """
    count = devices or 1
    pick_device(device, count - 1)
    try:
        job = pickle.dumps((function, dict(kwargs)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot use {count} processes: {error}. {_PORTABLE}") from error
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe(duplex=False) for _ in range(count)]
    with tempfile.TemporaryDirectory() as scratch:
        # Through a file, since starting a process blocks for ever on large arguments if it dies.
        Path(scratch, "job").write_bytes(job)
        workers = [
            spawn.Process(target=_work, args=(Path(scratch), rank, count, sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            with _signals_forwarded(workers):
                for worker, (_, sender) in zip(workers, pipes, strict=True):
                    worker.start()
                    sender.close()
                outcomes = _outcomes(workers, [receiver for receiver, _ in pipes])
        finally:
            for worker in workers:
                if worker.is_alive():
                    worker.kill()
                    worker.join()
    # A death explains the errors of the others. After an interruption, rank 0 has the advice.
    ordered = [o for o in outcomes.values() if isinstance(o, _Died)]
    ordered += [outcomes[0]] if isinstance(outcomes.get(0), KeyboardInterrupt) else []
    for outcome in (*ordered, *outcomes.values()):
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes[0]


class _Died(RunError):
    """A worker ended without a result or an error."""


def _outcomes(workers: Sequence[BaseProcess], pipes: Sequence[Connection]) -> dict[int, Any]:
    """What each rank returned or raised, in the order of arrival."""
    outcomes: dict[int, Any] = {}
    running, deadline = dict(enumerate(workers)), None
    while running and (deadline is None or time.monotonic() < deadline):
        ends: list[Any] = [worker.sentinel for worker in running.values()]
        wait([*ends, *(pipes[rank] for rank in running if rank not in outcomes)], 0.5)
        for rank, worker in list(running.items()):
            alive = worker.is_alive()
            for message in _messages(pipes[rank]):
                if isinstance(message, logging.LogRecord):
                    log.handle(message)
                else:
                    outcomes[rank] = message
            if not alive:
                del running[rank]
                outcomes.setdefault(rank, _death(rank, len(workers), worker.exitcode or 0))
        if deadline is None and any(isinstance(o, BaseException) for o in outcomes.values()):
            deadline = time.monotonic() + GRACE_SECONDS
    return outcomes


def _messages(pipe: Connection) -> Iterator[Any]:
    while pipe.poll():
        try:
            content = pipe.recv_bytes()
        except (EOFError, OSError):
            return
        yield pickle.loads(content)  # From a process that this one started.


def _death(rank: int, count: int, status: int) -> _Died:
    if status < 0:
        how = f"was ended by {signal.Signals(-status).name}, so the others were stopped."
    else:
        how = (
            f"stopped with status {status}. A script that uses several devices must make its "
            'calls under `if __name__ == "__main__":`.'
        )
    return _Died(f"Process {rank} of {count} {how}")


@contextmanager
def _signals_forwarded(workers: Sequence[BaseProcess]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        for worker in workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _work(scratch: Path, rank: int, count: int, pipe: Connection) -> None:
    import torch

    os.setsid()  # So that Ctrl-C arrives once, through the supervisor.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for prefix in ("", "LOCAL_"):
        os.environ.update({f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(count)})
    os.environ["FNROBUST_STORE"] = f"{(scratch / 'store').as_uri()}?rank={rank}&world_size={count}"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // count, 1))

    class Sender(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            plain = {"name": record.name, "levelno": record.levelno, "msg": record.getMessage()}
            plain["levelname"] = record.levelname
            pipe.send_bytes(pickle.dumps(logging.makeLogRecord(plain)))

    log.addHandler(sender := Sender(logging.WARNING))
    outcome = _outcome_of(scratch / "job", rank)
    log.removeHandler(sender)
    with sender.lock:  # type: ignore[union-attr]
        pipe.send_bytes(outcome)


def _outcome_of(job: Path, rank: int) -> bytes:
    try:
        try:
            function, kwargs = pickle.loads(job.read_bytes())
        except (AttributeError, ImportError) as error:
            raise InputError(f"Cannot use several processes: {error}. {_PORTABLE}") from error
        result = function(**kwargs)
        return pickle.dumps(result if rank == 0 else None)
    except (InputError, RunError, KeyboardInterrupt) as error:
        return pickle.dumps(error)
    except Exception as error:
        where = f"In process {rank}: {traceback.format_exc()}"
        error.add_note(where)
        try:
            pickle.loads(content := pickle.dumps(error))
        except Exception:
            return pickle.dumps(RuntimeError(where))
        return content


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)  # This worker leads its own group, with its loaders in it.
