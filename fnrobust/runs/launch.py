"""`devices=N`: make the same call in N processes on this machine.

torch's `elastic_launch` (as of 2.14) suits a program that ends with its workers, but not a call:

- It kills a worker 30 seconds after SIGTERM or Ctrl-C, even one that is still saving its state.
  A last upload may take minutes.
- It leaves its own signal handlers in place, so Ctrl-C no longer raises KeyboardInterrupt in the
  caller's script or notebook.
- It turns a worker's error into text, where the caller needs the `InputError` itself.

Under `torchrun`, which uses it, this module starts nothing.
"""

import logging
import math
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
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..errors import InputError, RunError, check_range
from ..parallel import PeerLost, pick_device
from .loop.loop import Diverged
from .signals import Interrupted, handling_stop_signals

T = TypeVar("T")

log = logging.getLogger("fnrobust")

GRACE_SECONDS = 10
"""How long the other processes get to stop by themselves, once one has failed."""

_AGREED_ENDS = Interrupted, Diverged
"""All processes raise these together, and rank 0 may then need minutes for its last upload."""

_PICKLING_ADVICE = (
    "Each process gets a copy of the arguments, so their classes and functions must be defined at "
    "the top level of a file. Or start the program with torchrun, and leave out `devices`."
)


def must_spread(devices: int | None) -> bool:
    """Check `devices`, and say whether to call `spread`: never in its workers or torchrun's."""
    check_range("--devices", devices, at_least=1)
    if "WORLD_SIZE" not in os.environ:
        return devices is not None and devices > 1
    started = int(os.environ["WORLD_SIZE"])
    if devices not in (None, started):
        raise InputError(f"--devices is {devices}, but the launcher started {started}.")
    return False


def spread(
    function: Callable[..., T], kwargs: Mapping[str, Any], devices: int | None, device: str | None
) -> T:
    """Call `function(**kwargs)` in so many processes, and return what rank 0 returns.

    The first error is raised here, and the workers' warnings are logged here.
    """
    count = devices or 1
    pick_device(device, count - 1)  # It refuses too few GPUs.
    try:
        job = pickle.dumps((function, dict(kwargs)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot use {count} processes: {error}. {_PICKLING_ADVICE}") from error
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
            with handling_stop_signals(partial(_forward_signal, workers)):
                for worker, (_, sender) in zip(workers, pipes, strict=True):
                    worker.start()
                    sender.close()
                outcomes = _outcomes(workers, [receiver for receiver, _ in pipes])
        finally:
            for worker in workers:
                if worker.is_alive():
                    worker.kill()
                    worker.join()
    _raise_first_cause(outcomes)
    return outcomes[0]


def _raise_first_cause(outcomes: dict[int, Any]) -> None:
    errors = [outcome for outcome in outcomes.values() if isinstance(outcome, BaseException)]
    for error in errors:
        if isinstance(error, _Died):  # That explains the errors of the others.
            raise error
    if isinstance(outcomes.get(0), KeyboardInterrupt):  # Its message says how to resume.
        raise outcomes[0]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLost))


class _Died(RunError):
    """A worker ended without a result or an error."""


def _outcomes(workers: Sequence[BaseProcess], pipes: Sequence[Connection]) -> dict[int, Any]:
    """What each rank returned or raised, in the order of arrival."""
    outcomes: dict[int, Any] = {}
    running = dict(enumerate(workers))
    deadline = math.inf
    while running and time.monotonic() < deadline:
        events: list[Any] = [worker.sentinel for worker in running.values()]
        events += [pipes[rank] for rank in running if rank not in outcomes]
        wait(events, timeout=0.5)
        for rank, worker in list(running.items()):
            alive = worker.is_alive()  # Asked first, so that no last message is missed.
            for message in _messages(pipes[rank]):
                if isinstance(message, logging.LogRecord):
                    log.handle(message)
                else:
                    outcomes[rank] = message
            if not alive:
                del running[rank]
                outcomes.setdefault(rank, _death(rank, len(workers), worker.exitcode or 0))
        errors = [each for each in outcomes.values() if isinstance(each, BaseException)]
        if not all(isinstance(error, _AGREED_ENDS) for error in errors):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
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
            f"stopped with status {status}. One possible cause is a script that does not make "
            'its calls under `if __name__ == "__main__":`.'
        )
    return _Died(f"Process {rank} of {count} {how}")


def _forward_signal(workers: Sequence[BaseProcess], number: int, frame: object) -> None:
    for worker in workers:
        if worker.pid and worker.is_alive():
            os.kill(worker.pid, number)


class _LogSender(logging.Handler):
    """Sends a worker's warnings to the process that started it."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        # The record's arguments may not pickle, so only its text is sent.
        fields = {"name": record.name, "levelno": record.levelno, "levelname": record.levelname}
        self.send(pickle.dumps(logging.makeLogRecord({**fields, "msg": record.getMessage()})))

    def send(self, message: bytes) -> None:
        assert self.lock is not None
        with self.lock:  # Other threads may log.
            self._pipe.send_bytes(message)


def _work(scratch: Path, rank: int, count: int, pipe: Connection) -> None:
    """The life of a worker. It gets the environment that torchrun would give it."""
    os.setsid()  # So that Ctrl-C arrives once, through the process that started it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(count)
    # The workers meet through a file and talk over loopback, so no port is open to the network.
    os.environ["FNROBUST_STORE"] = f"{(scratch / 'store').as_uri()}?rank={rank}&world_size={count}"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // count, 1))

    sender = _LogSender(pipe)
    log.addHandler(sender)
    outcome = _outcome_of(scratch / "job", rank)
    log.removeHandler(sender)
    sender.send(outcome)


def _outcome_of(job: Path, rank: int) -> bytes:
    """The pickled result of the job, or its error."""
    try:
        try:
            function, kwargs = pickle.loads(job.read_bytes())
        except (AttributeError, ImportError) as error:
            raise InputError(
                f"Cannot use several processes: {error}. {_PICKLING_ADVICE}"
            ) from error
        result = function(**kwargs)
        return pickle.dumps(result if rank == 0 else None)
    except (InputError, RunError, KeyboardInterrupt) as error:
        return pickle.dumps(error)
    except Exception as error:
        where = f"In process {rank}: {traceback.format_exc()}"
        error.add_note(where)
        try:
            content = pickle.dumps(error)
            pickle.loads(content)  # Some errors pickle, but cannot be built again.
        except Exception:
            return pickle.dumps(RuntimeError(where))
        return content


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.killpg(0, signal.SIGKILL)  # This worker leads its own group, with its loaders in it.
