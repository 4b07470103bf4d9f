"""Robustness under several threat models, in which an example stands only if it does under all."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...errors import InputError
from ...goals import Reads
from ...report.caveats import Caveat
from ..engine.engine import Engine, Measurement
from ..engine.options import Options
from ..inputs.examples import Examples
from ..result import Audit, Result, StageResult
from .robustness import Robustness


@dataclass(frozen=True)
class Union(Measurement[Result]):
    """The worst case over several measurements of robustness, each under its name.

    The result has theirs as its `members`. The first of them to break an example gives its image.
    A union has no threat model of its own, so `threat` and the largest norm are the first member's.
    """

    members: Mapping[str, Robustness]

    @property
    def reads(self) -> Reads:
        return next((member.reads for member in self.members.values()), "classes")

    def check(self, examples: Examples, options: Options) -> None:
        goals = [member.goal for member in self.members.values()]
        if not goals or any(goal != goals[0] for goal in goals):
            raise InputError("A union needs at least one member, and all must have the same goal.")
        for member in self.members.values():
            member.check(examples, options)

    def run(self, engine: Engine) -> Result:
        results = {}
        for name, member in self.members.items():
            results[name] = engine.run(member, stage_prefix=f"{name}, ")
        return _worst_case(results)


def _worst_case(results: Mapping[str, Result]) -> Result:
    every = list(results.values())
    first = every[0]
    predictions, losses = first.clean_predictions, first.clean_losses
    broken_by = torch.full_like(first.broken_by, -1)
    stages: list[StageResult] = []
    for name, result in results.items():
        standing = first.attacked & (broken_by < 0)
        falls = standing & (result.broken_by >= 0)
        predictions = torch.where(falls, result.predictions, predictions)
        losses = torch.where(falls, result.losses, losses)
        broken_by = torch.where(falls, result.broken_by + len(stages), broken_by)
        for place, stage in enumerate(result.stages):
            fallen = falls & (result.broken_by <= place)
            robust = first.correct & standing & ~fallen
            count = stage.robust_correct if first.individual else int(robust.sum())
            stages.append(stage._replace(name=f"{name}: {stage.name}", robust_correct=count))
    images: Any = [result.adversarial for result in every]
    survivals: Any = [result.survives_rounding for result in every]
    return replace(
        first,
        title="; ".join(dict.fromkeys(result.title for result in every)),
        autoattack=all(result.autoattack for result in every),
        budget=next((result.budget for result in every if result.budget != 1), 1.0),
        predictions=predictions,
        losses=losses,
        broken_by=broken_by,
        stages=tuple(stages),
        adversarial=ChainMap(*images),
        survives_rounding=dict(ChainMap(*survivals)),
        warnings=_warnings(results),
        audit=Audit(
            largest_norm=first.audit.largest_norm,
            nan_count=int((predictions < 0).sum()),
            min_pixel=min(result.audit.min_pixel for result in every),
            max_pixel=max(result.audit.max_pixel for result in every),
        ),
        members=dict(results),
    )


def _warnings(results: Mapping[str, Result]) -> tuple[Caveat, ...]:
    """Each warning once. One that not all members have says whose it is."""
    warnings = []
    for name, result in results.items():
        for text in result.warnings:
            is_shared = all(text in other.warnings for other in results.values())
            warnings.append(text if is_shared else text.prefixed(f"Under {name}: "))
    return tuple(dict.fromkeys(warnings))
