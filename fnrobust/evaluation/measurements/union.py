"""Results under several threat models as one, in which an example stands only if it did in all."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..result import Audit, Result, StageResult


def union_of(results: Mapping[str, Result]) -> Result:
    """From results by the names of their threat models. The first to break an example counts.

    The union has no `threat` of its own, so that and the largest norm are the first result's.
    """
    first, every = next(iter(results.values())), results.values()
    predictions, broken_by = first.clean_predictions, torch.full_like(first.broken_by, -1)
    stages: list[StageResult] = []
    for name, result in results.items():
        standing = predictions == first.labels
        new = standing & (result.broken_by >= 0)
        predictions = torch.where(new, result.predictions, predictions)
        broken_by = torch.where(new, result.broken_by + len(stages), broken_by)
        for place, stage in enumerate(result.stages):
            left = int((standing & ~(new & (result.broken_by <= place))).sum())
            count = stage.robust_correct if first.individual else left
            stages.append(stage._replace(name=f"{name}: {stage.name}", robust_correct=count))
    warnings = [
        text if all(text in other.warnings for other in every) else f"Under {name}: {text}"
        for name, result in results.items()
        for text in result.warnings
    ]
    images: Any = [result.adversarial for result in every]
    return replace(
        first,
        title="; ".join(dict.fromkeys(result.title for result in every)),
        autoattack=all(result.autoattack for result in every),
        budget=next((result.budget for result in every if result.budget != 1), 1.0),
        predictions=predictions,
        broken_by=broken_by,
        stages=tuple(stages),
        adversarial=ChainMap(*images),
        warnings=tuple(dict.fromkeys(warnings)),
        audit=Audit(
            largest_norm=first.audit.largest_norm,
            nan_count=int((predictions < 0).sum()),
            min_pixel=min(result.audit.min_pixel for result in every),
            max_pixel=max(result.audit.max_pixel for result in every),
        ),
    )
