"""Models that need no library of architectures: the default one, and the user's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...errors import InputError
from ...plugins import call_factory, pin
from ..spec import ModelSpec
from ..surgery import copy_module
from ..zoo.small_cnn import SmallCNN
from ._base import Origin


class SmallCnn(Origin):
    """`small-cnn`. It is not registered with timm, so that the default run need not import that."""

    def build(self, spec: ModelSpec, *, pretrained: bool) -> nn.Module:
        self._refuse_pretrained(pretrained)
        return SmallCNN(spec.classes, spec.channels, spec.size, **spec.options)


class Factory(Origin):
    """FILE.py:FACTORY or package.module:FACTORY. Whoever builds it has settled that it may run."""

    is_users_own = True

    def build(self, spec: ModelSpec, *, pretrained: bool) -> nn.Module:
        self._refuse_pretrained(pretrained)
        _, sha256 = pin(self.name)
        if sha256 != spec.sha256:
            raise InputError(
                f"The file of {self.name} differs from the one that the model's spec records."
            )
        module = call_factory(self.name, options=spec.options, fresh=True)
        if not isinstance(module, nn.Module):
            kind = type(module).__name__
            raise InputError(f"{self.name} must return an nn.Module, but gave {kind}.")
        if any(nn.parameter.is_lazy(p) for p in module.parameters()):
            raise InputError(
                f"{self.name} has lazy layers. Call the model once before you return it."
            )
        return module


@dataclass(frozen=True)
class PythonModel(Origin):
    """A module or a function that the caller passed as an object."""

    model: Callable[..., Any]

    is_users_own = True

    @classmethod
    def of(cls, model: Callable[..., Any]) -> "PythonModel":
        kind = "module" if isinstance(model, nn.Module) else "function"
        return cls(f"the {kind} {getattr(model, '__name__', type(model).__name__)}", model)

    @property
    def short_name(self) -> str:
        return type(self.model).__name__

    def build(self, spec: ModelSpec, *, pretrained: bool) -> nn.Module:
        self._refuse_pretrained(pretrained)
        return self.copy()

    def copy(self) -> nn.Module:
        """A module that may be changed, which the caller's own may not."""
        if not isinstance(self.model, nn.Module):
            raise InputError("Weights cannot be loaded into a function. Give a module.")
        return copy_module(self.model)
