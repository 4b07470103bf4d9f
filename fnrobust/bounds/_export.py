"""Exporting a model with torch.export, which runs it on tensors that hold no values.

So it fails where Python reads a value, as torchvision's `Normalize` does to check its constants.
Here a real pass notes what is read, and the export is given the same answers. The tensors that
were read become outputs, so that one can tell whether they depend on the image.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..speed.check import error_summary
from ..speed.memory import is_out_of_memory
from ..torch_internals.intercept import Intercept
from ..tree.types import Weights

USE_SMOOTHING = "Randomised smoothing works with any model: use --method smoothing."

_READERS = (Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.item, Tensor.tolist)
_DATA: Any = Tensor.data

# Otherwise a constant that takes the type of the image would seem to depend on it.
_DECOMPOSITIONS = {torch.ops.aten.type_as.default: lambda x, like: x.to(like.device, like.dtype)}

Function = Callable[[Weights, Tensor], Tensor]


class Reading(NamedTuple):
    """A method by which Python read a tensor's value, and its answer."""

    method: Callable[[Tensor], Any]
    answer: Any


class Exported(NamedTuple):
    """A program with no operation in place.

    Its inputs are the weights and the images. Its outputs are the logits, and a tensor for each
    of `readings`.
    """

    program: torch.export.ExportedProgram
    readings: list[Reading]


def export(function: Function, weights: Weights, x: Tensor) -> Exported:
    readings: list[Reading] = []

    def note(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func in _READERS:
            readings.append(Reading(func, result))
        return result

    with Intercept(note):
        function(weights, x)
    try:
        # When it fails, torch.export prints the part that it has traced.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program = torch.export.export(_Answered(function, readings), (weights, x), strict=False)
            return Exported(program.run_decompositions(_DECOMPOSITIONS), readings)
    except Exception as error:  # The model is anyone's code.
        if is_out_of_memory(error):
            raise
        raise InputError(
            "Bounds need the model's graph, and torch.export cannot trace it "
            f"({error_summary(error).rstrip('.')}). {USE_SMOOTHING}"
        ) from error


class _Answered(nn.Module):
    def __init__(self, function: Function, readings: list[Reading]) -> None:
        super().__init__()
        self.function, self.readings = function, readings

    def forward(self, weights: Weights, x: Tensor) -> list[Tensor]:
        read: list[Tensor] = []

        def answer(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            if func in _READERS:
                read.append(args[0].clone())
                return self.readings[len(read) - 1].answer
            # A trace does not see what is done through `data`.
            if func == _DATA.__get__:
                return args[0].detach()
            if func == _DATA.__set__:
                raise TypeError("it assigns to a tensor's data")
            return func(*args, **kwargs)

        with Intercept(answer):
            logits = self.function(weights, x)
        return [logits, *read]
