"""Every CUDA kernel of torch, replaced by one that applies CUDA's rules and calls the CPU's."""

import operator
import warnings
from functools import cache, partial

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from . import ledger, memory
from .generators import drawing
from .memory import mapped, tensors_in

# These have one implementation for all devices, which would reach CUDA past the dispatcher.
_SHARED = {"copy_", "_to_copy", "convolution", "convolution_backward"}
_WAITING = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "_linalg_eigh",
    "_linalg_svd",
}
_READING_A_VALUE = {"masked_fill_.Tensor", "index_fill_.int_Tensor"}
_INDEXING = {"index", "_index_put_impl_"}
# From the documentation of torch.use_deterministic_algorithms, those that image models use.
_NONDETERMINISTIC = {
    "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward",
    "upsample_bicubic2d_backward",
    "reflection_pad2d_backward",
    "grid_sampler_2d_backward",
    "nll_loss2d_forward",
}
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "_c10d_functional")}


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        space, _, full = name.partition("::")
        base, _, overload = full.partition(".")
        if space == "aten" and (base in _SHARED or has_kernel(name, "CUDA")):
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            if base == "resize_" or not (op.is_view or torch.Tag.inplace_view in op.tags):
                replace(op, _ON_THE_CPU.get(base, operator.call))
    _libraries["aten"].impl("is_pinned", lambda tensor, device=None: False, "CPU")


def replace(op, compute):
    """On the device, let `op` be `compute(op, ...)` of its arguments' memory."""

    @torch._disable_dynamo
    def kernel(*args, **kwargs):
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            return _launch(op, compute, args, kwargs)

    with warnings.catch_warnings(action="ignore"):  # Torch warns when a kernel is replaced.
        _libraries[op.namespace].impl(op, kernel, "CUDA")


def _launch(op, compute, args, kwargs):
    name = op.overloadpacket.__name__
    tensors = tensors_in((args, *kwargs.values()))
    if name == "_foreach_copy_" and len({t.device for t in tensors}) > 1:
        for target, source in zip(*args[:2], strict=True):
            target.copy_(source, *args[2:], **kwargs)
        return None
    placed, written = [t for t in tensors if t.is_cuda], _written(op, args, kwargs)
    device = _indexed(kwargs.get("device") or placed[0].device)
    if name in ("copy_", "_to_copy"):
        _copy(name, args, kwargs, device)
    elif name in _INDEXING:
        _index(args)
    else:
        _check_devices(op, name, args, tensors, written)
    _check_behaviour(op, name, args, kwargs)
    if not name.startswith(("empty", "resize_", "_local_scalar")):
        ledger.note("launches", name, _foreach_launches(args) if "_foreach" in name else 1)

    graph, random = ledger.capturing(), torch.Tag.nondeterministic_seeded in op.tags
    hosts = {id(t): memory.on_host(t) for t in placed}
    # A graph holds the value of a CPU scalar, and not its address.
    hosts |= {id(t): t.clone() for t in tensors if graph and t.is_cpu and t.ndim == 0}
    host_args, values = mapped(lambda t: hosts.get(id(t), t), (args, [*kwargs.values()]))
    options = dict(zip(kwargs, values, strict=True))
    if not torch._C._should_allow_numbers_as_tensors(name):
        host_args = _with_tensors(op, host_args)
    if "device" in options:
        options = {**options, "device": torch.device("cpu"), "pin_memory": False}
    call = partial(compute, op, *host_args, **options)
    with drawing(random):
        if graph is None:
            results = call()
        else:
            results = graph.record(call, placed, [hosts.get(id(t), t) for t in written], random)

    for tensor in (t for t in written if t.is_cuda):
        _follow(tensor, hosts[id(tensor)])
    given = {id(hosts.get(id(t), t)): t for t in written}

    def place(result):
        if id(result) in given:
            return given[id(result)]
        return memory.on_device(result, device) if device.type == "cuda" else result

    return mapped(place, results)


def _indexed(device):
    return torch.device("cuda", torch.cuda.current_device()) if str(device) == "cuda" else device


