"""What all proofs share: their refusals, and putting their findings into one `Result`."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, RunError
from ...report.caveats import Caveat
from ...report.proofs import PROVERS, ProofMethod
from ...threats import L2, Linf, ThreatModel
from ...words import counted
from ..inputs.model import InspectedModel
from ..result import Audit, Proofs, Result, StageResult
from ..search.finds import Find

_NOTHING_PROVED = Caveat(
    "nothing_proved",
    "Bounds seldom prove much of a network that was not trained for them. Train it with the "
    "objective ibp, or try a smaller radius, --method auto with a longer --timeout, or --method "
    "smoothing.",
)


def check_provable(threat: ThreatModel) -> None:
    if type(threat) not in (Linf, L2):
        name = getattr(threat, "norm", threat)
        raise InputError(
            f"Proofs cover only the library's linf and l2, and not the threat model {name}. Choose "
            "one with --norm."
        )
    if any(torch.as_tensor(each).numel() > 1 for each in (threat.eps, *threat.box)):
        raise InputError("A proof needs one radius and one range of values for all the pixels.")


def refuse_randomised(model: InspectedModel) -> None:
    if model.randomised:
        raise InputError(
            "The model is randomised: it gives different outputs for the same image, so nothing "
            "can be proved of it. If it adds Gaussian noise, leave that out, and use --method "
            "smoothing."
        )


def check_consistent(result: Result, proved_by: Mapping[int, str]) -> None:
    """Stop everything if an image is both proved and broken."""
    robust = result.robust.tolist()
    for row, prover in proved_by.items():
        if not robust[row]:
            raise RunError(
                f"Internal fault: image {row} was proved by {PROVERS[prover]}, but the model is "
                "wrong on it or on an allowed perturbation of it. No proof of this model can be "
                "trusted. Please report this as a fault of fnrobust."
            )


def with_proofs(result: Result, method: ProofMethod, proved_by: Mapping[int, str]) -> Result:
    check_consistent(result, proved_by)
    warnings = result.warnings
    if result.robust_correct and not proved_by and not method.is_smoothing:
        warnings = (*warnings, _NOTHING_PROVED)
    return replace(result, proofs=Proofs(method, dict(proved_by)), warnings=warnings)


def with_attack(clean: Result, rows: Tensor, part: Result) -> Result:
    """A result without attacks, with those of `part`, which attacked only these rows."""
    numbers = rows.tolist()
    spared = clean.clean_correct - len(numbers)
    stages = [stage._replace(robust_correct=stage.robust_correct + spared) for stage in part.stages]
    where = f"On the {counted(len(numbers), 'image')} that intervals left: "
    return replace(
        clean,
        title=part.title,
        predictions=clean.predictions.index_copy(0, rows, part.predictions),
        losses=clean.losses.index_copy(0, rows, part.losses),
        broken_by=clean.broken_by.index_copy(0, rows, part.broken_by),
        stages=tuple(stages),
        adversarial=_Renumbered(part.adversarial, numbers),
        survives_rounding=dict(_Renumbered(part.survives_rounding, numbers)),
        warnings=(*clean.warnings, *(warning.prefixed(where) for warning in part.warnings)),
        audit=_extremes([clean.audit, part.audit]),
    )


def with_finds(result: Result, stage: StageResult, finds: Sequence[Find]) -> Result:
    """The result after one more stage, which found these adversarial images."""
    rows = [find.example for find in finds]
    predictions, losses = result.predictions.clone(), result.losses.clone()
    broken_by = result.broken_by.clone()
    predictions[rows] = predictions.new_tensor([find.prediction for find in finds])
    losses[rows] = losses.new_tensor([find.loss for find in finds])
    broken_by[rows] = len(result.stages)
    images: Any = [{find.example: find.image for find in finds}, result.adversarial]
    survivals = {find.example: find.survives for find in finds}
    audits = [Audit(find.norm, int(find.prediction < 0), find.low, find.high) for find in finds]
    return replace(
        result,
        suite="proof",
        title=f"{result.title}, and {stage.name}" if result.stages else stage.name.capitalize(),
        predictions=predictions,
        losses=losses,
        broken_by=broken_by,
        stages=(*result.stages, stage),
        adversarial=ChainMap(*images),
        survives_rounding={**result.survives_rounding, **survivals},
        audit=_extremes([result.audit, *audits]),
    )


def _extremes(audits: Sequence[Audit]) -> Audit:
    norms, nan_counts, lows, highs = zip(*audits, strict=True)
    return Audit(max(norms), sum(nan_counts), min(lows), max(highs))


class _Renumbered(Mapping[int, Any]):
    """Values by their example's number among all, from those by its place among some rows."""

    def __init__(self, values: Mapping[int, Any], rows: Sequence[int]) -> None:
        self._values = values
        self._places = {rows[place]: place for place in values}

    def __getitem__(self, row: int) -> Any:
        return self._values[self._places[row]]

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
