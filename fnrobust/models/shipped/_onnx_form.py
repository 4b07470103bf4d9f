"""A differentiable PyTorch module that computes nearly what an ONNX graph does."""

import warnings

import onnx
import onnx2pytorch
import onnxscript.optimizer
from torch import nn

from ._onnx_floats import to_floats


def differentiable_form(model: onnx.ModelProto, output: str) -> nn.Module:
    """From the input as float32 to this output. Raises if an operator has no such form."""
    with warnings.catch_warnings(action="ignore"):
        # The converter wants each layer's weights as initializers, and no functions.
        model = onnxscript.optimizer.optimize(model)
        to_floats(model.graph)
        for node in model.graph.node:
            # For a name that it does not know, it would call whatever torch has by that name.
            is_standard = node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)
            if not is_standard or any(each.HasField("g") for each in node.attribute):
                raise NotImplementedError(f"the operator {node.op_type} has no PyTorch form")
        del model.graph.output[:]
        model.graph.output.add(name=output)
        return onnx2pytorch.ConvertModel(model).float().eval().requires_grad_(False)
