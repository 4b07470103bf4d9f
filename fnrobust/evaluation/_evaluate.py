"""One call that runs a suite on a model."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from .. import attacks, random, tree
from .._errors import InputError, check_range
from ..attacks import Attack, ThreatModel
from ..parallel import World
from . import _checks as checks
from ._campaign import Campaign
from ._engine import Engine
from ._fast import run_fast
from ._journal import Journal
from ._result import Audit, Progress, Result
from ._setup import default_batch_size, runners
from ._subject import Examples, Logits, device_of, reference, true_float32, weights_hash
from ._suites import Stage, Suite, fit, stages_of

_INSPECTED = 32


def evaluate(
    model: Logits,
    x: Tensor,
    y: Tensor,
    threat: ThreatModel,
    suite: str | Sequence[str | Stage | Attack] = "standard",
    *,
    radii: Sequence[float] = (),
    flip: bool = False,
    individual: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "float32",
    compile: bool | None = None,
    keep_images: int | None = None,
    state: str | PathLike[str] | None = None,
    world: World | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Attack a model, and count the examples that withstand every attack.

    The model, the inputs and the global generator are left as they were.

    Args:
        model: A module or a function, from images in [0, 1] to logits. A module is copied, and
            run in inference mode on its own device, or on the world's.
        x: Images, as floats in [0, 1] or as uint8. They may stay on the CPU.
        y: Their class numbers.
        suite: clean, pgd, fast, short, standard, plus or rand; or a list of attacks.
        radii: More radii, for `Result.curve`. What falls at one is not attacked at a larger.
        flip: Average the logits over each image and its mirror, and attack that model.
        individual: Run each attack on all the correct examples, to compare the attacks.
        batch_size: For each process. It changes only rounding.
        precision: Of the search, "float32" or "bfloat16". Verdicts are confirmed in float32.
        compile: By default, only if the job is long enough to repay it.
        keep_images: Hold only this many adversarial images of each attack. By default all.
        state: A file in which to record finished work, and from which to resume.
        world: The processes that share the work. Each must make the same call.
        progress: Called many times a stage.
    """
    if not isinstance(threat, ThreatModel):
        raise InputError("threat must be a threat model, such as attacks.linf(8 / 255).")
    check_range("batch_size", batch_size, at_least=1)
    check_range("keep_images", keep_images, at_least=0)
    threats = [
        attacks.threat_model(threat.norm, eps) for eps in sorted({float(threat.eps), *radii})
    ]
    name, stages = stages_of(suite, threat.norm)
    if individual and (name == "fast" or len(threats) > 1):
        raise InputError("Individual attacks cannot be combined with the fast suite or more radii.")
    examples = Examples(x, y)
    world = world or World(device=device_of(model, examples.x))
    module, device = reference(model, world.device), world.device
    batch_size = batch_size or default_batch_size(examples, device)
    first = examples.images(torch.arange(min(examples.n, _INSPECTED, batch_size)), device)
    with random.forked(random.fold(random.key(seed), world.rank), device):
        with true_float32(device):
            traits = checks.inspect(module, first)
        traits = world.first(traits)
        classes = traits.logits.shape[1]
        if not 0 <= int(examples.y.min()) <= int(examples.y.max()) < classes:
            raise InputError(
                f"The model has {classes} classes, but the labels run from {int(examples.y.min())} "
                f"to {int(examples.y.max())}."
            )
        fitted, weights = fit(name, stages, threat.norm, classes), weights_hash(module)
        identity = {
            "model": [weights, flip],
            "data": examples.hash,
            "norm": threat.norm,
            "radius": [each.eps for each in threats],
            "attacks": [name, individual, *[plan._replace(own=None) for plan in fitted.plans]],
            "seed": seed,
            "precision": precision,
            "images kept": keep_images,
        }
        exact, quick = runners(
            module, first, traits, fitted, examples.n // world.size, flip, precision, compile
        )
        with world.together():
            path = Path(state) if state is not None and world.rank == 0 else None
            sample = traits.logits[:1] * (not traits.randomised)
            journal = Journal(path, identity, sample)
        with closing(journal):
            engine = Engine(
                examples=examples,
                ranked=torch.zeros(0),
                exact=exact,
                quick=quick,
                classes=classes,
                randomised=traits.randomised,
                batch_size=batch_size,
                seed=seed,
                world=world,
                journal=journal,
                keep=keep_images,
            )
            report = progress or (lambda _: None)
            top = max(5, 1 + max((plan.targets for plan in fitted.plans), default=0))
            clean, engine.ranked = _clean_pass(engine, min(top, classes), report)
            correct = (engine.ranked[:, 0] == examples.y).nonzero().flatten()
            masking = _gradient_warnings(engine, correct) if fitted.plans else []
            warnings = [
                *checks.of_accuracy(len(correct), examples.n, classes),
                *checks.of_model(traits, any(plan.eot > 1 for plan in fitted.plans)),
                *masking,
                *fitted.warnings,
            ]
            campaigns: list[Campaign] = []
            for each in threats:
                campaign = Campaign(
                    engine, each, next(reversed(campaigns), None), individual, report
                )
                if name == "fast":
                    suspect = bool(masking) or traits.randomised or traits.dynamic
                    run_fast(campaign, fitted.plans, clean, suspect)
                for plan in fitted.plans if name != "fast" else ():
                    campaign.attack(plan)
                campaigns.append(campaign)
    facts = {"classes": classes, "seed": seed, "precision": precision, "flip": flip}
    results = [_result(c, fitted, warnings, weights_hash=weights, **facts) for c in campaigns]
    main = next(result for result in results if result.threat.eps == float(threat.eps))
    return replace(main, curve=tuple(results)) if len(results) > 1 else main


