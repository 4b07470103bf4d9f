"""`torch.cuda`, and the rest of torch that would talk to the driver."""

import ctypes
import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch._prims_common import suggest_memory_format

from . import generators, graphs, inductor, kernels, ledger, memory, nccl, pools
from .memory import usage

DEVICES = 2
H100 = SimpleNamespace(
    name="simulated H100",
    major=9,
    minor=0,
    total_memory=usage.total,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
    warp_size=32,
    gcnArchName="",
)
_current = SimpleNamespace(index=0)


def install(driver):
    if torch.version.cuda is None:
        raise RuntimeError("The simulated device needs a CUDA build of torch.")
    torch._C._ensureCUDADeviceGuardSet()  # It acts only while there are no devices.
    ctypes.c_int.in_dll(driver, "simulated_devices").value = 8  # As many as that guard has.
    torch._C._set_only_lift_cpu_tensors(True)
    kernels.register()
    vars(torch.cuda).update(_CUDA)
    torch.accelerator.is_available = lambda: False  # Its streams and devices are all in C++.
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    torch.UntypedStorage.clone = _clone_storage
    torch._C._conv_determine_backend_memory_format = _layout_of_convolution
    torch.compile = partial(inductor.compile, torch.compile)
    torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool = pools.end, pools.release
    nccl.install()


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """`copy.deepcopy` of a tensor clones its storage, which would call CUDA's allocator."""
    if storage.device.type != "cuda":
        return clone(storage)
    return memory.claim(clone(storage.host), storage.device)


def _layout_of_convolution(
    x, weight, backend, usual=torch._C._conv_determine_backend_memory_format
):
    """What tracing expects of a convolution. Without cuDNN it would expect no channels-last."""
    if backend not in (torch._C._ConvBackend.Slow2d, torch._C._ConvBackend.CudaDepthwise2d):
        return usual(x, weight, backend)
    last = torch.channels_last in map(suggest_memory_format, (x, weight))
    return torch.channels_last if last else torch.contiguous_format


def _set_device(device):
    if not isinstance(device, int):
        device = torch.device(device).index
    _current.index = _current.index if device is None or device < 0 else device


class _Device:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        self.before = _current.index
        _set_device(self.device)

    def __exit__(self, *error):
        _current.index = self.before


class _Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", _current.index)

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        _synchronize()


_default_stream = _current.stream = _Stream()


@contextmanager
def _on_stream(stream):
    before, _current.stream = _current.stream, stream or _current.stream
    try:
        yield
    finally:
        _current.stream = before


def _synchronize(device=None):
    ledger.wait("synchronize", explicit=True)


def _set_debug_mode(mode):
    warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)
    ledger.debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def _nothing(*args, **options):
    pass


_CUDA = {
    "_lazy_init": _nothing,
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "device_count": lambda: DEVICES,
    "current_device": lambda: _current.index,
    "set_device": _set_device,
    "device": _Device,
    "device_of": lambda tensor: _Device(tensor.get_device()),
    "get_device_name": lambda device=None: H100.name,
    "get_device_capability": lambda device=None: (H100.major, H100.minor),
    "get_device_properties": lambda device=None: SimpleNamespace(
        **{**vars(H100), "total_memory": usage.total}
    ),
    "Stream": _Stream,
    "current_stream": lambda device=None: _current.stream,
    "default_stream": lambda device=None: _default_stream,
    "stream": _on_stream,
    "synchronize": _synchronize,
    "get_sync_debug_mode": lambda: ledger.debug_mode,
    "set_sync_debug_mode": _set_debug_mode,
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "graph_pool_handle": pools.handle,
    "is_current_stream_capturing": lambda: ledger.capturing() is not None,
    "manual_seed": generators.seed,
    "manual_seed_all": generators.seed,
    "get_rng_state": lambda device=None: generators.generator.get_state(),
    "set_rng_state": lambda state, device=None: generators.generator.set_state(state),
    "empty_cache": _nothing,
    "mem_get_info": lambda device=None: (usage.total - memory.reserved(), usage.total),
    "memory_allocated": lambda device=None: usage.now,
    "memory_reserved": memory.reserved,
    "memory_snapshot": pools.snapshot,
    "max_memory_allocated": lambda device=None: usage.peak,
    "max_memory_reserved": lambda device=None: usage.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(usage, "peak", usage.now),
}
