"""From the attacks at one radius to their `Result`."""

from collections.abc import Mapping
from dataclasses import replace

from ...attacks.table import attack_title
from ...report.caveats import Caveat
from ...report.results import ADDED, THEN
from ...words import in_words
from ..engine.engine import Engine
from ..result import Audit, Result
from ..search.finds import Find
from ..suites import checks
from ..suites.cascade import Cascade
from ..suites.suite import Suite
from ._clean import CleanPass


def result_of(
    cascade: Cascade, engine: Engine, suite: Suite, clean: CleanPass, warnings: list[Caveat]
) -> Result:
    """The result, with `warnings` and those that its own counts give."""
    context, finds = cascade.context, cascade.finds.values()
    examples = context.examples
    predictions, losses = clean.classes[:, 0].clone(), clean.losses.clone()
    predictions[list(cascade.finds)] = predictions.new_tensor([find.prediction for find in finds])
    losses[list(cascade.finds)] = losses.new_tensor([find.loss for find in finds])
    added = [attack_title(stage.name) for stage in cascade.stages if ADDED in stage.budget]
    labels = context.goal.true_labels(examples.y)
    result = Result(
        suite=suite.name,
        title=f"{suite.title}{THEN}{in_words(added)}" if added else suite.title,
        autoattack=suite.autoattack and not added,
        threat=cascade.threat,
        goal=context.goal,
        classes=engine.model.classes,
        labels=labels,
        clean_top5=clean.classes[:, :5],
        correct=clean.margins.correct,
        attacked=clean.margins.unbroken,
        clean_losses=clean.losses,
        losses=losses,
        predictions=predictions,
        broken_by=cascade.broken_by,
        stages=tuple(cascade.stages),
        adversarial=context.store.images(cascade.finds),
        warnings=(),
        audit=Audit(
            largest_norm=max((find.norm for find in finds), default=0.0),
            nan_count=sum(find.prediction < 0 for find in finds),
            min_pixel=min([examples.low, *(find.low for find in finds)]),
            max_pixel=max([examples.high, *(find.high for find in finds)]),
        ),
        seed=engine.options.seed,
        precision=engine.options.precision,
        flip=engine.model.flip,
        individual=cascade.individual,
        weights_hash=engine.model.weights_hash,
        data_hash=examples.hash_with(labels),
        budget=float(context.budget),
        bits=8 if context.verdicts.eight_bit else None,
        survives_rounding=_survivals(cascade.nearest if suite.name == "minimum" else cascade.finds),
    )
    every = [*checks.of_accuracy(result), *warnings, *cascade.warnings]
    every += checks.of_logits(result.audit.nan_count)
    if not cascade.threat.chooses_positions:  # There random search leads even on ordinary models.
        every += checks.of_stages(cascade.stages, cascade.families, examples.n, cascade.individual)
    return replace(result, warnings=tuple(dict.fromkeys(every)))


def _survivals(finds: Mapping[int, Find]) -> dict[int, bool | None]:
    return {example: find.survives for example, find in finds.items()}
