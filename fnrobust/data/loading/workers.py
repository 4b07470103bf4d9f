"""Where images are read: in forked processes, in threads, or by the caller.

Pillow's operations hold the interpreter's lock for much of their time, so only processes can feed
a GPU. They are forked, and so need neither a source that can be pickled nor a `__main__` guard.

We do not use the workers of torch's `DataLoader`, for two reasons. They end on SIGTERM, which a
scheduler sends to every process of a job, while a run needs them until it has saved. And they pass
batches through /dev/shm, which is small in containers. tests/data/test_workers.py shows the first
need, and benchmarks/loading.py compares the two in speed.
"""

import gc
import multiprocessing.context
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ...errors import RunError, check_range
from .._reader import Reader

_WATCH_SECONDS = 0.05
_CHUNK = 256
_WORTH_FORKING = 2048

_function: Callable[..., Any]
"""In a worker process, what its pool calls."""

_inherited: list[Any] = []
"""In a worker process, its parent's streams, which would be flushed if they were dropped."""


class Workers(NamedTuple):
    """The kind of workers that read images, and their number."""

    kind: Literal["processes", "threads", "caller"]
    size: int


def worker_count(workers: int | None) -> int:
    """By default, this process's share of the machine's cores, up to 16."""
    check_range("workers", workers, at_least=0, at_most=256)
    if workers is not None:
        return max(workers, 1)
    share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(share, 1), 16)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_workers(readers: Sequence[Reader], asked: int | None, *, heavy: bool) -> Workers:
    """Processes where they help and are safe. Otherwise threads, if the readers allow them.

    Args:
        asked: The number of worker processes that the user asked for, if any.
        heavy: Whether there is enough work under the interpreter's lock to be worth a fork.
    """
    count = worker_count(asked)
    sets_generators = any(reader.seeded for reader in readers)
    # Asking for workers vouches for a Dataset, as it does with torch's DataLoader.
    is_safe = all(reader.forks or (reader.seeded and asked is not None) for reader in readers)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if can_fork and is_safe and asked != 0 and (heavy or sets_generators):
        return Workers("processes", count)
    if sets_generators:
        return Workers("caller", 1)
    return Workers("threads", count)


class Pool:
    """Calls one function for its caller. Only the arguments and results need to be pickled."""

    def __init__(self, function: Callable[..., Any], workers: Workers) -> None:
        self._executor: Executor | None = None
        self._function = function
        if workers.kind == "threads":
            self._executor = ThreadPoolExecutor(workers.size, "fnrobust-data")
        elif workers.kind == "processes":
            self._executor = ProcessPoolExecutor(
                workers.size, _fork_context(), _start_worker, (function, os.getpid())
            )
            self._function = _call
        # A process that multiprocessing started waits for its children before atexit's turn.
        self.close = multiprocessing.util.Finalize(None, _stop, (self._executor,), exitpriority=20)

    def submit(self, *arguments: Any) -> Future:
        future: Future = Future()
        try:
            if self._executor is not None:
                return self._executor.submit(self._function, *arguments)
            future.set_result(self._function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def result_of(future: Future) -> Any:
    try:
        return future.result()
    except BrokenProcessPool as error:
        raise RunError(
            "A process that reads images has died, perhaps for lack of memory. Use fewer "
            "(data.workers), or 0 to read them in the training process."
        ) from error


def in_chunks(
    function: Callable[[np.ndarray], Sequence[Any]], rows: np.ndarray, reader: Reader
) -> list[Any]:
    """One pass over some rows of a source, on all cores. `function` gives a value for each."""
    chunks = [rows[first : first + _CHUNK] for first in range(0, len(rows), _CHUNK)]
    workers = choose_workers([reader], None if len(rows) >= _WORTH_FORKING else 0, heavy=True)
    if workers.kind == "caller":
        return [value for chunk in chunks for value in function(chunk)]
    if len(chunks) > 1:
        workers = workers._replace(size=min(cores(), 32))
    with closing(Pool(function, workers)) as pool:
        tasks = [pool.submit(chunk) for chunk in chunks]
        return [value for task in tasks for value in result_of(task)]


def _fork_context() -> multiprocessing.context.BaseContext:
    """Forked processes that the pool can end when one has died, though they ignore SIGTERM."""

    class Worker(multiprocessing.context.ForkProcess):
        def terminate(self) -> None:
            self.kill()

    class Context(multiprocessing.context.ForkContext):
        Process = Worker

    return Context()


def _stop(executor: Executor | None) -> None:
    if executor is not None:
        executor.shutdown(cancel_futures=True)


def _call(*arguments: Any) -> Any:
    return _function(*arguments)


def _start_worker(function: Callable[..., Any], parent: int) -> None:
    global _function
    _function = function
    gc.freeze()  # What the parent left for collection, such as CUDA tensors, is not ours to free.
    torch.set_num_threads(1)
    # A progress bar's thread may have held the streams' locks at the fork, and never frees them.
    _inherited.extend([sys.stdout, sys.stderr])
    with suppress(OSError):
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, closefd=False) for fd in (1, 2))
    # A terminal or a scheduler signals all processes. The run needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """End this process once its parent is gone, however that came about."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
