"""Rewriting a quantised ONNX graph in floats, so that it has a gradient.

Each integer tensor comes to hold the real values that it stood for. Rounding is left out, but the
limits of the integers stay, since quantisers fold ReLUs into them. This covers the three forms that
onnxruntime's quantiser writes: pairs of QuantizeLinear and DequantizeLinear, QLinear operators, and
dynamic quantisation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

_QLINEAR = ("Add", "Mul", "MatMul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")


def to_floats(graph: onnx.GraphProto) -> None:
    """Rewrite the graph in place. Operators that are not known here stay as they are."""
    rewriter = _Rewriter(graph)
    for node in graph.node:
        rewriter.rewrite(node)
    used = {name for node in rewriter.nodes for name in node.input}
    inputs = [each for each in graph.input if each.name not in rewriter.constants]
    constants = [
        numpy_helper.from_array(values, name)
        for name, values in rewriter.constants.items()
        if name in used
    ]
    graph.CopyFrom(helper.make_graph(rewriter.nodes, graph.name, inputs, graph.output, constants))


class _Rewriter:
    """Collects the nodes and the constants of the new graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}

    def rewrite(self, node: NodeProto) -> None:
        kind, out = node.op_type, node.output[0]
        inputs = [*node.input, *[""] * 9]  # Optional inputs may be left off the end.
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if kind == "QuantizeLinear" and inputs[0] in self.constants:
            self.constants[out] = self.constants[inputs[0]]  # It stays real: see `_real`.
        elif kind == "QuantizeLinear":
            self._add_limited("Identity", inputs[:1], out, {}, *inputs[1:3])
        elif kind == "DequantizeLinear":
            real = self._real(*inputs[:3], axis=options.get("axis", 1))
            if real in self.constants:
                self.constants[out] = self.constants[real]
            else:
                self._add("Identity", [real], out, {})
        elif kind == "DynamicQuantizeLinear":
            self._add("Identity", inputs[:1], out, {})
            self.constants[node.output[1]] = np.ones((), np.float32)
        elif kind in ("ConvInteger", "MatMulInteger"):
            weight = self._real(inputs[1], "", inputs[3], axis=0 if kind == "ConvInteger" else -1)
            self._add(kind.removesuffix("Integer"), [inputs[0], weight], out, options)
        elif kind == "QLinearConv":
            operands = self._layer(inputs, inputs[8], axis=0)
            self._add_limited("Conv", operands, out, options, *inputs[6:8])
        elif kind == "QGemm":
            operands = self._layer(inputs, inputs[6], axis=0 if options.get("transB") else 1)
            self._add_limited("Gemm", operands, out, options, *inputs[7:9])
        elif kind.startswith("QLinear") and kind.removeprefix("QLinear") in _QLINEAR:
            end = 3 * (len(node.input) // 3)  # Each operand comes with a scale and a zero point.
            operands = [self._real(*inputs[i : i + 3], axis=-1) for i in range(0, end, 3)]
            options.pop("channels_last", None)
            plain = kind.removeprefix("QLinear")
            self._add_limited(plain, operands, out, options, *inputs[end : end + 2])
        else:
            self.nodes.append(node)

    def _add(self, kind: str, inputs: Sequence[str], out: str, options: dict[str, Any]) -> None:
        self.nodes.append(helper.make_node(kind, inputs, [out], **options))

    def _add_limited(
        self,
        kind: str,
        inputs: Sequence[str],
        out: str,
        options: dict[str, Any],
        scale: str,
        zero: str,
    ) -> None:
        """An operator whose result is clipped to what integers of this scale can hold."""
        if not scale:
            self._add(kind, inputs, out, options)
            return
        zero_point = self.constants[zero] if zero else np.zeros((), np.uint8)
        integers = np.iinfo(zero_point.dtype)
        for end, limit in (("low", integers.min), ("high", integers.max)):
            real = (limit - zero_point.astype(np.float32)) * self.constants[scale]
            self.constants[f"{out}_{end}"] = np.array(real, np.float32).reshape(())
        self._add(kind, inputs, f"{out}_unlimited", options)
        self._add("Clip", [f"{out}_unlimited", f"{out}_low", f"{out}_high"], out, {})

    def _real(self, name: str, scale: str, zero: str, *, axis: int) -> str:
        """The name of a tensor's real values. Only a constant of integers is not real already."""
        values = self.constants.get(name)
        if values is None or values.dtype.kind == "f":
            return name

        def along_axis(setting: str, default: float) -> np.ndarray:
            found = np.array(self.constants[setting] if setting else default, np.float32)
            if found.size == 1:
                return found.reshape(())
            return np.moveaxis(found.reshape(-1, *[1] * (values.ndim - 1)), 0, axis)

        real = (values.astype(np.float32) - along_axis(zero, 0)) * along_axis(scale, 1)
        self.constants[f"{name}_real"] = np.asarray(real)
        return f"{name}_real"

    def _layer(self, inputs: list[str], bias: str, *, axis: int) -> list[str]:
        """The input, the weight and any bias, whose scale is the product of theirs."""
        operands = [inputs[0], self._real(*inputs[3:6], axis=axis)]
        if bias:
            self.constants[f"{bias}_scale"] = self.constants[inputs[1]] * self.constants[inputs[4]]
            operands.append(self._real(bias, f"{bias}_scale", "", axis=0))
        return operands
