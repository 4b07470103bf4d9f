"""Running a model from the file that is shipped: ONNX, a torch.export program or TorchScript."""

from ._onnx import load_onnx, onnx_bytes
from ._signature import Loaded, Signature, Signed
from ._torch import load_exported, load_torchscript

__all__ = [
    "Loaded",
    "Signature",
    "Signed",
    "load_exported",
    "load_onnx",
    "load_torchscript",
    "onnx_bytes",
]
