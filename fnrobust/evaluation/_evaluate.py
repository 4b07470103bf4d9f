"""One call that runs a suite on a model."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import random
from ..attacks import THREAT_MODELS, ThreatModel
from ..attacks.pixels import Pixels
from ..errors import InputError, check_range, choose
from ..parallel import World
from ..speed.compile import cannot_compile
from ..words import counted
from .engine.batching import Batching, fitting_batch_size
from .engine.identity import behaviour, content_digest
from .engine.journal import Cached, Journal, Record
from .inputs.examples import Examples
from .inputs.model import (
    Logits,
    device_of,
    entered,
    true_float32,
    weights_hash,
    with_flip,
)
from .inputs.outputs import Outputs, inspect_outputs
from .inputs.threats import (
    check_threat,
    for_examples,
    is_usual,
    largest_radius,
    on_device,
    threats_for,
)
from .inputs.traits import inspect
from .result import ADDED, THEN, Audit, Progress, Result
from .search.gradients import SAMPLE, check_can_move, survey
from .search.scheduler import Engine
from .search.setup import PRECISIONS, runners
from .search.verdicts import Judge, Store
from .suites import checks
from .suites.cascade import Cascade
from .suites.follow_up import follow_up
from .suites.named import Choice, Suite, check_abilities, fit, qualified, suite_of, with_minimum
from .suites.randomised import averaged

_INSPECTED = 32
_PROBED = 4
_RANKED = 10  # The true class, and the targets of an attack that is added to a suite.


def evaluate(
    model: Logits,
    x: Tensor,
    y: Tensor,
    threat: ThreatModel,
    suite: Choice = "standard",
    *,
    radii: Sequence[float] = (),
    budget: float = 1.0,
    minimum: bool = False,
    flip: bool = False,
    individual: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "float32",
    compile: bool | None = None,
    keep_images: int | None = None,
    state: str | PathLike[str] | None = None,
    cache: str | PathLike[str] | None = None,
    code: Sequence[str] = (),
    world: World | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Attack a model, and count the examples that withstand every attack.

    The suite adapts to a model that is randomised, masks its gradients or ends in a softmax. If
    none of its attacks could move the images, it is refused. The model, the inputs and the global
    generator are left as they were.

    Args:
        model: A module or a function, from images to logits. A module is run in float32 and in
            inference mode, on its own device or on the world's.
        x: Images, as floats in the threat model's box or as uint8. They may stay on the CPU, or
            on disk: anything will do that has a `shape` and gives the images of some rows, such
            as `data.LazyImages` or a memory-mapped array.
        y: Their class numbers.
        suite: A name from `SUITES`, or a list of suites, attacks and stages.
        radii: More radii, for `Result.curve`. What falls at one is not attacked at a larger.
        budget: Scales the passes of the strong suite, and of the search for minimum radii.
        minimum: First seek each example's minimum radius, whatever the threat model's own. With
            the suite "clean", that search runs alone.
        flip: Average the logits over each image and its mirror, and attack that model.
        individual: Run each attack on all the correct examples, to compare the attacks.
        batch_size: For each process. It changes only rounding. By default it follows from the
            memory that the model needs, and it is halved whenever memory runs out.
        precision: Of the search, "float32" or "bfloat16". Either way, an image counts as
            adversarial only if it fools the model in float32.
        compile: By default, only if the job is long enough to repay it.
        keep_images: Hold only this many adversarial images of each attack. By default all.
        state: A file in which to record finished work, and from which to resume.
        cache: In place of `state`, a folder in which to keep such a file until the work is done.
        code: Digests of anything else that must not change before resuming, such as source files.
        world: The processes that share the work. Each must make the same call.
        progress: Called many times a stage.
    """
    if not isinstance(threat, ThreatModel):
        raise InputError("threat must be a threat model, such as attacks.linf(8 / 255).")
    if state is not None and cache is not None:
        raise InputError("Give a state file or a cache folder, but not both.")
    check_range("batch_size", batch_size, at_least=1)
    check_range("keep_images", keep_images, at_least=0)
    check_range("budget", budget, at_least=0.01, at_most=1000)
    dtype, precision = choose("precision", precision, PRECISIONS), precision.lower()
    asked, report = suite_of(suite, threat), progress or (lambda _: None)
    asked = with_minimum(asked) if minimum else asked
    if budget != 1 and not asked.budgeted:
        raise InputError("A budget acts only on the strong suite and on minimum radii.")
    with torch.inference_mode(False):
        examples = Examples(x, y, threat)
    threat, threats = threats_for(threat, radii, examples.shape)
    asked = _suited(asked, threat, len(threats), examples, individual, dtype is not None)
    world = world or World(device=device_of(model, examples.device))
    device = world.device
    if compile and (lack := cannot_compile(device)):
        raise InputError(f"{lack} Or turn compiling off.")
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        random.forked(random.fold(random.key(seed), world.rank), device),
    ):
        batching = Batching(batch_size or _INSPECTED, world)

        def first(count: int) -> tuple[ThreatModel, Tensor]:
            rows = torch.arange(min(examples.n, count))
            own = for_examples(threats[-1], rows, examples.shape)
            return on_device(own, device), examples.images(rows, device)

        def few() -> Tensor:
            return first(min(batching.size, _INSPECTED))[1]

        check_abilities(asked, *first(1))
        if not is_usual(threat):
            check_threat(*first(_PROBED))
        with true_float32(device):
            admitted, no_gradient = batching.locally(lambda: entered(model, few()))
            if batch_size is None:
                size = batching.locally(lambda: fitting_batch_size(admitted, few()))
                size = size if batching.size == _INSPECTED else min(size, batching.size)
                batching.size = min(world.gather(size))
            traits = world.first(batching.locally(lambda: inspect(admitted, few())))
            outputs = _outputs_of(admitted, first(_INSPECTED)[1], batching)
        _check_searchable(asked, outputs.fault)
        if minimum and traits.randomised:
            raise InputError(
                "The model is randomised, and at a minimum radius its vote is too close to call. "
                "For a curve, give --radii in place of --minimum."
            )
        classes = traits.logits.shape[1]
        if not 0 <= int(examples.y.min()) <= int(examples.y.max()) < classes:
            raise InputError(
                f"The model has {counted(classes, 'class')}, but the labels run from "
                f"{int(examples.y.min())} to {int(examples.y.max())}."
            )
        fitted, weights = fit(asked, classes), weights_hash(model)
        identity: dict[str, object] = {
            "model": [weights, flip],
            "data": examples.hash,
            "norm": threat.norm,
            "radius": [largest_radius(each) for each in threats],
            "threat model": None if is_usual(threat) else content_digest(threat),
            "attacks": _described(fitted, individual),
            "code": list(code),
            "seed": seed,
            "precision": precision,
            "images kept": keep_images,
        }
        if fitted.budgeted:
            identity |= {"budget": float(budget), "minimum": bool(minimum)}
        if traits.randomised:
            fitted = averaged(fitted, threat, classes)
        how: dict[str, Any] = {"flip": flip, "dtype": dtype, "compile": compile}
        how |= {"count": budget * (examples.n // world.size), "structure": str(model)}
        exact, quick = batching.locally(
            lambda: runners(admitted, few(), traits, outputs, fitted, **how)
        )
        batching.release.append(quick.release)
        refusal = None
        if fitted.plans and (minimum or largest_radius(threats[-1])) and not outputs.constant:
            rows = torch.arange(min(examples.n, _INSPECTED))
            gradients = survey(exact, examples, rows, threats[-1], batching)
            refusal = check_can_move(
                fitted.plans,
                threat,
                examples.shape,
                gradients,
                cause=no_gradient,
                randomised=traits.randomised,
            )
        with world.together():
            if cache is not None and world.rank == 0:
                journal: Journal = Cached(cache, identity)
            else:
                journal = Journal(None if state is None or world.rank else Path(state), identity)
        with closing(journal):
            judge = Judge(with_flip(admitted) if flip else admitted, traits.randomised, batching)
            top = min(max([_RANKED, *(1 + plan.targets for plan in fitted.plans)]), classes)

            def probed() -> dict[str, Record]:
                found = behaviour(judge.model, *first(_PROBED), traits.randomised)
                sample = {} if traits.randomised else {"logits": traits.logits[:1]}
                return {"model": sample, "behaviour": found}

            clean = _clean_record(examples, judge, top, journal, probed, report)
            if not traits.randomised:
                _check_searchable(asked, outputs.fault_in(clean["logits"]))
            correct = (clean["classes"][:, 0] == examples.y).nonzero().flatten()
            follows = any(plan.kind.family not in ("random", "transfer") for plan in fitted.plans)
            gradients = survey(
                exact, examples, correct[: SAMPLE if follows else 0], threat, batching
            )
            faulty = gradients.flat | gradients.saturated | gradients.not_finite
            engine = Engine(
                examples=examples,
                judge=judge,
                exact=exact,
                quick=quick,
                classes=classes,
                batching=batching,
                seed=seed,
                journal=journal,
                store=Store(examples.shape[1:]),
                keep=keep_images,
                clean=outputs.as_logits(clean["logits"]),
                ranked=clean["classes"],
                suspect=bool(faulty.any()) or traits.randomised or traits.dynamic,
                outputs=outputs,
                refusal=refusal,
                budget=budget,
            )
            cascades: list[Cascade] = []
            for each in threats:
                cascade = Cascade(engine, each, next(reversed(cascades), None), individual, report)
                for kind, plans in fitted.parts:
                    kind.run(cascade, plans)
                follow_up(cascade, fitted)
                cascades.append(cascade)
            journal.finish()
    warnings = [
        *checks.of_accuracy(len(correct), examples.n, classes),
        *checks.of_model(traits),
        *checks.of_gradients(gradients),
        *fitted.warnings,
    ]
    facts = {"classes": classes, "seed": seed, "precision": precision, "flip": flip}
    facts |= {"budget": float(budget)} | (_nearest(cascades[-1]) if minimum else {})
    results = [_result(each, fitted, warnings, weights_hash=weights, **facts) for each in cascades]
    main = next(result for result in results if result.threat is threat)
    return replace(main, curve=tuple(results)) if len(results) > 1 else main


def _outputs_of(model: Logits, x: Tensor, batching: Batching) -> Outputs:
    def in_batches(z: Tensor) -> Tensor:
        return torch.cat([model(part) for part in z.split(min(batching.size, len(x)))])

    return batching.world.first(batching.locally(lambda: inspect_outputs(in_batches, x)))


def _check_searchable(suite: Suite, fault: str | None) -> None:
    """Refuse outputs that no search can follow. Transfer, or the user's function, may need none."""
    searches = [plan for plan in suite.plans if plan.kind.family != "transfer"]
    if fault and any(plan.steps or plan.packaged for plan in searches):
        raise InputError(fault)


def _suited(
    suite: Suite,
    threat: ThreatModel,
    radii: int,
    examples: Examples,
    individual: bool,
    lowered: bool,
) -> Suite:
    """Refuse what cannot be combined, and label what departs from the published attacks."""
    if individual and (suite.adaptive or radii > 1):
        raise InputError(
            "Individual attacks cannot be combined with the fast suite, the strong suite, minimum "
            "radii or more radii."
        )
    remedy = "Give it as Stage(build=...), with a function from the threat model to the attack."
    for name in (plan.name for plan in suite.plans if not plan.follows):
        if for_examples(threat, torch.arange(1), examples.shape) is not threat:
            raise InputError(f"{name} cannot know the threat model of each batch. {remedy}")
        if radii > 1:
            raise InputError(f"{name} would be the same attack at every radius. {remedy}")
    if suite.plans and threat.norm in THREAT_MODELS and not is_usual(threat):
        suite = qualified(suite, f"under a variant of {threat.norm}")
    elif suite.autoattack and not is_usual(threat):
        suite = qualified(suite, f"under {threat.norm}")
    return qualified(suite, "searched in bfloat16") if lowered and suite.plans else suite


def _described(suite: Suite, individual: bool) -> list[Any]:
    """The suite as journals have it. The user's own code is identified stage by stage."""
    plans = [
        [
            *(p.stream.rpartition("/")[0], None, p.loss if isinstance(p.loss, str) else None),
            *(p.steps, p.restarts, p.targets, p.eot, p.large_radii, p.stream),
        ]
        for p in suite.plans
    ]
    return [suite.name, individual, *plans, *(suite.adaptive if suite.name == "custom" else ())]


def _clean_record(
    examples: Examples,
    judge: Judge,
    top: int,
    journal: Journal,
    probed: Callable[[], dict[str, Record]],
    report: Callable[[Progress], None],
) -> Record:
    """The largest logits of each clean image, and their classes.

    On resuming they are computed again, to see that the model is the same, and the recorded ones
    are used, since rounding must not change which examples are attacked.
    """
    batching, world = judge.batching, judge.batching.world
    with world.together():
        resuming = journal.saved("clean") is not None
    resuming, mine = world.first(resuming), torch.arange(examples.n)[world.rank :: world.size]

    def passes() -> tuple[Tensor, Tensor, Tensor]:
        values, classes = torch.zeros(len(mine), top), torch.zeros(len(mine), top).long()
        for places in batching.split(torch.arange(len(mine))):
            logits = judge.logits(examples.images(mine[places], world.device)).cpu()
            if not logits.isfinite().all():
                example = int(mine[places][(~logits.isfinite()).any(1)][0])
                raise InputError(
                    f"The model's logits are not finite, first for image {example}. If it ends in "
                    "the logarithm of a softmax, have it return the logits instead."
                )
            ordered = logits.sort(dim=1, descending=True, stable=True)
            values[places], classes[places] = ordered.values[:, :top], ordered.indices[:, :top]
            if not resuming:
                share = (int(places[-1]) + 1) / len(mine)
                report(Progress(0.0, "clean", share, examples.n, examples.n))
        return mine, values, classes

    parts = batching.retry(lambda: batching.share(passes))
    rows, values, classes = (torch.cat(column) for column in zip(*parts, strict=True))
    clean = {"logits": values[rows.argsort()], "classes": classes[rows.argsort()]}
    with world.together():
        if journal.active:
            # A record of an earlier version may rank fewer classes.
            width = (journal.saved("clean") or clean)["logits"].shape[1]
            compared = {name: values[:, :width] for name, values in clean.items()}
            journal.check_model({**probed(), **({} if judge.randomised else {"clean": compared})})
            if (saved := journal.saved("clean")) is None:
                journal.add("clean", clean)
            for name, values in (saved or {}).items():
                clean[name][:, : values.shape[1]] = values
    return world.first(clean)


def _nearest(cascade: Cascade) -> dict[str, Any]:
    radii, finds = torch.where(cascade.correct, math.inf, 0.0).double(), cascade.nearest
    radii[list(finds)] = torch.tensor([find.norm for find in finds.values()], dtype=torch.float64)
    return {"minimum_radii": radii, "nearest": cascade.engine.store.images(finds)}


def _result(cascade: Cascade, suite: Suite, warnings: list[str], **facts: Any) -> Result:
    engine, finds = cascade.engine, cascade.finds
    examples, predictions = engine.examples, engine.ranked[:, 0].clone()
    predictions[list(finds)] = torch.tensor([find.prediction for find in finds.values()]).long()
    nan_count = sum(find.prediction < 0 for find in finds.values())
    signs = checks.of_stages(cascade.stages, cascade.families, examples.n, cascade.individual)
    if isinstance(cascade.threat, Pixels):  # There random search leads even on ordinary models.
        signs = []
    every = [*warnings, *cascade.warnings, *checks.of_logits(nan_count), *signs]
    added = dict.fromkeys(stage.name for stage in cascade.stages if ADDED in stage.budget)
    return Result(
        suite=suite.name,
        title=f"{suite.title}{THEN}{' and '.join(added)}" if added else suite.title,
        autoattack=suite.autoattack and not added,
        threat=cascade.threat,
        labels=examples.y,
        clean_top5=engine.ranked[:, :5],
        predictions=predictions,
        broken_by=cascade.broken_by,
        stages=tuple(cascade.stages),
        adversarial=engine.store.images(finds),
        warnings=tuple(dict.fromkeys(every)),
        audit=Audit(
            largest_norm=max((find.norm for find in finds.values()), default=0.0),
            nan_count=nan_count,
            min_pixel=min([examples.low, *(find.low for find in finds.values())]),
            max_pixel=max([examples.high, *(find.high for find in finds.values())]),
        ),
        individual=cascade.individual,
        data_hash=examples.hash,
        **facts,
    )
