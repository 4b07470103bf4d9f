"""From `--norm`, `--eps` and `--threats`, or from what a run recorded, to threat models."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...config.loading.files import as_written
from ...errors import InputError, choose
from ...opening import ModelSource
from ...plugins import authorise, call_factory, is_factory, pin
from ...threats import THREAT_MODELS, ThreatModel, split_threats, threat_model
from .choices import MeasurementChoice, Norm, Radius, parse_radius


class Threat(NamedTuple):
    """A threat model, with what reports and journals say of it.

    Attributes:
        eps_as_given: The radius as the user wrote it.
        factory: The name of the user's factory, if one made it.
        code: What tells the user's factory from an earlier version of it.
    """

    model: ThreatModel
    eps_as_given: str
    factory: str | None = None
    code: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.model.norm} {self.eps_as_given}"


def threats_of(wanted: MeasurementChoice, source: ModelSource) -> list[Threat] | str:
    """The threat models that were asked for, or else those of the model's run.

    If no radius is known, this gives the norm's name, for `usual_threat` once the images are open.
    """
    # With no attack, a run's own threat model is not needed, so its code need not be trusted.
    recorded = source.recorded("threat") if wanted.attacks else {}
    if wanted.threats is not None:
        threats = [
            _union_member(entry, recorded, source) for entry in split_threats(wanted.threats)
        ]
    else:
        first = _threat_of(wanted.norm, wanted.eps, recorded, source)
        if isinstance(first, str):
            return first
        threats = [first]
        keeps_union = not {"norm", "eps", "radii", "minimum"} & set(wanted.attack_flags)
        if keeps_union and recorded.get("others"):
            for norm, eps in split_threats(str(recorded["others"])):
                threats.append(Threat(threat_model(norm, eps), eps))
    names = [threat.name for threat in threats]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"The threat model {name} is given twice.")
    return threats


def usual_threat(norm: str, shape: Sequence[int]) -> Threat:
    """The threat model of a norm, at the usual radius for inputs of this shape (N×C×H×W)."""
    radius = THREAT_MODELS[norm].usual_radius(shape[1], shape[2:] or (1,))
    return Threat(threat_model(norm, radius), _in_words(radius))


def _union_member(entry: Any, recorded: dict[str, Any], source: ModelSource) -> Threat:
    if isinstance(entry, Threat):
        return entry
    is_pair = isinstance(entry, tuple) and len(entry) == 2
    norm, eps = entry if is_pair else (entry, None)
    if eps is None and not isinstance(norm, ThreatModel):
        raise InputError(
            f'Each of threats must be a ThreatModel, or text such as "l2:0.5", not {entry!r}.'
        )
    threat = _threat_of(norm, eps, recorded, source)
    assert isinstance(threat, Threat)
    return threat


def _threat_of(
    norm: Norm | None, eps: Radius | None, recorded: dict[str, Any], source: ModelSource
) -> Threat | str:
    """One threat model. What the run `recorded` fills in a missing norm, and its radius."""
    if isinstance(norm, ThreatModel):
        if eps is not None:
            raise InputError("This threat model has a radius already. Leave out eps.")
        return Threat(norm, _in_words(norm.eps))
    recorded_norm = str(recorded.get("norm", "linf"))
    if norm is None:
        norm = recorded_norm
        location = source.checkpoint.location if source.checkpoint else None
        if location:
            authorise(norm, recorded.get("options"), location, trust_code=source.trust_code)
    if not isinstance(norm, str):
        return _own_threat(norm, eps, norm)
    norm, file_digest = pin(norm) if is_factory(norm) else (norm.lower(), None)
    options = None
    if norm == recorded_norm:
        options = recorded.get("options")
        eps = recorded.get("eps") if eps is None else eps
    if file_digest is None:
        return _named_threat(norm, eps)
    factory = norm
    threat = _own_threat(
        lambda radius: call_factory(factory, radius, options=options), eps, factory
    )
    code = (file_digest, json.dumps(options)) if options else (file_digest,)
    return threat._replace(factory=factory, code=code)


def _named_threat(norm: str, eps: Any) -> Threat | str:
    kind = choose("norm", norm, THREAT_MODELS)
    if eps is None:
        return norm
    if _varies(eps):
        return Threat(kind.build(torch.as_tensor(eps)), _in_words(eps))
    return Threat(threat_model(norm, eps if isinstance(eps, str) else float(eps)), _in_words(eps))


def _own_threat(build: Callable[[Any], Any], eps: Any, name: object) -> Threat:
    if eps is None:
        raise InputError("A threat model of your own has no usual radius. Give one with --eps.")
    built = build(eps if _varies(eps) else parse_radius(eps))
    if not isinstance(built, ThreatModel):
        raise InputError(f"{name} must return a ThreatModel, but gave {type(built).__name__}.")
    return Threat(built, _in_words(eps))


def _varies(eps: object) -> bool:
    """Whether examples or pixels have their own radii."""
    return isinstance(eps, Tensor) and eps.numel() > 1


def _in_words(eps: Any) -> str:
    if _varies(eps):
        return f"from {float(eps.min()):.6g} to {float(eps.max()):.6g}"
    return eps if isinstance(eps, str) else str(as_written(float(eps))).removesuffix(".0")
