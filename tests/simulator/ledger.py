"""What the host asks of the device: launches, copies and waits."""

import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager

import torch

captures = {}
"""The graphs that are being captured, by thread."""
debug_mode = 0
"""As `torch.cuda.set_sync_debug_mode` sets it: with 1 a wait warns, and with 2 it raises."""
stuck = False
"""The device runs a collective that will never finish, and that no watchdog knows of."""
_open = []


class Hang(BaseException):
    """A real process would wait here for ever."""


class Counts(Counter):
    """How often each kind of event happened.

    The kinds are "launches", "waits", "uploads", "downloads", "captures" and "replays". An
    operation is one launch, though a real one may start several kernels, and so is a replay.
    """

    def __init__(self):
        super().__init__()
        self.causes = Counter()

    def explain(self, kind):
        """The lines of fnrobust that caused the events of one kind, most frequent first."""
        found = [(n, cause) for (of, *cause), n in self.causes.most_common() if of == kind]
        return "\n".join(f"{n:5} {what} at {where}" for n, (what, where) in found)


@contextmanager
def counting():
    """Count the events of a block: `with counting() as counts`, then `counts["waits"]`."""
    _open.append(Counts())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def capturing():
    """The graph that this thread's work goes into. Autograd has threads of its own for a GPU."""
    if captures and torch._C._current_graph_task_id() != -1:
        return next(iter(captures.values()))
    return captures.get(threading.get_ident())


def note(kind, what, times=1):
    for counts in _open:
        counts[kind] += times
        counts.causes[kind, what, _caller()] += times


def wait(what, explicit=False):
    """The host waits for the device. The debug mode looks only for waits that are not explicit."""
    note("waits", what)
    if debug_mode == 2 and not explicit:
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    if debug_mode == 1 and not explicit:
        warnings.warn(f"called a synchronizing CUDA operation ({what})", stacklevel=2)
    if capturing() is not None:
        capturing().invalidated = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    if stuck:
        raise Hang(what)


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("fnrobust"):
        frame = frame.f_back
    return (
        f"{frame.f_globals['__name__']}:{frame.f_lineno}"
        if frame
        else "a backward pass or the test"
    )
