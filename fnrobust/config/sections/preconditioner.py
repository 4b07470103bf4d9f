"""The section [preconditioner]."""

from dataclasses import asdict
from typing import Any

from torch import nn

from ... import optim
from ...parallel import World
from .base import Part, section


@section
class Preconditioner(Part):
    """Second-order preconditioning of linear and convolution layers."""

    name: str
    """Which preconditioner."""

    def build(self, module: nn.Module, world: World) -> optim.Preconditioner | None:
        raise NotImplementedError


@section
class NoPreconditioner(Preconditioner):
    """The optimiser gets the gradient as it is."""

    name: str = "none"

    def build(self, module: nn.Module, world: World) -> None:
        return None


@section
class _Factored(Preconditioner):
    damping: float = 0.1
    """Added to the curvature."""
    period: int = 1
    """Steps between refreshes of the factors."""
    alpha: float = 1.0
    """The weight of the new factors in K-FAC, and of the past in EKFAC."""
    sua: bool = False
    """Take a convolution's input factor over its channels only."""
    constrain_norm: bool = False
    """Scale the preconditioned gradient to unit Fisher norm."""

    def keywords(self) -> dict[str, Any]:
        """The options, which the function in `optim` takes under the same names."""
        return {name: value for name, value in asdict(self).items() if name != "name"}


@section
class Kfac(_Factored):
    """Kronecker-factored approximate curvature (Martens and Grosse 2015)."""

    name: str = "kfac"
    pi: bool = False
    """Balance the damping between the two factors."""

    def build(self, module: nn.Module, world: World) -> optim.Preconditioner:
        return optim.kfac(module, world=world, **self.keywords())


@section
class Ekfac(_Factored):
    """K-FAC with corrected eigenvalues (George et al. 2018)."""

    name: str = "ekfac"
    running_average: bool = False
    """Average the scales over steps, and not within the batch."""

    def build(self, module: nn.Module, world: World) -> optim.Preconditioner:
        return optim.ekfac(module, world=world, **self.keywords())


PRECONDITIONERS = (NoPreconditioner, Kfac, Ekfac)
