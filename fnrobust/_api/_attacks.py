"""From names, factories and the user's objects to a threat model and a suite."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import attacks, evaluation
from .._factories import call_factory, is_factory, pin
from .._support.errors import InputError, choose
from ..attacks import ThreatModel
from ..config._load import as_written
from ..runs._trust import authorise
from ._subject import Saved

Norm = str | ThreatModel | Callable[[Any], ThreatModel]
Radius = str | float | Tensor
Suite = str | evaluation.Stage | Callable[..., Any] | Sequence[Any]


class Threat(NamedTuple):
    """A threat model, with what reports and journals say of it.

    Attributes:
        eps: The radius as the user wrote it.
        factory: The name of the user's factory, if one made it.
        code: What tells the user's factory from an earlier version of it.
    """

    model: ThreatModel
    eps: str
    factory: str | None = None
    code: tuple[str, ...] = ()


def threat_of(
    norm: Norm | None, eps: Radius | None, saved: Saved | None, trust_code: bool
) -> Threat | str:
    """The threat model that was asked for, or else the run's. With no radius, only its name."""
    if isinstance(norm, ThreatModel):
        if eps is not None:
            raise InputError("This threat model has a radius already. Leave out eps.")
        return Threat(norm, _written(norm.eps))
    recorded = saved.recorded("threat") if saved else {}
    own = str(recorded.get("norm", "linf"))
    if norm is None:
        norm = own
        if saved and (origin := saved.checkpoint.location):
            authorise(own, recorded.get("options"), origin, trust_code=trust_code)
    code: tuple[str, ...] = ()
    if isinstance(norm, str):
        norm, *digests = pin(norm) if is_factory(norm) else (norm.lower(),)
        code = tuple(digests)
    options = recorded.get("options") if norm == own else None
    eps = recorded.get("eps") if eps is None and norm == own else eps
    if isinstance(norm, str) and not is_factory(norm):
        kind = choose("norm", norm, attacks.THREAT_MODELS)
        if eps is None:
            return norm
        model = kind.build(eps) if _varies(eps) else attacks.threat_model(norm, _scalar(eps))
        return Threat(model, _written(eps))
    if eps is None:
        raise InputError("A threat model of your own has no usual radius. Give one with --eps.")
    radius: Any = eps if _varies(eps) else attacks.parse_number(_scalar(eps))
    built = call_factory(norm, radius, options=options) if isinstance(norm, str) else norm(radius)
    if not isinstance(built, ThreatModel):
        raise InputError(f"{norm} must return a ThreatModel, but gave {type(built).__name__}.")
    factory = norm if isinstance(norm, str) else None
    return Threat(built, _written(eps), factory, (*code, *[json.dumps(options)] * bool(options)))


def usual_threat(norm: str, channels: int, size: Sequence[int]) -> Threat:
    radius = attacks.THREAT_MODELS[norm].usual_radius(channels, size)
    return Threat(attacks.threat_model(norm, radius), _written(radius))


def _varies(eps: object) -> bool:
    return isinstance(eps, Tensor) and eps.numel() > 1


def _scalar(eps: Any) -> str | float:
    return eps if isinstance(eps, str) else float(eps)


def _written(eps: Any) -> str:
    if _varies(eps):
        return f"from {float(eps.min()):.6g} to {float(eps.max()):.6g}"
    return eps if isinstance(eps, str) else str(as_written(float(eps)))


def radii_of(radii: str | Sequence[str | float] | None) -> list[float]:
    texts = radii.split(",") if isinstance(radii, str) else () if radii is None else radii
    return [attacks.parse_number(_scalar(text)) for text in texts if text != ""]


def is_clean(suite: Suite) -> bool:
    entries = suite.split(",") if isinstance(suite, str) else suite
    names = entries if isinstance(entries, Sequence) else [entries]
    return {n.strip().lower() if isinstance(n, str) else None for n in names} - {""} == {"clean"}


def refuse_idle(suite: Suite, **given: bool) -> None:
    """Refuse, under the clean suite, the options that only an attack reads."""
    if is_clean(suite) and (idle := [name for name in given if given[name]]):
        raise InputError(f"--{idle[0]} would have no effect, as the clean suite makes no attack.")
