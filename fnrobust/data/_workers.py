"""Threads that fill batches ahead of their use.

Decoding and resizing release the interpreter's lock. Threads need no copy of the source, leave
no process behind, and never see the signals that ask a run to save and stop.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .._errors import InputError, check_range
from .._types import Batch
from ._source import Source

_AHEAD = 2
_TASK_IMAGES = 16


class Job(NamedTuple):
    """A batch to be read.

    Attributes:
        shape: Views, examples, height, width and channels.
        index: The batch's `index`.
        fill: Given some examples' positions in the batch, writes their pixels and labels
            into arrays of views × examples × ….
        whole: Whether it is cheap enough for one thread to do all of it.
    """

    shape: tuple[int, int, int, int, int]
    index: Tensor  # type: ignore[assignment]
    fill: Callable[[np.ndarray, np.ndarray, np.ndarray], None]
    whole: bool


def worker_count(workers: int | None) -> int:
    """By default, this process's share of the machine's cores, up to 16."""
    check_range("workers", workers, at_least=0, at_most=256)
    if workers is not None:
        return max(workers, 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), 16)


def prefetched(
    jobs: Iterable[Job], workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    """The jobs' batches, in order. A worker's error is raised when its batch is due."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="fnrobust-data")
    pending: deque[tuple[Batch, list[Future]]] = deque()
    pinned = device.type == "cuda"

    def finish() -> Batch:
        batch, tasks = pending.popleft()
        for task in tasks:
            task.result()
        x, y, index = (upload(t, device) for t in batch if t is not None)
        return Batch(channels_first(x.flatten(0, 1)), y.flatten(), index)

    try:
        for job in jobs:
            x = torch.empty(job.shape, dtype=torch.uint8, pin_memory=pinned)
            y = torch.empty(job.shape[:2], dtype=torch.int64, pin_memory=pinned)
            count = job.shape[1]
            pieces = 1 if job.whole else min(count, max(workers, count // _TASK_IMAGES))
            parts = np.array_split(np.arange(count), pieces)
            tasks = [pool.submit(job.fill, part, x.numpy(), y.numpy()) for part in parts]
            pending.append((Batch(x, y, job.index), tasks))
            if len(pending) > _AHEAD:
                yield finish()
        while pending:
            yield finish()
    finally:
        pool.shutdown(cancel_futures=True)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without waiting for the work that it has queued."""
    if tensor.device == device or device.type != "cuda":
        return tensor.to(device)
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)


def channels_first(x: Tensor) -> Tensor:
    """N×H×W×C to N×C×H×W, with the same strides for one channel as for three."""
    return x.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)


def store(
    out: np.ndarray, views: Sequence[Image.Image | np.ndarray], source: Source, row: int
) -> None:
    """Write one example's views into `out`, which is views × H × W × C."""
    for target, view in zip(out, views, strict=True):
        pixels = np.atleast_3d(np.asarray(view))
        if pixels.shape != target.shape:
            raise InputError(
                f"Images that are not resized must be of one size, but {source.locate(row)} of "
                f"{source.name} is {pixels.shape[0]}×{pixels.shape[1]} and another is "
                f"{target.shape[0]}×{target.shape[1]}. Give a size to resize them to."
            )
        target[...] = pixels
