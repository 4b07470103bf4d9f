"""From what the measurements found to the `Results` that a report holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from ...data.labels import numerals
from ...evaluation import Audit, Options, Result
from ...evaluation.inputs.examples import digest
from ...evaluation.inputs.model import weights_hash
from ...evaluation.measurements.corruptions import CorruptionsResult
from ...evaluation.result import in_top_k
from ...goals import MISCLASSIFICATION
from ...opening import OpenedModel
from ...report import results
from ...report.caveats import Caveat
from ...report.confusions import Confusion, confusions_of
from ...report.proofs import Verdict
from ...threats import linf
from ._threats import Threat
from .case import Case


def results_of(
    case: Case, result: Result, corrupted: CorruptionsResult | None, own: Sequence[Any]
) -> results.Results:
    """The results of a case, from those of its attack, its corruptions and its own measurements."""
    inputs, n, proofs = case.inputs, result.n, result.proofs
    threats = [_threat(threat) for threat in case.threats]
    warnings = _warnings(inputs.warnings, result)
    survivals, has_attacks = result.survives_rounding, result.suite != "clean"
    members = None
    if result.members:
        members = [
            results.UnionMember(
                **_attacked(member, threat), predictions=member.predictions.tolist()
            )
            for member, threat in zip(result.members.values(), threats, strict=True)
        ]
    figures = {**_attacked(result, _whole_threat(threats)), **_proved(result)}
    return results.Results(
        **figures,
        clean_correct=result.clean_correct,
        top5_accuracy=result.top_k_accuracy(5),
        clean_loss=result.clean_loss,
        adversarial_loss=None if result.suite == "clean" else result.adversarial_loss,
        goal=results.UNTARGETED if result.goal == MISCLASSIFICATION else result.goal.name,
        warnings=[str(warning) for warning in warnings],
        warning_codes=[warning.code for warning in warnings],
        bits=result.bits,
        target_reached=None if inputs.targets is None else int(result.broken.sum()),
        confusions=_confusions(case, result),
        adversarial_images=len(survivals) if has_attacks else None,
        survive_rounding=_survivors(survivals) if has_attacks else None,
        per_class=_per_class(result, class_names(case, result)),
        curve=[
            results.CurvePoint(eps=point.radius, n=n, robust_correct=point.robust_correct)
            for point in result.curve
        ],
        minimum_radii=None if result.minimum_radii is None else result.minimum_radii.tolist(),
        median_radius=result.median_radius,
        threats=members,
        corruptions=None if corrupted is None else corrupted.figures,
        checklist=list(result.checks) or None,
        measurements={
            measurement.name: _figures(found)
            for measurement, found in zip(case.own, own, strict=True)
        },
        model=_model(case.model),
        transfer_from=None if case.transfer_source is None else _model(case.transfer_source.opened),
        surrogate=None if case.surrogate is None else _model(case.surrogate.opened),
        queries=case.queries,
        data=inputs.data,
        preprocessing=inputs.preprocessing,
        budget=result.budget,
        seed=result.seed,
        precision=result.precision,
        flip=result.flip,
        individual=result.individual,
        seconds=result.seconds,
        hashes=results.Hashes(weights=result.weights_hash, data=result.data_hash),
        examples=results.Examples(
            labels=result.labels.tolist(),
            clean_predictions=result.clean_predictions.tolist(),
            predictions=result.predictions.tolist(),
            correct=result.correct.tolist(),
            robust=result.robust.tolist() if _has_robust_count(result) else None,
            images=inputs.identities,
            adversarial=[row in survivals for row in range(n)] if has_attacks else None,
            targets=inputs.targets,
            rows=inputs.rows,
            verdicts=_verdicts(result),
            proved_by=None if proofs is None else [proofs.proved_by.get(row) for row in range(n)],
        ),
    )


def class_names(case: Case, result: Result) -> Sequence[str]:
    return case.inputs.classes or numerals(result.classes)


def pooled_result(case: Case, corrupted: CorruptionsResult | None, options: Options) -> Result:
    """Where there are no clean images: a result over all the corrupted sets of the mean."""
    assert case.corruptions and corrupted and case.inputs.classes
    sets = case.corruptions.sets
    in_mean = [place for place, each in enumerate(sets) if not each.extra]
    labels = torch.cat([sets[place].examples.y for place in in_mean])
    top5 = torch.cat([corrupted.top5[place] for place in in_mean])
    unknown_losses = torch.full(labels.shape, math.nan)
    return Result(
        suite="clean",
        title="No attack",
        autoattack=False,
        threat=linf(0.0),
        goal=MISCLASSIFICATION,
        classes=len(case.inputs.classes),
        labels=labels,
        clean_top5=top5,
        correct=in_top_k(top5, labels, 1),
        attacked=in_top_k(top5, labels, 1),
        clean_losses=unknown_losses,
        losses=unknown_losses,
        predictions=top5[:, 0],
        broken_by=torch.full_like(labels, -1),
        stages=(),
        adversarial={},
        warnings=(),
        audit=Audit(0.0, int((top5[:, 0] < 0).sum()), 0.0, 1.0),
        seed=options.seed,
        precision="float32",
        flip=options.flip,
        individual=False,
        weights_hash=weights_hash(case.model.module),
        data_hash=digest("".join(sets[place].fingerprint for place in in_mean), []),
    )


def _attacked(result: Result, threat: results.Threat) -> results.Attacked:
    """The figures that a union has for each of its members too."""
    audit = result.audit._asdict()
    if result.members:
        audit["largest_norm"] = None
    return results.Attacked(
        n=result.n,
        robust_correct=result.robust_correct,
        suite=result.suite,
        title=result.title,
        autoattack=result.autoattack,
        threat=threat,
        stages=[results.Stage(n=result.n, **stage._asdict()) for stage in result.stages],
        spending=[
            results.Spending(passes=passes, robust_correct=count)
            for passes, count in result.spending
        ],
        audit=results.Audit(**audit),
    )


def _has_robust_count(result: Result) -> bool:
    """Beside proofs, the images that no attack tried would pass for an upper bound."""
    return result.proofs is None or result.suite != "clean"


def _proved(result: Result) -> dict[str, Any]:
    """The figures of any proofs."""
    if result.proofs is None:
        return {}
    figures: dict[str, Any] = {"proof": result.proofs.method, **_verdict_counts(result)}
    if not _has_robust_count(result):
        figures |= {"robust_correct": None, "spending": []}
    return figures


def _verdict_counts(result: Result) -> dict[str, int]:
    verdicts = _verdicts(result) or []
    return {verdict: verdicts.count(verdict) for verdict in ("proved", "broken", "undecided")}


def _verdicts(result: Result) -> list[Verdict] | None:
    if result.proofs is None:
        return None
    verdicts: list[Verdict] = ["undecided"] * result.n
    for row, is_correct in enumerate(result.correct.tolist()):
        if not is_correct:
            verdicts[row] = "misclassified"
        elif row in result.proofs.proved_by:
            verdicts[row] = "proved"
        elif result.broken_by[row] >= 0:
            verdicts[row] = "broken"
    return verdicts


def _threat(threat: Threat) -> results.Threat:
    eps = torch.as_tensor(threat.model.eps, dtype=torch.float64)
    return results.Threat(
        norm=threat.model.norm,
        eps=float(eps) if eps.numel() == 1 else None,
        eps_as_given=threat.eps_as_given,
        factory=threat.factory,
    )


def _whole_threat(threats: Sequence[results.Threat]) -> results.Threat:
    """The one threat model, or the union of several, or one of radius 0 if there is none."""
    if not threats:
        return results.Threat(norm="linf", eps=0.0, eps_as_given="0")
    if len(threats) == 1:
        return threats[0]
    given = ",".join(f"{threat.norm}:{threat.eps_as_given}" for threat in threats)
    return results.Threat(norm="union", eps=None, eps_as_given=given)


def _model(model: OpenedModel) -> results.Model:
    return results.Model(name=model.name, weights=model.weights, normalization=model.normalization)


def _warnings(of_inputs: Sequence[Caveat], result: Result) -> list[Caveat]:
    """Each warning once, and then those that hold only at another radius of a curve."""
    warnings = list(dict.fromkeys([*of_inputs, *result.warnings]))
    for point in result.curve:
        for text in point.warnings:
            if text not in result.warnings:
                warnings.append(text.prefixed(f"At radius {point.radius:.6g}: "))
    return warnings


def _per_class(result: Result, names: Sequence[str]) -> list[results.ClassCounts]:
    if not result.has_class_labels:
        return []

    def counts(labels: torch.Tensor) -> list[int]:
        return torch.bincount(labels.long(), minlength=result.classes).tolist()

    totals = counts(result.labels)
    correct = counts(result.labels[result.correct])
    robust = counts(result.labels[result.robust])
    proved = None if result.proofs is None else counts(result.labels[list(result.proofs.proved_by)])
    return [
        results.ClassCounts(
            name=name,
            n=totals[i],
            clean_correct=correct[i],
            robust_correct=robust[i] if _has_robust_count(result) else None,
            proved=None if proved is None else proved[i],
        )
        for i, name in enumerate(names)
        if totals[i]
    ]


def _confusions(case: Case, result: Result) -> list[Confusion] | None:
    if result.suite == "clean" or not result.has_class_labels:
        return None
    return confusions_of(
        class_names(case, result),
        result.labels.tolist(),
        before=result.clean_predictions.tolist(),
        after=result.predictions.tolist(),
        targets=case.inputs.targets,
    )


def _survivors(survivals: Mapping[int, bool | None]) -> int | None:
    """How many adversarial images survive rounding, if that is known of all."""
    if not survivals or None in survivals.values():
        return None
    return sum(map(bool, survivals.values()))


def _figures(found: Any) -> dict[str, Any]:
    """What a measurement of the user's own returned, as plain values by name.

    The work is done by now, so what JSON cannot hold becomes text, and is no error.
    """
    if isinstance(found, Result) and found.proofs is not None:
        found = {"n": found.n, "clean_correct": found.clean_correct, **_verdict_counts(found)}
    elif isinstance(found, Result):
        found = {name: getattr(found, name) for name in ("clean_correct", "robust_correct", "n")}
    elif hasattr(found, "_asdict"):
        found = found._asdict()
    plain = to_jsonable_python(
        found, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
    )
    return plain if isinstance(plain, dict) else {"value": plain}
