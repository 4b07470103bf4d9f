"""A file that holds a whole model, with its weights."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from ...errors import InputError
from ...plugins import authorise_file
from ...speed.check import error_summary
from ..shipped import Loaded, load_exported, load_onnx, load_torchscript
from ..spec import ModelSpec
from ..weights.programs import EXPORTED, ONNX, TORCHSCRIPT, Program
from ._base import Origin

LOADERS = {ONNX: load_onnx, EXPORTED: load_exported, TORCHSCRIPT: load_torchscript}


@dataclass(frozen=True)
class Shipped(Origin):
    """It is never built from a spec, so no stored file can have it loaded by naming it."""

    path: Path
    program: Program

    is_users_own = True

    @cached_property
    def sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def build(self, spec: ModelSpec, *, pretrained: bool) -> nn.Module:
        raise self.refusal()

    def refusal(self) -> InputError:
        """For whatever needs the model's layers."""
        return InputError(
            f"{self.name} is {self.program.name}, which can only be evaluated as it is. For this, "
            "give the run or the weights that it was made from."
        )

    def load(self, image_shape: tuple[int, ...], *, trust_code: bool) -> Loaded:
        """The program, for images of this C×H×W unless it declares its own."""
        if self.program != ONNX:
            authorise_file(
                f"{self.name} is {self.program.name}", self.sha256, trust_code=trust_code
            )
        try:
            return LOADERS[self.program](self.path, image_shape)
        except InputError:
            raise
        except Exception as error:  # Each runtime has exceptions of its own.
            raise InputError(
                f"{self.name} is {self.program.name} that cannot be loaded: it is damaged, or "
                f"needs what this runtime lacks. {error_summary(error)}"
            ) from error