def _written(op, args, kwargs):
    places = _written_places(op)
    if op is torch.ops.aten.native_batch_norm.default and args[5]:
        places = [(3, "running_mean"), (4, "running_var")]  # Its schema does not say so.
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


@cache
def _written_places(op):
    schema = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in schema if each.alias_info and each.alias_info.is_write]


def _with_tensors(op, args):
    """A number that torch had wrapped as a tensor reaches Python as a number again."""
    places = _tensor_places(op)
    return [
        torch.tensor(value, dtype=torch.result_type(*args[:2]))
        if i in places and isinstance(value, int | float)
        else value
        for i, value in enumerate(args)
    ]


@cache
def _tensor_places(op):
    schema = enumerate(op._schema.arguments)
    return {i for i, each in schema if isinstance(each.type, torch.TensorType)}


def _follow(tensor, host):
    """An operation may resize the tensor that it writes to."""
    storage = tensor.untyped_storage()
    if storage.data_ptr() != storage.host.data_ptr():
        storage = memory.claim(storage.host, tensor.device)
    elif (tensor.shape, tensor.stride()) == (host.shape, host.stride()):
        return
    tensor.set_(storage, host.storage_offset(), host.shape, host.stride())


def _copy(name, args, kwargs, device):
    source, target = (args[1], args[0].device) if name == "copy_" else (args[0], device)
    if source.device.type != target.type and source.numel():
        what = "a copy to the device" if source.is_cpu else "a copy to the host"
        ledger.note("uploads" if source.is_cpu else "downloads", what)
        # A graph may copy from pinned memory, but would read it again at every replay.
        if ledger.capturing() is not None or not (kwargs.get("non_blocking") or any(args[2:])):
            ledger.wait(what)


def _index(args):
    tensor, indices = args[0], [index for index in args[1] if index is not None]
    if tensor.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    masks = [index for index in indices if index.dtype == torch.bool]
    value = args[2] if len(args) > 2 else None
    if value is not None and value.is_cpu and value.ndim:
        raise RuntimeError("Expected all tensors to be on the same device, but values is on cpu")
    on_host = [t for t in (*indices, value) if t is not None and t.is_cpu]
    if len(masks) == len(indices) == 1 and masks[0].is_cuda and len(on_host) == 1:
        return  # Torch turns this into masked_fill_.
    for _ in on_host:
        ledger.note("uploads", "an index or a value")
    if masks or on_host:
        ledger.wait("indexing with a mask, or with a tensor on the CPU")


def _check_devices(op, name, args, tensors, written):
    """A CPU tensor is accepted only as a scalar that is read."""
    lists = [each for each in args if isinstance(each, list) and "_foreach" not in name]
    strict = {id(t) for t in tensors_in((lists, written))}
    devices = {t.device for t in tensors if t.is_cuda or id(t) in strict or (t.ndim and t.numel())}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}")
    if op.name().removeprefix("aten::") in _READING_A_VALUE and args[-1].is_cuda:
        ledger.wait(name)


def _check_behaviour(op, name, args, kwargs):
    if name == "convolution" and args[0].nbytes > memory.usage.cudnn:
        raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        ledger.wait(name)
    if name in _NONDETERMINISTIC and torch.get_deterministic_debug_mode() == 2:
        raise RuntimeError(f"{op} does not have a deterministic implementation on CUDA")


def _foreach_launches(args):
    """One, if the lists have one type and agree in their dense layouts. Else one for each leaf."""
    lists = [each for each in args if isinstance(each, list) and isinstance(each[0], Tensor)]
    fused = len({t.dtype for each in lists for t in each}) == 1 and all(
        is_dense(row[0]) and len({_layout(t) for t in row}) == 1 for row in zip(*lists, strict=True)
    )
    return 1 if fused else len(lists[0])


def _layout(t):
    return t.shape, *(stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1)


def _softmax(op, x, dim, half_to_float, **out):
    return op(x.float() if half_to_float else x, dim, False, **out)


def _softmax_backward(op, grad, output, dim, dtype):
    return op(grad, output, dim, output.dtype).to(dtype)


# Arguments that only CUDA's kernels take.
_ON_THE_CPU = {
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _softmax_backward,
}
