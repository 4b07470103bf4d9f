"""ONNX files. onnxruntime gives their outputs, and a PyTorch form of the graph their gradients."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ... import random
from ...errors import InputError, require
from ...speed.check import contrast, error_summary, is_close
from ...torch_internals.tracing import never_compiled
from ..checked import FunctionModule
from ..surrogate import WithSurrogate
from ._signature import Loaded, Signature, Signed

_DESCRIPTION = "fnrobust"  # The entry of the metadata that holds an export's description.
_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}

# How far the outputs of the PyTorch form may be from the runtime's. It does not round to int8.
_TOLERANCE = 0.02
_QUANTISED_TOLERANCE = 0.5


def load_onnx(path: Path, image_shape: tuple[int, ...]) -> Loaded:
    """The file on onnxruntime's CPU provider. `image_shape` fills in the axes that are free."""
    onnx = require("onnx", "onnx")
    session = _session(str(path))
    signature, output = _signature(session, path), _output(session, path)
    model = onnx.load(path, format="protobuf")
    operators = {node.op_type for node in model.graph.node}
    if signature.batch is None and "DynamicQuantizeLinear" in operators:
        # Its scales come from the whole batch, so an image's class would depend on the others.
        signature = signature._replace(batch=1)

    runtime = FunctionModule(_function_of(session, output, signature.dtype))
    words = f"run by onnxruntime {require('onnxruntime', 'onnx').__version__}"
    description = session.get_modelmeta().custom_metadata_map.get(_DESCRIPTION)
    is_quantised = any("QuantizeLinear" in operator for operator in operators)
    for package in ("onnx2pytorch", "onnxscript"):
        require(package, "onnx")
    from ._onnx_form import differentiable_form

    try:
        x = _trial_inputs(signature, image_shape)
        form = differentiable_form(model, output)
        tolerance = _QUANTISED_TOLERANCE if is_quantised else _TOLERANCE
        _check_form(Signed(form, signature), Signed(runtime, signature), x, tolerance)
    except Exception as error:  # The converter fails in many ways on what it does not know.
        words += f", with no gradient of its own ({error_summary(error)})"
        return Loaded(Signed(runtime, signature), signature, words, description)
    module = Signed(WithSurrogate(runtime, form), signature)
    return Loaded(module, signature, f"{words}, with gradients by onnx2pytorch", description)


def onnx_bytes(program: ExportedProgram, description: str, x: Tensor) -> bytes:
    """An ONNX file that gives the program's logits for the images `x`, and holds a description."""
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            exported = torch.onnx.export(
                program, input_names=["images"], output_names=["logits"], verbose=False
            )
    finally:
        exporter_log.setLevel(level)
    assert exported is not None
    exported.model.metadata_props[_DESCRIPTION] = description
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    content: bytes = exported.model_proto.SerializeToString()
    logits = _function_of(_session(content), "logits", torch.float32)(x)
    if not is_close(logits, program.module()(x.clone()), 1e-3, slack=1e-3):
        raise ValueError("The logits of onnxruntime differ from the model's.")
    return content


def _session(model: str | bytes) -> Any:
    onnxruntime = require("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors come as exceptions too.
    # It takes turns with torch, so it has as many threads, and they sleep when it is done.
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _signature(session: Any, path: Path) -> Signature:
    inputs = session.get_inputs()
    if len(inputs) != 1 or inputs[0].type not in _TYPES or len(inputs[0].shape) < 2:
        raise InputError(
            f"{path} must take one input, a batch of images as floats or bytes, but takes "
            f"{_listed(inputs)}."
        )
    return Signature.of(inputs[0].shape, _TYPES[inputs[0].type])


def _output(session: Any, path: Path) -> str:
    """The output named logits, or the only one, or the only one of floats."""
    outputs = session.get_outputs()
    named = [each for each in outputs if each.name == "logits"]
    floats = [each for each in outputs if each.type.startswith(("tensor(float", "tensor(double"))]
    for candidates in (named, outputs, floats):
        if len(candidates) == 1:
            return str(candidates[0].name)
    raise InputError(
        f"{path} gives {_listed(outputs)}, and nothing says which holds the scores of the classes. "
        "Name that one logits, or remove the others."
    )


def _listed(arguments: Any) -> str:
    return ", ".join(f"{each.name} ({each.type}, {each.shape})" for each in arguments) or "nothing"


def _function_of(session: Any, output: str, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    name = session.get_inputs()[0].name

    @never_compiled
    def run(x: Tensor) -> Tensor:
        try:
            (values,) = session.run([output], {name: x.to(dtype).contiguous().numpy(force=True)})
        except Exception as error:  # Its exceptions share no other base.
            raise RuntimeError(str(error)) from error
        found = torch.from_numpy(values).to(x.device)
        return found.float() if found.is_floating_point() else found

    return run


def _trial_inputs(signature: Signature, image_shape: tuple[int, ...]) -> Tensor:
    """Noise, which for images is smooth, so that it stays in the range of a quantised model."""
    key = random.key(0, "cpu")
    if len(signature.shape) != 3:
        return random.uniform(key, (3, *(side or 1 for side in signature.shape)))
    sides = zip(signature.image_shape, image_shape, strict=True)
    channels, *size = (own or other for own, other in sides)
    return nn.functional.interpolate(
        random.uniform(key, (3, channels, 7, 7)), size, mode="bilinear"
    )


def _check_form(form: nn.Module, runtime: nn.Module, x: Tensor, tolerance: float) -> None:
    """Raise unless the form has a gradient, and gives the runtime's outputs."""
    with torch.enable_grad():
        found = form(x.requires_grad_())
        if not found.requires_grad:
            raise ValueError("its outputs are not differentiable")
        torch.autograd.grad(contrast(found), x)
    if not is_close(found.detach(), runtime(x.detach()), tolerance):
        raise ValueError("its PyTorch form gives other outputs")
