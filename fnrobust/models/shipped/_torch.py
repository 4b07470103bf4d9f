"""torch's own programs. Loading either kind can run code, so the caller has settled that it may."""

import warnings
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from ...errors import InputError
from ._signature import Loaded, Signature, Signed


def load_exported(path: Path, image_shape: tuple[int, ...]) -> Loaded:
    """A torch.export program, which declares its input."""
    with path.open("rb") as file:  # Given a name, torch minds how it ends.
        program = torch.export.load(file)
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    if len(names) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].ndim < 2:
        raise InputError(f"{path} must take one input, a batch of images, but takes {names}.")
    signature = Signature.of(inputs[0].shape, inputs[0].dtype)
    return Loaded(Signed(_Cast(program.module(), signature), signature), signature, "run by torch")


def load_torchscript(path: Path, image_shape: tuple[int, ...]) -> Loaded:
    """TorchScript declares nothing, so it gets the first of four signatures with which it runs."""
    with warnings.catch_warnings(action="ignore"):  # The format is deprecated.
        program = torch.jit.load(path, map_location="cpu").eval()
    free, channels_last = (None, None, None), (None, None, image_shape[0])
    signatures = [Signature(batch, shape) for shape in (free, channels_last) for batch in (None, 1)]
    for signature in signatures:
        with suppress(RuntimeError, InputError, torch.jit.Error), torch.no_grad():
            Signed(program, signature)(torch.zeros(3, *image_shape))
            break
    else:
        signature = signatures[0]  # Whoever gives it the images reports its failure.
    return Loaded(Signed(program, signature), signature, "run by torch")


class _Cast(nn.Module):
    """Gives a program the type that it was exported with."""

    def __init__(self, program: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.program = program
        self.dtype = signature.dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.program(x.to(self.dtype))
