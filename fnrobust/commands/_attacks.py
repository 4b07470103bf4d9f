"""From names, factories and the user's objects to a threat model and a suite."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import attacks, evaluation
from ..attacks import ThreatModel
from ..attacks.union import split_threats
from ..config.loading.files import as_written
from ..errors import InputError, choose
from ..plugins import call_factory, is_factory, pin
from ..runs.trust import authorise
from ._subject import Location, Saved, Subject

Norm = str | ThreatModel | Callable[[Any], ThreatModel]
Radius = str | float | Tensor
Suite = str | evaluation.Stage | Callable[..., Any] | Sequence[Any]

_RIVALS = {
    "threats": ("norm", "eps", "radii", "minimum"),
    "transfer-from": ("minimum", "budget", "precision"),
}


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

    @property
    def name(self) -> str:
        return f"{self.model.norm} {self.eps}"


class Tests(NamedTuple):
    """What a model is to be tested against, as `tests_of` checked it. A run fills in any None."""

    suite: Suite
    norm: Norm | None
    eps: Radius | None
    threats: list[Any] | None
    radii: list[float]
    minimum: bool
    budget: float
    transfer_from: Subject | None
    corruptions: Location | None

    @property
    def attacked(self) -> bool:
        return self.minimum or not is_clean(self.suite)


def tests_of(keywords: Mapping[str, Any], **others: bool) -> Tests:
    """The tests that the keywords of a call ask for. Those that cannot act are refused.

    Args:
        others: Whether each of the other options that only an attack reads was given.
    """
    tests = Tests(*(keywords[name] for name in Tests._fields))
    threats = None if tests.threats is None else split_threats(tests.threats)
    tests = tests._replace(threats=threats, radii=radii_of(keywords["radii"]))
    given = {name: getattr(tests, name) is not None for name in ("norm", "eps", "threats")}
    given |= {"radii": bool(tests.radii), "minimum": tests.minimum, "budget": tests.budget != 1}
    given |= {"transfer-from": tests.transfer_from is not None, **others}
    if not tests.attacked and (idle := [name for name in given if given[name]]):
        raise InputError(f"--{idle[0]} would have no effect, as the clean suite makes no attack.")
    for one, rivals in _RIVALS.items():
        if given[one] and (clash := [name for name in rivals if given.get(name)]):
            raise InputError(f"--{one} cannot be combined with --{clash[0]}.")
    has_radius = tests.eps is not None or isinstance(tests.norm, ThreatModel) or tests.radii
    if tests.minimum and tests.suite == "standard" and not has_radius:
        return tests._replace(suite="clean")
    return tests


def threats_of(tests: Tests, saved: Saved | None, trust_code: bool) -> list[Threat] | str:
    """The threat models that were asked for, or else the run's. With no radius, only a name."""
    if tests.threats is not None:
        found = [_member(entry, saved, trust_code) for entry in tests.threats]
    elif isinstance(first := threat_of(tests.norm, tests.eps, saved, trust_code), str):
        return first
    else:
        own = tests.norm is None and tests.eps is None and not (tests.radii or tests.minimum)
        others = saved.recorded("threat").get("others") if saved and own else None
        pairs = split_threats(str(others)) if others else []
        found = [first, *(Threat(attacks.threat_model(norm, eps), eps) for norm, eps in pairs)]
    names = [threat.name for threat in found]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The threat model {twice[0]} is given twice.")
    return found


def _member(entry: Any, saved: Saved | None, trust_code: bool) -> Threat:
    if isinstance(entry, Threat):
        return entry
    norm, eps = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, None)
    if eps is None and not isinstance(norm, ThreatModel):
        raise InputError(
            f'Each of threats must be a ThreatModel, or text such as "l2:0.5", not {entry!r}.'
        )
    threat = threat_of(norm, eps, saved, trust_code)
    assert isinstance(threat, Threat)
    return threat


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
        model = (
            kind.build(torch.as_tensor(eps))
            if _varies(eps)
            else attacks.threat_model(norm, _scalar(eps))
        )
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
    return eps if isinstance(eps, str) else str(as_written(float(eps))).removesuffix(".0")


def radii_of(radii: str | Sequence[str | float] | None) -> list[float]:
    texts = radii.split(",") if isinstance(radii, str) else () if radii is None else radii
    return [attacks.parse_number(_scalar(text)) for text in texts if text != ""]


def is_clean(suite: Suite) -> bool:
    entries = suite.split(",") if isinstance(suite, str) else suite
    names = entries if isinstance(entries, Sequence) else [entries]
    return {n.strip().lower() if isinstance(n, str) else None for n in names} - {""} == {"clean"}
