"""Device memory is host memory under another name, and is counted.

A device tensor is an ordinary `torch.Tensor`, whose storage says that it is on a CUDA device and
points into a CPU storage. Views are made by torch itself.
"""

import math
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch

usage = SimpleNamespace(now=0, peak=0, capture_peak=0, pooled=0, total=80 * 2**30, cudnn=math.inf)

# These are looked up for every argument of every operation. The base class is quicker to test for.
_TENSOR, _SEQUENCES = torch._C.TensorBase, (list, tuple)
_MAPPED = _TENSOR, *_SEQUENCES


@contextmanager
def capacity(free):
    """Let the device run out of memory once the block holds `free` more bytes."""
    before, usage.total = usage.total, reserved() + free
    try:
        yield
    finally:
        usage.total = before


@contextmanager
def cudnn_capacity(free):
    """Let cuDNN's own allocation fail in a convolution whose input is larger than `free` bytes."""
    before, usage.cudnn = usage.cudnn, free
    try:
        yield
    finally:
        usage.cudnn = before


def reserved(device=None):
    return usage.now + usage.pooled


def tensors_in(value):
    """The tensors among an operator's arguments or results. Pytrees would double the time."""
    found = []
    for each in value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(each, _SEQUENCES):
            found += tensors_in(each)
        elif isinstance(each, _TENSOR):
            found.append(each)
    return found


def mapped(function, value):
    if not isinstance(value, _SEQUENCES):
        return function(value) if isinstance(value, _TENSOR) else value
    return type(value)([mapped(function, v) if isinstance(v, _MAPPED) else v for v in value])


def on_host(tensor):
    """A CPU tensor that shares the memory of a device tensor."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def on_device(tensor, device):
    """Hand the memory of a new CPU tensor to the device."""
    layout = {
        "size": tensor.shape,
        "stride": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
        "dtype": tensor.dtype,
    }
    storage = claim(tensor.untyped_storage(), device)
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def claim(host, device):
    size = host.nbytes()
    if reserved() + size > usage.total:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, size)
    storage.host = host
    _add(size)
    weakref.finalize(storage, _add, -size).atexit = False
    return storage


def _add(size):
    usage.now += size
    usage.peak = max(usage.peak, usage.now)
    usage.capture_peak = max(usage.capture_peak, usage.now)
