"""The pass over the clean images, which decides what is attacked and at which targets."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import InputError
from ...goals import Goal
from ...migrate.evaluation import clean_margins
from ...probe import Probe
from ..engine.batching import concatenated, in_groups
from ..engine.engine import Engine
from ..engine.identity import LOGIT_TOLERANCE
from ..engine.journal import Journal, Record
from ..inputs.examples import Examples
from ..result import Progress
from ..search.context import Clean
from ..search.verdicts import Verdicts


@dataclass(frozen=True)
class CleanPass:
    """What the model says of each clean image.

    Attributes:
        logits: Its largest outputs, in falling order.
        classes: Their classes.
        losses: As in `Verdict`.
        margins: Which images are still unbroken, their margins, and the targets to aim at.
    """

    logits: Tensor
    classes: Tensor
    losses: Tensor
    margins: Clean


def clean_pass(
    engine: Engine, examples: Examples, goal: Goal, journal: Journal, probe: Probe, *, targets: int
) -> CleanPass:
    """Classify the clean images, and check by them and by `probe` that the model is the same.

    On resuming, the recorded values are used, since rounding must not change what is attacked.

    Args:
        targets: The most targets that any attack aims at.
    """
    world = engine.world
    with world.together():
        resuming = journal.first("clean") is not None
    columns = _classify(engine, examples, goal, targets, shown=not world.first(resuming))
    ranked = {name: columns[name] for name in ("logits", "classes")}
    for_attacks = {name: columns[name] for name in Clean._fields}
    if not engine.model.randomised:
        with world.together():
            _check_logits(journal, ranked["logits"])
    engine.check_model(probe)
    with world.together():
        _overwrite(for_attacks, _recorded_margins(engine, examples, journal, for_attacks))
        _overwrite(ranked, _recorded_ranks(journal, ranked))
    found = CleanPass(**ranked, losses=columns["losses"], margins=Clean(**for_attacks))
    return world.first(found)


def _check_logits(journal: Journal, logits: Tensor) -> None:
    """Reject the recorded work if the model no longer gives its clean logits."""
    stored = journal.first("clean")
    if stored is not None and _differ(stored["logits"], logits):
        journal.reject_model()


def _recorded_ranks(journal: Journal, computed: Record) -> Record:
    """The ranked logits that the journal has. If it has none yet, it gets the computed ones."""
    stored = journal.first("clean")
    if stored is not None:
        return stored
    journal.add("clean", computed)
    return computed


def _recorded_margins(
    engine: Engine, examples: Examples, journal: Journal, computed: Record
) -> Record:
    """The margins that the journal has. If it has none yet, it gets the computed ones."""
    margins, ranked = journal.first("clean margins"), journal.first("clean")
    if margins is not None:
        return margins
    if ranked is not None:  # An older state has the logits alone.
        logits = engine.model.outputs.as_logits(ranked["logits"])
        return clean_margins(logits, ranked["classes"], examples.y)
    journal.add("clean margins", computed)
    return computed


def _classify(
    engine: Engine, examples: Examples, goal: Goal, targets: int, *, shown: bool
) -> Record:
    verdicts, n = Verdicts(engine, goal), examples.n
    groups: list[Record] = []

    def classify(rows: Tensor, x: Tensor) -> Record:
        outputs, y = engine.logits(x), examples.y[rows].to(x.device)
        not_finite = ~outputs.isfinite().all(1).cpu()
        if not_finite.any():
            raise InputError(
                f"The model's logits are not finite, first for image {int(rows[not_finite][0])}. "
                "If it ends in the logarithm of a softmax, have it return the logits instead."
            )
        verdict = verdicts.of_outputs(outputs, y)
        _check_verdict(goal, verdict.broken, len(x))
        correct = verdicts.correct(outputs, y)
        if (correct & verdict.broken).any():
            raise InputError(
                f"The goal {goal.name} is reached on some images just because the model is right "
                "on them. Leave out the images whose class is their target."
            )
        margins = Clean.of(goal, engine.model.outputs.as_logits(outputs), y, targets)
        logits, classes = outputs.sort(dim=1, descending=True, stable=True)
        columns = {
            "logits": logits[:, : 1 + targets],
            "classes": classes[:, : 1 + targets],
            "losses": verdict.loss,
            **margins._replace(
                unbroken=~verdict.broken, mistaken=~verdict.broken & ~correct
            )._asdict(),
        }
        return {name: values.to("cpu", copy=True) for name, values in columns.items()}

    def finished(group: Record, done: int) -> None:
        groups.append(group)
        if shown:
            engine.report(Progress(0.0, "clean", done / n, n, n))

    in_groups(classify, examples, engine.batching, start=0, finished=finished)
    return concatenated(groups)


def _check_verdict(goal: Goal, broken: Tensor, count: int) -> None:
    if broken.shape != (count,) or broken.dtype != torch.bool:
        raise InputError(
            f"The goal {goal.name} must give one margin and one truth value for each image. For "
            f"{count} images it gave {broken.dtype} of shape {tuple(broken.shape)}."
        )


def _differ(stored: Tensor, logits: Tensor) -> bool:
    """Whether any one logit has changed, which a norm over all images would miss.

    A stored record may rank fewer classes.
    """
    logits = logits[:, : stored.shape[1]]
    size = float(stored.square().mean().sqrt())
    if stored.shape != logits.shape:
        return True
    return not torch.allclose(stored, logits, rtol=LOGIT_TOLERANCE, atol=LOGIT_TOLERANCE * size)


def _overwrite(computed: Record, stored: Record) -> None:
    """Put stored values in place of computed ones, of which a table may have more columns."""
    for name, values in stored.items():
        leading_part = tuple(slice(length) for length in values.shape)
        computed[name][leading_part] = values
