"""One process for each device, on torch.distributed: NCCL between GPUs, gloo between CPUs."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from . import tree
from .errors import InputError, RunError, check_range, first_line
from .tree import Tree

__all__ = ["World", "join"]

T = TypeVar("T")

TIMEOUT = 600.0
"""Seconds that a process waits for the others before it gives up."""

CAPTURED: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()
"""CUDA graphs that hold collectives. NCCL does not shut down while one of them is alive."""

_BUCKET_BYTES = 32 * 2**20


class PeerLost(RunError):
    """Another process has died, has left after an error of its own, or is silent."""


class World(NamedTuple):
    """This process's place among those that work together. `World()` is one CPU process.

    Every process must make the same calls in the same order. Alone, they cost nothing.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")

    def sum(self, values: Tree) -> Tree:
        """Each leaf summed over the processes, a bucket of leaves at a time. This compiles."""
        if self.size == 1:
            return values
        leaves, build = tree.flatten(values)
        buckets = _buckets(leaves)
        # Start every transfer before waiting for the first.
        pending = [_all_reduce(torch.cat([leaves[i].reshape(-1) for i in b])) for b in buckets]
        summed = list(leaves)
        for bucket, total in zip(buckets, pending, strict=True):
            parts = collectives.wait_tensor(total).split([leaves[i].numel() for i in bucket])
            for i, part in zip(bucket, parts, strict=True):
                # Foreach kernels need the layout of the original, such as channels-last.
                summed[i] = torch.empty_like(leaves[i]).copy_(part.view(leaves[i].shape))
        return build(summed)

    def mean(self, values: Tree) -> Tree:
        """Each floating-point leaf averaged over the processes. This compiles."""
        return values if self.size == 1 else tree.scale(self.sum(values), 1 / self.size)

    def gather(self, value: T) -> list[T]:
        """Every process's Python value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def first(self, value: T) -> T:
        """Rank 0's Python value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every process the `InputError` or `RunError` that any meets in the block.

        Use it round work that only one does, such as writing. The block makes no collective call.
        """
        failure: Exception | None = None
        try:
            yield
        except (InputError, RunError) as error:
            failure = error
        failures = self.gather(failure)
        for each in (failure, *failures):  # Its own comes first, since that has a traceback.
            if each is not None:
                raise each


@contextmanager
def join(device: str | None = None, *, timeout: float = TIMEOUT) -> Iterator[World]:
    """Join the processes that `torchrun` or `--devices` started, or else work alone.

    Args:
        device: "cpu", "cuda" or "cuda:N". By default CUDA, where there is one.
        timeout: Seconds to wait for another process before failing with a `RunError`.
    """
    check_range("The timeout, in seconds,", timeout, above=0, at_most=10**8)
    size = int(os.environ.get("WORLD_SIZE", 1))
    chosen = pick_device(device, int(os.environ.get("LOCAL_RANK", 0)))
    with torch.cuda.device(chosen) if chosen.type == "cuda" else nullcontext():
        if size == 1:
            yield World(device=chosen)
        else:
            with _process_group(size, chosen, timeout) as world:
                yield world


@contextmanager
def _process_group(size: int, chosen: torch.device, timeout: float) -> Iterator[World]:
    limit = timedelta(seconds=timeout)
    meeting_place = os.environ.get("FNROBUST_STORE", "env://")  # `--devices` sets the variable.
    store, rank, _ = next(dist.rendezvous(meeting_place, timeout=limit))
    backend = "cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo"
    store = _store_for_this_attempt(store, rank, timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    try:
        yield World(rank, size, chosen)
    except BaseException as error:
        _leave_group(abruptly=True)
        # Gloo reports a lost peer as a plain RuntimeError that names its own source file.
        is_from_gloo = type(error) is RuntimeError and "gloo" in str(error)
        if not (is_from_gloo or isinstance(error, dist.DistError)):
            raise
        raise PeerLost(
            f"Process {rank} of {size} stopped, because another died or was silent for "
            f"{timeout:g} s. ({first_line(error)})"
        ) from error
    _leave_group(abruptly=False)


def _leave_group(*, abruptly: bool) -> None:
    """After an error, NCCL must not wait for collectives that the others may never join."""
    for graph in CAPTURED:
        graph.reset()
    if abruptly:
        _group().abort()
    dist.destroy_process_group()


def pick_device(name: str | None, local_rank: int = 0) -> torch.device:
    """The device of one process on this machine."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = (name or default).partition(":")
    if kind.lower() == "cpu" and not number:
        return torch.device("cpu")
    if kind.lower() != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"The device must be cpu, cuda or cuda:N, but is {name!r}.")
    index, count = int(number or 0) + local_rank, torch.cuda.device_count()
    if index >= count:
        raise InputError(f"This needs cuda:{index}, but the machine has {count} CUDA devices.")
    return torch.device("cuda", index)


def _store_for_this_attempt(store: dist.Store, rank: int, timeout: float) -> dist.Store:
    """torchrun keeps its store over a restart, with the addresses of the dead still in it.

    So rank 0 numbers each attempt, and the others wait for a number that they have not used.
    """
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        attempt = store.add("fnrobust/attempt", int(rank == 0))
        if attempt and store.add(f"fnrobust/{attempt}/joined/{rank}", 1) == 1:
            return dist.PrefixStore(f"fnrobust/{attempt}", store)
        time.sleep(0.05)
    raise RunError(f"Process {rank} waited {timeout:g} s for process 0 to start.")


def _group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _all_reduce(flat: Tensor) -> Tensor:
    return collectives.all_reduce(flat, "sum", _group())


def _buckets(leaves: list[Tensor]) -> list[list[int]]:
    """Positions of the leaves, last first, in groups of one type and a bounded size."""
    buckets: list[list[int]] = []
    filled = 0
    for i in reversed(range(len(leaves))):
        if not buckets or filled >= _BUCKET_BYTES or leaves[i].dtype != leaves[i + 1].dtype:
            buckets.append([])
            filled = 0
        buckets[-1].append(i)
        filled += leaves[i].numel() * leaves[i].element_size()
    return buckets
