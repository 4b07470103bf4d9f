"""From the keywords of `certify`, and from what a run recorded, to a measurement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ...errors import InputError, choose
from ...evaluation import Proof, ProofBySmoothing
from ...evaluation.measurements.proof_by_smoothing import SIGMA
from ...models.origins import Shipped
from ...models.weights.programs import ONNX
from ...opening import ModelSource
from ._threats import Threat
from .choices import MeasurementChoice, ProofChoice

_FLAGS = {
    "auto": ("timeout", "suite", "adversarial"),
    "ibp": (),
    "crown": ("timeout",),
    "smoothing": ("timeout", "sigma", "votes"),
}
"""The methods, with the flags that only some of them read."""


def settled(
    wanted: MeasurementChoice, source: ModelSource, *, adversarial: bool
) -> MeasurementChoice:
    """The choice with its method, and with the defaults of smoothing. Idle flags are refused.

    Args:
        adversarial: Whether a file of adversarial images is asked for.
    """
    proof = wanted.proof
    assert proof is not None
    trained_sigma = source.recorded("objective").get("sigma")
    method = proof.method
    if method is None:
        method = "auto" if proof.sigma is None and trained_sigma is None else "smoothing"
    flags = choose("method", method, _FLAGS)
    method = method.lower()
    for flag in [*proof.flags, *(["adversarial"] if adversarial else [])]:
        if flag not in flags:
            readers = "|".join(name for name in _FLAGS if flag in _FLAGS[name])
            raise InputError(f"--{flag} acts only with --method {readers}, and not with {method}.")
    if not wanted.attacks:
        raise InputError("--method auto needs an attack. For a bound alone, use --method crown.")
    if method != "smoothing":
        _check_has_layers(source)
        return replace(wanted, proof=replace(proof, method=method))

    sigma = next(each for each in (proof.sigma, trained_sigma, SIGMA) if each is not None)
    wanted = replace(wanted, proof=replace(proof, method=method, sigma=sigma))
    if wanted.norm is None:
        has_radius = wanted.eps is not None or source.recorded("threat").get("norm") == "l2"
        return replace(wanted, norm="l2", eps=wanted.eps if has_radius else sigma)
    return wanted


def _check_has_layers(source: ModelSource) -> None:
    model, origin = source.python_model, source.origin
    is_function = model is not None and not isinstance(model, nn.Module)
    if is_function or (isinstance(origin, Shipped) and origin.program == ONNX):
        kind = "a plain function" if is_function else "an ONNX file"
        raise InputError(
            f"Bounds need a module's layers, which {kind} does not show. Give the module, its run "
            "or its weights, or use --method smoothing, which works on any model."
        )


def proof_measurement(proof: ProofChoice, threats: Sequence[Threat]) -> Proof | ProofBySmoothing:
    """The measurement of a choice that is `settled`."""
    if len(threats) > 1:
        raise InputError(
            f"A proof has one threat model, but the run has {', '.join(t.name for t in threats)}. "
            "Choose one with --norm and --eps."
        )
    assert proof.method is not None
    options: dict[str, Any] = {flag: getattr(proof, flag) for flag in proof.flags}
    if proof.method == "smoothing":
        return ProofBySmoothing(threats[0].model, **options)
    return Proof(threats[0].model, proof.method, **options)
