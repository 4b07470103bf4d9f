"""Workers that fill the next batches while the current one is in use."""

import math
import mmap
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...errors import InputError
from .._reader import as_bytes, as_floats
from .workers import Pool, Workers, result_of

_TASK_VALUES = 2**22
"""A task has up to this many values: 27 images of 224 pixels, or a whole batch of small ones."""

_THREAD_IMAGES = 16

Shape = tuple[int, int, int, int, int]
"""Views, examples, channels, height and width."""

Fill = Callable[..., Any]
"""`fill(x, *columns)` writes some examples into x, which is views × examples × H × W × C."""


class Job(NamedTuple):
    """A batch to be read.

    Attributes:
        columns: Arrays with an entry for each example, whose parts go to `fill`.
        whole: Whether it is cheap enough for one worker to do all of it.
    """

    shape: Shape
    columns: tuple[np.ndarray, ...]
    whole: bool = False


class Prefetcher:
    """Workers that fill batches of at most the `largest` shape.

    Processes write into a ring of batches in shared memory, so that the caller only copies each
    one out. The memory is an anonymous mapping, which a container's small /dev/shm does not limit.
    """

    def __init__(self, fill: Fill, workers: Workers, largest: Shape, dtype: torch.dtype) -> None:
        self._workers = workers
        self._dtype = dtype
        self._ring: np.ndarray | None = None
        self._ahead = 0 if workers.kind == "caller" else 2  # Batches that are filled in advance.
        if workers.kind != "processes":
            self._pool = Pool(fill, workers)
            return
        tasks_in_a_batch = self._task_count(Job(largest, ()))
        self._ahead = max(2, math.ceil(2 * workers.size / tasks_in_a_batch))  # Two for each worker.
        slots = self._ahead + 1
        memory = mmap.mmap(-1, slots * math.prod(largest) * dtype.itemsize)
        ring = torch.frombuffer(memory, dtype=dtype).view(slots, -1).numpy()
        self._ring = ring

        def fill_slot(slot: int, shape: Shape, part: slice, *columns: np.ndarray) -> Any:
            return fill(_channels_last(_in_slot(ring, slot, shape))[:, part], *columns)

        self._pool = Pool(fill_slot, workers)

    def filled(
        self, jobs: Iterable[Job], device: torch.device
    ) -> Generator[tuple[Tensor, list[Any]], None, None]:
        """Each job's images on the device, with all of one view first, and the results of `fill`.

        A worker's error is raised when its batch is due.
        """
        pending: deque[tuple[Tensor, int, list[Future]]] = deque()

        def finish() -> tuple[Tensor, list[Any]]:
            x, slot, tasks = pending[0]
            results = [result_of(task) for task in tasks]
            if self._ring is not None:
                np.copyto(x.numpy(), _in_slot(self._ring, slot, x.shape))
            pending.popleft()
            return upload(x, device).flatten(0, 1), results

        try:
            for number, job in enumerate(jobs):
                x = torch.empty(job.shape, dtype=self._dtype, pin_memory=device.type == "cuda")
                slot = number % (self._ahead + 1)
                pending.append((x, slot, self._submit(job, x, slot)))
                if len(pending) > self._ahead:
                    yield finish()
            while pending:
                yield finish()
        finally:
            # The ring may be used again, so nothing may still be writing to it.
            unfinished = [task for _, _, tasks in pending for task in tasks]
            running = [task for task in unfinished if not task.cancel()]
            wait(running)

    def close(self) -> None:
        self._pool.close()

    def _submit(self, job: Job, x: Tensor, slot: int) -> list[Future]:
        """Divide a batch's examples among tasks. Threads write into x, processes into a slot."""
        count, pieces = job.shape[1], self._task_count(job)
        tasks = []
        for i in range(pieces):
            part = slice(i * count // pieces, (i + 1) * count // pieces)
            target: tuple[Any, ...] = (slot, job.shape, part)
            if self._ring is None:
                target = (_channels_last(x.numpy())[:, part],)
            tasks.append(self._pool.submit(*target, *(column[part] for column in job.columns)))
        return tasks

    def _task_count(self, job: Job) -> int:
        """The number of tasks into which a batch is divided."""
        count = job.shape[1]
        if job.whole or self._workers.kind == "caller":
            return 1
        if self._workers.kind == "threads":
            return min(count, max(self._workers.size, count // _THREAD_IMAGES))
        return min(count, math.ceil(math.prod(job.shape) / _TASK_VALUES))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without waiting for the work that it has queued."""
    if tensor.device == device or device.type != "cuda":
        return tensor.to(device)
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)


def write_views(
    out: np.ndarray, views: Sequence[Image.Image | np.ndarray], name: Callable[[], str]
) -> None:
    """Write one example's views into `out`, which is views × H × W × C."""
    for target, view in zip(out, views, strict=True):
        pixels = np.atleast_3d(np.asarray(view))
        if pixels.shape != target.shape:
            raise InputError(
                f"Images that are not resized must be of one size, but {name()} is "
                f"{pixels.shape[0]}×{pixels.shape[1]} and another is "
                f"{target.shape[0]}×{target.shape[1]}. Give a size to resize them to."
            )
        target[...] = as_type_of(target, pixels)


def as_type_of(target: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The values as bytes or as floats, whichever the target holds."""
    return as_bytes(values) if target.dtype == np.uint8 else as_floats(values)


def _in_slot(ring: np.ndarray, slot: int, shape: Sequence[int]) -> np.ndarray:
    return ring[slot, : math.prod(shape)].reshape(shape)


def _channels_last(x: np.ndarray) -> np.ndarray:
    return x.transpose(0, 1, 3, 4, 2)
