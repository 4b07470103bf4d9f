"""Gloo carries the collectives, and each has finished when it returns. NCCL's hangs are imitated.

NCCL does not shut down while a graph holds one of its collectives. And torch's watchdog is told
only of those that are launched outside a graph.
"""

import atexit
import os
import sys
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from . import kernels, ledger

holders = weakref.WeakSet()
"""The graphs that hold a collective."""
_state = SimpleNamespace(peer_is_silent=False, watched=True)


def install():
    start = dist.init_process_group
    dist.init_process_group = lambda backend=None, *args, **options: start(
        "gloo", *args, **{**options, "device_id": None}
    )
    dist.destroy_process_group = partial(_shut_down, dist.destroy_process_group)
    atexit.register(_at_exit)
    for name in ("all_reduce", "all_reduce_", "all_gather_into_tensor", "broadcast"):
        kernels.replace(getattr(torch.ops._c10d_functional, name).default, _collective)


@contextmanager
def silent_peer():
    """Within the block, no collective on the device ever finishes."""
    _state.peer_is_silent = True
    try:
        yield
    finally:
        _state.peer_is_silent = ledger.stuck = False


@contextmanager
def unwatched():
    _state.watched = False
    try:
        yield
    finally:
        _state.watched = True


def _collective(op, tensor, *args):
    if ledger.capturing() is not None:
        holders.add(ledger.capturing())
    if not _state.peer_is_silent:
        return torch.ops._c10d_functional.wait_tensor(op(tensor, *args))
    if _state.watched:  # The real one ends the process, once the timeout has passed.
        raise dist.DistBackendError("Watchdog caught collective operation timeout")
    ledger.stuck = True
    return tensor


def _shut_down(destroy, *args):
    if holders:
        raise ledger.Hang("NCCL waits for a graph that holds a collective to be destroyed.")
    destroy(*args)


def _at_exit():
    if holders:
        print("The process would hang, as a graph still holds a collective.", file=sys.stderr)
        os._exit(70)