def _clean_pass(
    engine: Engine, top: int, report: Callable[[Progress], None]
) -> tuple[Tensor, Tensor]:
    """The largest logits of each clean image, and their classes."""
    examples, world = engine.examples, engine.world
    with world.together():
        saved = next(engine.journal.records("clean"), None)
    if saved := world.first(saved):
        return saved["logits"], saved["classes"]
    values, classes = torch.zeros(examples.n, top), torch.zeros(examples.n, top, dtype=torch.int64)
    mine, found = torch.arange(examples.n)[world.rank :: world.size], []
    with world.together():
        for done, rows in enumerate(mine.split(engine.batch_size) if len(mine) else (), 1):
            logits = engine.logits(examples.images(rows, world.device)).cpu()
            if not logits.isfinite().all():
                example = int(rows[(~logits.isfinite()).any(1)][0])
                raise InputError(f"The model's logits are not finite, first for image {example}.")
            ordered = logits.sort(dim=1, descending=True, stable=True)
            found.append((rows, ordered.values[:, :top].clone(), ordered.indices[:, :top].clone()))
            share = min(done * engine.batch_size / len(mine), 1.0)
            report(Progress(0.0, "clean", share, examples.n, examples.n))
    for rows, own_values, own_classes in (part for parts in world.gather(found) for part in parts):
        values[rows], classes[rows] = own_values, own_classes
    with world.together():
        engine.journal.add("clean", {"logits": values, "classes": classes})
    return values, classes


def _gradient_warnings(engine: Engine, correct: Tensor) -> list[str]:
    """Look for vanishing gradients at the first correct examples."""
    rows, device = correct[: 4 * _INSPECTED], engine.world.device
    counts = [0, 0]
    for part in rows.split(engine.batch_size) if len(rows) else ():
        x, y = engine.examples.images(part, device), engine.examples.y[part].to(device)

        def score(loss: Callable[..., Tensor], y: Tensor, z: Tensor) -> tuple[Tensor, None]:
            return loss(engine.exact.model(z), y), None

        for i, loss in enumerate((attacks.margin, attacks.cross_entropy)):
            with true_float32(device):
                grad = tree.value_and_grad(partial(score, loss, y), x)[2]
            counts[i] += int((grad.nan_to_num(0.0).flatten(1) == 0).all(1).sum())
    return engine.world.first(checks.of_gradients(counts[0], counts[1], len(rows)))


def _result(campaign: Campaign, suite: Suite, warnings: list[str], **facts: object) -> Result:
    engine, finds = campaign.engine, campaign.finds
    examples, predictions = engine.examples, engine.ranked[:, 0].clone()
    predictions[list(finds)] = torch.tensor([find.prediction for find in finds.values()]).long()
    signs = checks.of_stages(campaign.stages, examples.n, campaign.individual)
    return Result(
        suite=suite.name,
        title=suite.title,
        autoattack=suite.autoattack,
        threat=campaign.threat,
        labels=examples.y,
        clean_top5=engine.ranked[:, :5],
        predictions=predictions,
        broken_by=campaign.broken_by,
        stages=tuple(campaign.stages),
        adversarial={i: finds[i].image for i in sorted(finds) if finds[i].image is not None},  # type: ignore[misc]
        warnings=(*warnings, *campaign.warnings, *signs),
        audit=Audit(
            largest_norm=max((find.norm for find in finds.values()), default=0.0),
            nan_count=sum(find.norm != find.norm for find in finds.values()),
            min_pixel=min([examples.low, *(find.low for find in finds.values())]),
            max_pixel=max([examples.high, *(find.high for find in finds.values())]),
        ),
        individual=campaign.individual,
        data_hash=examples.hash,
        **facts,  # type: ignore[arg-type]
    )
