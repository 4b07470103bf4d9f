"""CUDA graphs: a capture computes nothing, and a replay repeats operations on fixed memory.

A capture fails as in torch 2.11, which tidies up least.
"""

import threading
import weakref
from contextlib import contextmanager

import torch

from . import generators, ledger, nccl, pools
from .memory import tensors_in

live = weakref.WeakSet()
"""The graphs that have been captured, and neither reset nor collected."""


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._tape, self._undo, self._made, self._borrowed = [], [], set(), {}
        self._release = None
        self.invalidated = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self in live or ledger.capturing() is not None:
            raise RuntimeError("This graph was captured already, or another is being captured.")
        stream = torch.cuda.current_stream()
        if stream is torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        ledger.note("captures", "a graph")
        self._pool = pool or pools.handle()
        pools.begin(self._pool, stream)
        self._random, generators.capturing = torch.cuda.get_rng_state(), True
        ledger.captures[threading.get_ident()] = self

    def record(self, call, tensors, written, random):
        """Run `call` for now, so that its results have shapes. `capture_end` takes that back."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.host._cdata not in self._made:
                self._borrowed[storage.host._cdata] = weakref.ref(storage), call.args[0]
        self._undo += [
            (t, t.clone()) for t in written if t.untyped_storage()._cdata not in self._made
        ]
        results = call()
        new = _new(results, written)
        self._made.update(tensor.untyped_storage()._cdata for tensor in new)
        self._tape.append((call, written, new, random))
        return results

    def capture_end(self):
        del ledger.captures[threading.get_ident()]
        pools.grow(self._pool)
        torch.cuda.set_rng_state(self._random)
        with torch.inference_mode(), _plainly():
            for tensor, before in reversed(self._undo):
                tensor.copy_(before)
            for tensor in (tensor for _, _, new, _ in self._tape for tensor in new):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        self._undo = []
        if self.invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error in capture")
        pools.end(0, self._pool)
        generators.capturing = False
        self._release = weakref.finalize(self, pools.release, 0, self._pool)
        live.add(self)

    def replay(self):
        if self not in live:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        for storage, op in self._borrowed.values():
            if storage() is None:
                raise RuntimeError(f"The graph's {op} uses a tensor that was freed after capture.")
        ledger.note("replays", "a graph")
        ledger.note("launches", "a graph")
        with torch.inference_mode(), _plainly(), nccl.unwatched():
            for call, written, new, random in self._tape:
                with generators.drawing(random):
                    results = _new(call(), written)
                for tensor, value in zip(new, results, strict=True):
                    tensor.copy_(value)

    def pool(self):
        return self._pool

    def reset(self):
        if self._release:
            self._release()
        live.discard(self)
        nccl.holders.discard(self)
        self.__init__()


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _new(results, written):
    return [t for t in tensors_in(results) if not any(t is each for each in written)]


@contextmanager
def _plainly():
    off = torch._C
    with off._DisableAutocast(), off.DisableTorchFunction(), off._DisableTorchDispatch():
        yield
